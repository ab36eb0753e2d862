"""Makes the files in this folder: small models of a language of tones, and Kaldi's own results.

Run it with Kaldi 5.5's programs on the PATH, OpenFst's `lib/fst` on the LD_LIBRARY_PATH, and
`tests` on the PYTHONPATH. The tests need only what it leaves here.
"""

import json
import math
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import soundfile

from support.tones import CASES, HERTZ, LEXICON, RATE, seeded, sound

PLACES = {"B": "begin", "E": "end", "I": "internal", "S": "singleton"}
PHONES = ["<eps>", "SIL", *(f"{x}_{place}" for x in [*HERTZ, "x"] for place in PLACES)]
WORDS = ["<eps>", *LEXICON, "#0"]
CEPSTRA, LDA, GAUSSIANS, IVECTOR = 8, 5, 12, 20
SEARCHES = [(seed, rows) for seed, rows in enumerate([2, 7, 30, 60, 90, 150])]
CHAIN = (
    "<State> 0 <ForwardPdfClass> 0 <SelfLoopPdfClass> 1 <Transition> 0 0.5 <Transition> 1 0.5 "
    "</State> <State> 1 </State>"
)
CLASSIC = "".join(
    f"<State> {n} <PdfClass> {n} <Transition> {n} 0.75 <Transition> {n + 1} 0.25 </State> "
    for n in range(2)
) + "<State> 2 </State>"  # fmt: skip
MFCC = (
    f"--sample-frequency={RATE}\n--use-energy=false  # as in chain models\n--num-ceps={CEPSTRA}\n"
)
rng = np.random.RandomState(0)


def run(command, text=""):
    shell = ["bash", "-o", "pipefail", "-c", command]
    done = subprocess.run(shell, input=text.encode(), capture_output=True)
    if done.returncode:
        raise RuntimeError(done.stderr.decode())
    return done.stdout.decode()


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


def written(rows):
    rows = [rows] if np.ndim(rows[0]) == 0 else rows
    return "[ " + "\n".join(" ".join(f"{x:.9g}" for x in row) for row in rows) + " ]\n"


def matrix(text):
    return np.loadtxt(text[text.index("[") + 1 : text.index("]")].splitlines(), ndmin=2)


def features(samples):
    soundfile.write("x.wav", samples, RATE)
    command = "compute-mfcc-feats --config=model/conf/mfcc.conf --dither=0 scp:- ark,t:-"
    return matrix(run(command, "x x.wav\n"))


def lexicon():
    """With optional silence. Words that sound alike end in disambiguation symbols."""
    marks = [len(PHONES) + n for n in range(3)]
    lines = ["0 1 0 0 0.7", "0 1 1 0 0.7", "2 1 1 0", f"1 1 {marks[0]} {WORDS.index('#0')}", "1"]
    states = 3
    for word, sounds in LEXICON.items():
        places = "S" if len(sounds) == 1 else "B" + "I" * (len(sounds) - 2) + "E"
        labels = [PHONES.index(f"{x}_{p}") for x, p in zip(sounds, places, strict=True)]
        labels += {"né": [marks[1]], "nee": [marks[2]]}.get(word, [])
        at, output = 1, WORDS.index(word)
        for label in labels[:-1]:
            lines.append(f"{at} {states} {label} {output}")
            at, output, states = states, 0, states + 1
        lines += [f"{at} {to} {labels[-1]} {output} 0.7" for to in (1, 2)]
    write("marks.int", "\n".join(map(str, marks)) + "\n")
    run("fstcompile | fstdeterminizestar | fstarcsort > L.fst", "\n".join(lines) + "\n")


