"""Makes the files in this folder: small networks with seeded weights, and Kaldi's own results.

Run it with Kaldi 5.5's programs on the PATH. The tests need only what it leaves here.
"""

import os
import re
import subprocess
from pathlib import Path

import numpy as np

LENGTHS = (1, 2, 4, 17)  # shorter and longer than every network's context
SEEDS = (0, 1, 2, 4, 5, 6, 8, 10)  # of random networks; Kaldi refuses those between
TRAINED = "LinearParams|BiasParams|Params|Scales|Offsets|Output|StatsMean|StatsVar"


def kaldi(command, text=""):
    done = subprocess.run(command.split(), input=text.encode(), capture_output=True)
    if done.returncode:
        raise RuntimeError(done.stderr.decode())
    return done.stdout.decode(errors="replace")


def written(array):
    return "[\n" + "\n".join(" ".join(f"{x:.3f}" for x in row) for row in array) + " ]\n"


def layer(name, kind, settings, source):
    return (
        f"component name={name} type={kind}Component {settings}\n"
        f"component-node name={name} component={name} input={source}\n"
    )


def affine(name, inputs, outputs, source):
    return layer(name, "NaturalGradientAffine", f"input-dim={inputs} output-dim={outputs}", source)


def columns(name, source, start, size):
    return f"dim-range-node name={name} input-node={source} dim-offset={start} dim={size}\n"


def plain_lstm(n, source, delay):
    """The form with a component for every operation: 4 inputs, 3 cells, 2 + 2 outputs."""
    c, r = (f"IfDefined(Offset({n}.{x}, {delay}))" for x in "cr")
    text = affine(f"{n}.g1", 6, 3, f"Append({source}, {r})")
    text += layer(f"{n}.g", "Tanh", "dim=3", f"{n}.g1")
    for gate, cell in ("i", c), ("f", c), ("o", f"{n}.c"):
        text += affine(f"{n}.{gate}1", 6, 3, f"Append({source}, {r})")
        text += layer(f"{n}.{gate}2", "NaturalGradientPerElementScale", "dim=3", cell)
        text += layer(f"{n}.{gate}", "Sigmoid", "dim=3", f"Sum({n}.{gate}1, {n}.{gate}2)")
    for name, pair in ("c1", f"{n}.f, {c}"), ("c2", f"{n}.i, {n}.g"), ("m", f"{n}.o, {n}.h"):
        text += layer(
            f"{n}.{name}", "ElementwiseProduct", "input-dim=6 output-dim=3", f"Append({pair})"
        )
    text += layer(f"{n}.c", "BackpropTruncation", "dim=3 scale=0.9", f"Sum({n}.c1, {n}.c2)")
    text += layer(f"{n}.h", "Tanh", "dim=3", f"{n}.c")
    text += affine(n, 3, 4, f"{n}.m") + columns(f"{n}.r0", n, 0, 2)
    return text + layer(f"{n}.r", "ClipGradient", "dim=2", f"{n}.r0")


def fast_lstm(n, source, delay):
    text = affine(f"{n}.all", 6, 12, f"Append({source}, IfDefined(Offset({n}.r, {delay})))")
    text += layer(f"{n}.mask", "DropoutMask", "output-dim=3 dropout-proportion=0.2", f"{n}.mask")
    joined = f"Append({n}.all, IfDefined(Offset({n}.c, {delay})), {n}.mask)"
    text += layer(f"{n}.cm", "LstmNonlinearity", "cell-dim=3 use-dropout=true", joined)
    text += columns(f"{n}.c", f"{n}.cm", 0, 3) + columns(f"{n}.m", f"{n}.cm", 3, 3)
    return text + affine(n, 3, 4, f"{n}.m") + columns(f"{n}.r", n, 0, 2)


def chain(*layers, source="input"):
    text = ""
    for number, (kind, settings) in enumerate(layers):
        text += layer(f"n{number}", kind, settings, source)
        source = f"n{number}"
    return text + f"output-node name=output input={source}\n"