def trigrams():
    """A back-off model with seeded weights, as lines `(from, to, word, weight)` and finals."""
    words = list(range(1, len(LEXICON) + 1))
    following = {(0,): rng.choice(words, 5, False), (): words}  # 0 begins a sentence
    following |= {(w,): rng.choice(words, rng.randint(1, 7), False) for w in words[:-2]}
    for history in [h for h in following if len(h) == 1]:
        for w in [w for w in following[history][:2] if (w,) in following]:
            following[(*history, w)] = rng.choice(words, rng.randint(1, 4), False)
    number = {history: n for n, history in enumerate(following)}
    arcs, finals = [], []
    for history, own in following.items():
        if history:
            arcs.append((number[history], number[history[1:]], 0, rng.uniform(0.2, 1.5)))
        for w in own:
            to = next(h for n in range(4) if (h := (*history, w)[n:]) in number)
            arcs.append((number[history], number[to], w, math.log(len(own)) + rng.uniform(0, 1)))
        if not history or rng.rand() < 0.5:
            finals.append(f"{number[history]} {rng.uniform(1, 3)}\n")
    return arcs, "".join(finals)


def hcl(name, states, initialise, context):
    """Leaves NAME.mdl and NAME.fst."""
    ids = " ".join(map(str, range(1, len(PHONES))))
    entry = f"<TopologyEntry> <ForPhones> {ids} </ForPhones> {states} </TopologyEntry>"
    write("topo", f"<Topology> {entry} </Topology>\n")
    sets = [" ".join(map(str, range(n, n + 4))) for n in range(2, len(PHONES), 4)]
    write("sets.int", "\n".join(["1", *sets]) + "\n")
    run(f"{initialise} --shared-phones=sets.int topo 1 {name}.mdl tree")
    run(
        f"fstcomposecontext --context-size={context} --central-position={context - 1} "
        "--read-disambig-syms=marks.int labels L.fst | fstarcsort > CL.fst"
    )
    run(f"make-h-transducer --disambig-syms-out={name}.int labels tree {name}.mdl H.fst")
    run(
        "fstarcsort --sort_type=olabel H.fst | fstcompose - CL.fst | fstdeterminizestar | "
        f"add-self-loops --disambig-syms={name}.int --self-loop-scale=1 --reorder=true {name}.mdl |"
        f" fstarcsort --sort_type=olabel > {name}.fst"
    )


def graphs():
    arcs, finals = trigrams()
    write("words.txt", "".join(f"{word} {n}\n" for n, word in enumerate(WORDS)))
    lines = "".join(f"{a} {b} {w or len(WORDS) - 1} {w} {cost}\n" for a, b, w, cost in arcs)
    run("fstcompile | fstarcsort > G.fst", lines + finals)
    for name, source in ("HCLG-vector", "chain"), ("nnet1/HCLG", "classic"):
        run(f"fstcompose {source}.fst G.fst | fstrmsymbols {source}.int > {name}.fst")
    run("fstconvert --fst_type=const --fst_align HCLG-vector.fst HCLG-const.fst")

    to = "--fst_type=olabel_lookahead --save_relabel_opairs=pairs"
    run(f"fstconvert {to} chain.fst model/graph/HCLr.fst")
    shutil.copy("chain.int", "model/graph/disambig_tid.int")
    run("fstrelabel --relabel_ipairs=pairs G.fst | fstarcsort | fstconvert --fst_type=const > Gr")
    shutil.move("Gr", "plain-grammar/Gr.fst")
    shutil.copy("words.txt", "plain-grammar")
    new = {0: 0} | dict(np.loadtxt("pairs", int).tolist())
    write("new.txt", "".join(f"{word} {new[n]}\n" for n, word in enumerate(WORDS)))
    run(
        "fstcompile --isymbols=new.txt --osymbols=new.txt --keep_isymbols --keep_osymbols | "
        "fstarcsort | fstconvert --fst_type=ngram > model/graph/Gr.fst",
        "".join(f"{a} {b} {WORDS[w]} {WORDS[w]} {cost}\n" for a, b, w, cost in arcs) + finals,
    )
    places = ["nonword", *(PLACES[phone[-1]] for phone in PHONES[2:])]
    boundaries = "".join(f"{n} {place}\n" for n, place in enumerate(places, 1))
    write("model/graph/phones/word_boundary.int", boundaries)


def classifier(name):
    """Weights and biases that score each pdf by how near the features are to its sound's."""
    write("phones.txt", "".join(f"{phone} {n}\n" for n, phone in enumerate(PHONES)))
    means = {x: features(sound(x, 1)).mean(axis=0) for x in [*HERTZ, "x", " "]}
    rows = {}
    for phone, pdfs in re.findall(
        r"phone = (\S+) hmm-state = \d(.*)", run(f"show-transitions phones.txt {name}.mdl")
    ):
        rows |= dict.fromkeys(map(int, re.findall(r"\d+", pdfs)), means.get(phone[0], means[" "]))
    centres = np.array([rows[pdf] for pdf in range(len(rows))])
    return centres / 150, -(centres**2).sum(axis=1) / 300


def networks():
    weights, biases = classifier("chain")
    parts = [weights / 4, weights / 2, weights / 4, rng.normal(0, 0.05, (len(biases), IVECTOR))]
    write("affine.mat", written(np.column_stack([*parts, biases]).round(4)))
    write(
        "config",
        f"input-node name=input dim={CEPSTRA}\ninput-node name=ivector dim={IVECTOR}\n"
        "component name=a type=AffineComponent matrix=affine.mat\ncomponent-node name=a component=a"
        " input=Append(input, Offset(input, 1), Offset(input, 2), ReplaceIndex(ivector, t, 0))\n"
        "output-node name=output input=a\n",
    )
    run("nnet3-init config - | nnet3-am-init chain.mdl - model/am/final.mdl")
    weights, biases = classifier("classic")
    size = len(biases)
    write(
        "nnet1/final.nnet",
        f"<Nnet>\n<AffineTransform> {size} {CEPSTRA}\n{written(weights.round(4))}"
        f"{written(biases.round(4))}<Softmax> {size} {size}\n</Nnet>\n",
    )
    write("nnet1/counts", written(np.full(size, 10)))
    run("copy-transition-model --binary=false classic.mdl nnet1/final.mdl")
    return len(parts[0]), size


def extractor():
    os.chdir("model/ivector")
    write("splice.conf", "--left-context=2\n--right-context=1\n")
    write("online_cmvn.conf", "--cmn-window=60\n--global-frames=20\n--speaker-frames=60\n")
    write(
        "global_cmvn.stats", written([[*rng.normal(0, 500, CEPSTRA), 100], [4e4] * CEPSTRA + [0]])
    )
    run("copy-matrix - final.mat", written(rng.normal(0, 0.01, (LDA, 4 * CEPSTRA + 1))))
    precisions = rng.uniform(0.5, 2, (GAUSSIANS, LDA))
    run(
        "gmm-global-copy - final.dubm",
        f"<DiagGMM> <WEIGHTS> {written(rng.dirichlet([5] * GAUSSIANS))} <MEANS_INVVARS> "
        f"{written(rng.normal(0, 1, precisions.shape) * precisions)} "
        f"<INV_VARS> {written(precisions)} </DiagGMM>\n",
    )
    bases = [written(rng.normal(0, 0.7, (LDA, IVECTOR)) * [0.1, *[1] * 19]) for _ in precisions]
    roots = rng.normal(0, 0.6, (GAUSSIANS, LDA, LDA))
    inverses = [
        written([row[: n + 1] for n, row in enumerate(x @ x.T + np.eye(LDA))]) for x in roots
    ]
    text = (
        f"<IvectorExtractor> <w> [ ]\n<w_vec> {written(np.full(GAUSSIANS, 1 / GAUSSIANS))}"
        f"<M> {GAUSSIANS} {''.join(bases)}<SigmaInv> {''.join(inverses)}"
        "<IvectorOffset> 10 </IvectorExtractor>\n"
    )
    run("ivector-extractor-copy - final.ie", text)
    os.chdir("../..")