def random_network(seed):
    """Nodes of 4 values that read earlier nodes, and the past of any, by random descriptors."""
    rng = np.random.default_rng(seed)
    count = int(rng.integers(2, 6))

    def earlier(number):
        name = rng.choice(["input", *(f"n{i}" for i in range(number))][-2:])
        return f"Offset({name}, {rng.integers(-3, 3)})"

    def term(number, depth):
        past = f"Offset(n{rng.integers(number, count)}, {rng.integers(-7, 0)})"
        match rng.integers(8) if depth else 0:
            case 1:
                return f"Sum({term(number, depth - 1)}, {term(number, depth - 1)})"
            case 2 if depth == 2:
                return f"Sum(Const(0.5, 4), Scale(-0.7, {earlier(number)}))"
            case 3 | 4:
                return f"IfDefined({past})"
            case 5:
                return f"IfDefined(Offset({term(number, depth - 1)}, {rng.integers(-4, 3)}))"
            case 6:
                return f"Failover({rng.choice([past, earlier(number)])}, {earlier(number)})"
        return earlier(number)

    text = ""
    for n in range(count):
        text += affine(f"a{n}", 12, 4, f"Append({earlier(n)}, {term(n, 2)}, {term(n, 2)})")
        text += layer(f"n{n}", "Tanh", "dim=4", f"a{n}")
    return text + f"output-node name=output input=Offset(n{count - 1}, {rng.integers(-2, 3)})\n"


IVECTOR = "ReplaceIndex(ivector, t, 0)"
CONVOLUTION = "num-filters-in={} num-filters-out={} height-in=4 height-offsets=-1,0,1 "
NNET3 = {
    # The second TDNN layer's left context makes the first LSTM start before the first frame.
    "tdnn_lstm": affine("t1", 10, 4, f"Append(Offset(input, -1), input, {IVECTOR})")
    + plain_lstm("l1", "t1", -3)
    + affine("t2", 12, 4, "Append(Offset(l1, -3), l1, Offset(l1, 3))")
    + fast_lstm("l2", "t2", -3)
    + chain(("Affine", "input-dim=4 output-dim=10"), ("LogSoftmax", "dim=10"),
            source="Offset(l2, 1)")
    + layer("xent", "Distribute", "input-dim=4 output-dim=2", "l2")
    + "output-node name=output-xent input=xent\n",
    "gru": affine("zrh", 6, 8, "Append(input, IfDefined(Offset(s, -2)))")
    + layer("zr", "Sigmoid", "dim=8", "zrh")
    + layer("hc", "GruNonlinearity", "cell-dim=3 recurrent-dim=2",
            "Append(zr, IfDefined(Offset(Append(c, s), -2)))")
    + columns("c", "hc", 3, 3)
    + layer("s", "Linear", "input-dim=3 output-dim=2", "c")
    + layer("full", "GruNonlinearity", "cell-dim=2", "Append(hc, IfDefined(Offset(f, -1)))")
    + columns("f", "full", 2, 2)
    + layer("o", "OutputGruNonlinearity", "cell-dim=2", "Append(full, IfDefined(Offset(oc, -1)))")
    + columns("oc", "o", 2, 2)
    + "output-node name=output input=Append(oc, Offset(s, 2))\n",
    "cnn_attention": layer("iv", "Linear", "input-dim=2 output-dim=4", IVECTOR)
    + layer("ivn", "BatchNorm", "dim=4 target-rms=0.025", "iv")
    + chain(
        ("Permute", "column-map=0,4,1,5,2,6,3,7"),
        ("TimeHeightConvolution", CONVOLUTION.format(2, 3) + "height-out=4 time-offsets=-1,0,1"),
        ("BatchNorm", "dim=12 block-dim=3"),
        ("TimeHeightConvolution", CONVOLUTION.format(3, 9) + "height-out=2 height-subsample-out=2 "
         "time-offsets=-2,0,2 required-time-offsets=0"),
        ("RestrictedAttention", "num-heads=2 key-dim=2 value-dim=1 num-left-inputs=2 "
         "num-right-inputs=1 num-left-inputs-required=1 time-stride=2 key-scale=0.7"),
        source="Append(input, ivn)",
    ),
    "components": layer("k", "Constant", "output-dim=2", "k")
    + layer("kf", "ConstantFunction", "input-dim=4 output-dim=2", "Offset(input, -2)")
    + chain(
        ("FixedAffine", "input-dim=8 output-dim=12"),
        ("BlockAffine", "input-dim=12 output-dim=12 num-blocks=3"),
        ("Normalize", "dim=12 block-dim=3 add-log-stddev=true target-rms=0.5"),
        ("RepeatedAffine", "input-dim=16 output-dim=12 num-repeats=4"),
        ("NaturalGradientRepeatedAffine", "input-dim=12 output-dim=24 num-repeats=2"),
        ("Dropout", "dim=24 dropout-proportion=0.25"),
        ("SpecAugmentTimeMask", "dim=24"),
        ("GeneralDropout", "dim=24 dropout-proportion=0.5"),
        ("PerElementScale", "dim=24"),
        ("PerElementOffset", "dim=24 block-dim=6"),
        ("ScaleAndOffset", "dim=24 block-dim=4"),
        ("SumBlock", "input-dim=24 output-dim=12 scale=0.5"),
        ("FixedScale", "dim=12"),
        ("FixedBias", "dim=12"),
        ("Pnorm", "input-dim=12 output-dim=6"),
        ("SumGroup", "sizes=1,3,2"),
        ("Composite", "num-components=2 component1='type=AffineComponent input-dim=3 output-dim=5' "
         "component2='type=SoftmaxComponent dim=5'"),
        source="Append(input, k, kf)",
    ),
}  # fmt: skip
REFUSED = {
    "bidirectional": fast_lstm("f", "input", -1)
    + fast_lstm("b", "input", 1)
    + "output-node name=output input=Append(f, b)\n",
    "statistics": chain(
        ("StatisticsExtraction", "input-dim=4 input-period=1 output-period=1"),
        ("StatisticsPooling", "input-dim=9 left-context=3 right-context=0 output-stddevs=true"),
    ),
}