def ivectors(options):
    files = {
        "splice-config": "splice.conf",
        "cmvn-config": "online_cmvn.conf",
        "lda-matrix": "final.mat",
        "global-cmvn-stats": "global_cmvn.stats",
        "diag-ubm": "final.dubm",
        "ivector-extractor": "final.ie",
    }
    options += "".join(f" --{key}=model/ivector/{name}" for key, name in files.items())
    write("speakers", "x x\n")
    text = "x " + written(seeded(1, 305, CEPSTRA, 20))
    found = matrix(run(f"ivector-extract-online2 {options} ark:speakers ark:- ark,t:-", text))
    return found.round(6).tolist()


def searches(model, graph, width, options):
    """For seeded scores: the best path's cost, and its words with their first and last frames."""
    text = "".join(f"{seed} {written(seeded(seed, rows, width, 3))}" for seed, rows in SEARCHES)
    run(
        f"latgen-faster-mapped --acoustic-scale=1 --allow-partial --lattice-beam=0.5 {options} "
        f"{model} {graph} ark:- ark:- | lattice-1best ark:- ark:best",
        text,
    )
    run("nbest-to-linear ark:best ark:/dev/null ark,t:heard ark,t:graph ark,t:acoustic")
    costs = np.loadtxt("graph")[:, 1] + np.loadtxt("acoustic")[:, 1]
    found = [{"seed": s, "rows": n, "words": []} for s, n in SEARCHES]
    aligned = f"lattice-align-words model/graph/phones/word_boundary.int {model} ark:best ark:-"
    for line in run(f"{aligned} | nbest-to-ctm --frame-shift=1 ark:- -").splitlines():
        seed, _, start, length, word = map(float, line.split())
        found[int(seed)]["words"].append([WORDS[int(word)], int(start), int(start + length)])
    return [each | {"cost": round(cost, 4)} for each, cost in zip(found, costs, strict=True)]


def main():
    for folder in "model/am", "model/graph", "model/ivector", "nnet1", "plain-grammar":
        Path(folder).mkdir(parents=True)
    write("model/conf/mfcc.conf", MFCC)
    write(
        "model/conf/model.conf",
        "--max-active=3000\n--beam=14.0\n--lattice-beam=2.0\n--acoustic-scale=1.0\n"
        "--frame-subsampling-factor=3\n--endpoint.silence-phones=1\n"
        "--endpoint.rule2.min-trailing-silence=0.6\n",
    )
    lexicon()
    hcl("chain", CHAIN, "gmm-init-biphone", 2)
    hcl("classic", CLASSIC, "gmm-init-mono", 1)
    graphs()
    chain, classic = networks()
    extractor()
    text = "x " + written(seeded(1, 305, CEPSTRA, 20))
    online = "apply-cmvn-online --config=model/ivector/online_cmvn.conf --norm-vars=true"
    results = {
        "chain": searches("chain.mdl", "HCLG-vector.fst", chain, "--beam=1000"),
        "classic": searches("classic.mdl", "nnet1/HCLG.fst", classic, "--beam=1000"),
        "ivectors": ivectors("--max-count=0"),
        "ivectors, limited": ivectors("--max-count=5 --ivector-period=24 --num-gselect=3"),
        "cmvn": matrix(run(f"{online} model/ivector/global_cmvn.stats ark:- ark,t:-", text))[::16]
        .round(5)
        .tolist(),
    }
    lines = (
        f"{json.dumps(key)}: {json.dumps(x, ensure_ascii=False)}" for key, x in results.items()
    )
    (CASES / "results.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    for name in "model", "nnet1", "plain-grammar":
        shutil.copytree(name, CASES / name, dirs_exist_ok=True)
    for name in "HCLG-vector.fst", "HCLG-const.fst", "words.txt":
        shutil.copy(name, CASES)


with tempfile.TemporaryDirectory() as scratch:
    os.chdir(scratch)
    main()