NNET1 = {
    "transform": "<Splice> <InputDim> 4 <OutputDim> 12 <BuildVector> -3 0 2 </BuildVector>\n"
    "<LinearTransform> <InputDim> 12 <OutputDim> 4 <ParamStddev> 0.5\n",
    "lstm": "<LstmProjected> <InputDim> 4 <OutputDim> 3 <CellDim> 4 <ParamRange> 1 <CellClip> 0.5\n"
    "<Splice> <InputDim> 3 <OutputDim> 6 <BuildVector> -2 1 </BuildVector>\n"
    "<RecurrentComponent> <InputDim> 6 <OutputDim> 5 <ParamScale> 0.5\n"
    "<Softmax> <InputDim> 5 <OutputDim> 5\n",
    "pooling": "<Splice> <InputDim> 4 <OutputDim> 8 <BuildVector> 1 3 </BuildVector>\n"
    "<Copy> <InputDim> 8 <OutputDim> 14 <BuildVector> 8 1:7 2:7 </BuildVector>\n"
    "<ConvolutionalComponent> <InputDim> 14 <OutputDim> 6 <PatchDim> 3 <PatchStep> 2 "
    "<PatchStride> 7 <BiasMean> 0 <ParamStddev> 0.5\n"
    "<ParametricRelu> <InputDim> 6 <OutputDim> 6 <Alpha> 0.9 <Beta> 0.2\n"
    "<AveragePoolingComponent> <InputDim> 6 <OutputDim> 4 <PoolSize> 2 <PoolStep> 1 "
    "<PoolStride> 2\n"
    "<Dropout> <InputDim> 4 <OutputDim> 4 <DropoutRate> 0.3\n"
    "<LengthNormComponent> <InputDim> 4 <OutputDim> 4\n"
    "<HiddenSoftmax> <InputDim> 4 <OutputDim> 4\n"
    "<AffineTransform> <InputDim> 4 <OutputDim> 5 <ParamStddev> 2\n"
    "<BlockSoftmax> <InputDim> 5 <OutputDim> 5 <BlockDims> 2:3\n",
    "parallel": "<Splice> <InputDim> 4 <OutputDim> 8 <BuildVector> 0 1 </BuildVector>\n"
    "<ParallelComponent> <InputDim> 8 <OutputDim> 9 "
    "<NestedNnetFilename> transform.nnet lstm.nnet </NestedNnetFilename>\n",
}
TOPOLOGY = """<Topology> <TopologyEntry> <ForPhones> 1 2 3 4 5 </ForPhones>
<State> 0 <PdfClass> 0 <Transition> 0 0.5 <Transition> 1 0.5 </State>
<State> 1 <PdfClass> 1 <Transition> 1 0.5 <Transition> 2 0.5 </State>
<State> 2 </State> </TopologyEntry> </Topology>
"""


def nnet3(name, config, rng):
    """Write NAME.raw, with random values wherever training would have left some."""

    def scrambled(match):
        least = 0.2 if match[1] == "StatsVar" else -0.8
        return re.sub(r"(?<=\s)[-\d]\S*", lambda _: f"{rng.uniform(least, 0.8):.3f}", match[0])

    inputs = "input-node name=input dim=4\n"
    inputs += "input-node name=ivector dim=2\n" * ("ivector" in config)
    text = kaldi("nnet3-init --binary=false - -", inputs + config)
    text = re.sub(rf"<({TRAINED})> +\[[^],]*\]", scrambled, text)
    kaldi(f"nnet3-copy - {name}.raw", text.replace("<Count> 0 <StatsM", "<Count> 9 <StatsM"))
    return "--ivectors=ark:ivectors.txt" * ("ivector" in config)


def compute(model, result, flags=""):
    kaldi(
        f"nnet3-compute --use-gpu=no --frames-per-chunk=999 {flags} "
        f"{model} ark:input.ark ark:{result}.ark"
    )


def inputs(rng):
    frames = "".join(f"u{n} {written(rng.normal(size=(n, 4)))}" for n in LENGTHS)
    kaldi("copy-feats ark:- ark:input.ark", frames)
    vectors = "".join(f"u{n} [ {rng.normal():.3f} {rng.normal():.3f} ]\n" for n in LENGTHS)
    kaldi("copy-vector ark:- ark,t:ivectors.txt", vectors)


def main():
    rng = np.random.default_rng(1)
    inputs(rng)
    for name, config in (NNET3 | {f"random{n}": random_network(n) for n in SEEDS}).items():
        compute(f"{name}.raw", name, nnet3(name, config, rng))
    for name, config in REFUSED.items():
        nnet3(name, config, rng)
    for name in "cnn_attention", "components":
        kaldi(f"nnet3-copy --binary=false {name}.raw {name}.txt")

    Path("counts.txt").write_text("[ 5 1 8 2 40 7 3 3 9 22 ]\n")
    kaldi("gmm-init-mono - 4 gaussians.mdl /dev/null", TOPOLOGY)
    kaldi("nnet3-am-init gaussians.mdl tdnn_lstm.raw tdnn_lstm.mdl")
    kaldi("nnet3-am-adjust-priors tdnn_lstm.mdl counts.txt tdnn_lstm.mdl")
    kaldi("nnet3-am-copy --binary=false tdnn_lstm.mdl tdnn_lstm.txt")
    flags = "--ivectors=ark:ivectors.txt --use-priors --frame-subsampling-factor=3"
    compute("tdnn_lstm.mdl", "tdnn_lstm_priors_sub3", flags)

    for name, proto in NNET1.items():
        kaldi(f"nnet-initialize --seed=1 - {name}.nnet", proto)
        kaldi(f"nnet-forward {name}.nnet ark:input.ark ark:{name}.ark")
    kaldi("nnet-copy --binary=false parallel.nnet parallel.txt")
    Path("lstm.counts").write_text("[ 5 1 0 2 40 ]\n")
    for result, flags in {
        "lstm_transformed": "--feature-transform=transform.nnet lstm.nnet",
        "lstm_log_priors": "--apply-log --class-frame-counts=lstm.counts lstm.nnet",
        "pooling_no_softmax": "--no-softmax pooling.nnet",
    }.items():
        kaldi(f"nnet-forward {flags} ark:input.ark ark:{result}.ark")


if __name__ == "__main__":
    os.chdir(Path(__file__).parent)
    main()
