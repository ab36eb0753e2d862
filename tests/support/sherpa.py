"""Tiny seeded models of each type that sherpa-onnx publishes, and sherpa-onnx as their oracle.

They have the real ports, state layouts and metadata. Their tokens follow the features and every
state, and digital silence gives blanks.
"""

import json
import math
import re
import string
from typing import NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from support.data import package
from support.onnx_models import Net

RATE, BINS = 16000, 80
PIECES = ["▁", *(f"▁{x}" for x in "AEIOST"), *string.ascii_uppercase, "'", "TH", "ING"]
_WIDTH, _HIDDEN, _CONTEXT = 16, 12, 2  # of an encoder's frame; of NeMo's predictor; in tokens
_FLOAT, _INT32, _INT64 = TensorProto.FLOAT, TensorProto.INT32, TensorProto.INT64


class Layout(NamedTuple):
    window: int  # feature frames that a chunk takes,
    shift: int  # and that it advances by
    stride: int  # feature frames for each output frame
    states: dict[str, tuple]  # shapes, in which "N" is the batch. Those named "len" are counts.
    metadata: dict[str, object]


_ZIPFORMER2 = Layout(45, 32, 4, {
    "cached_key_0": (4, "N", 4), "cached_nonlin_attn_0": (1, "N", 4, 3),
    "cached_val1_0": (4, "N", 2), "cached_val2_0": (4, "N", 2),
    "cached_conv1_0": ("N", 4, 2), "cached_conv2_0": ("N", 4, 2),
    "embed_states": ("N", 128, 3, 19), "processed_lens": ("N",),
}, {
    "model_type": "zipformer2", "num_encoder_layers": 1, "encoder_dims": 4, "num_heads": 2,
    "cnn_module_kernels": 5, "left_context_len": 4, "query_head_dims": 2, "value_head_dims": 1,
})  # fmt: skip
_ZIPFORMER = Layout(39, 32, 4, {
    "cached_len_0": (2, "N"), "cached_avg_0": (2, "N", 4), "cached_key_0": (2, 3, "N", 4),
    "cached_val_0": (2, 3, "N", 2), "cached_val2_0": (2, 3, "N", 2),
    "cached_conv1_0": (2, "N", 4, 2), "cached_conv2_0": (2, "N", 4, 2),
}, {
    "model_type": "zipformer", "num_encoder_layers": 2, "encoder_dims": 4, "attention_dims": 4,
    "cnn_module_kernels": 3, "left_context_len": 3,
})  # fmt: skip
_LSTM = Layout(9, 4, 4, {"state0": (2, "N", 4), "state1": (2, "N", 6)}, {
    "model_type": "lstm", "num_encoder_layers": 2, "d_model": 4, "rnn_hidden_size": 6,
})  # fmt: skip
_CONFORMER = Layout(75, 64, 4, {
    "cached_attn": (2, 64, "N", 4), "cached_conv": (2, 2, "N", 4), "processed_lens": ("N",),
}, {
    "model_type": "conformer", "num_encoder_layers": 2, "encoder_dim": 4, "left_context": 64,
    "right_context": 0, "chunk_size": 16, "cnn_module_kernel": 3, "pad_length": 11,
})  # fmt: skip
_NEMO = Layout(25, 16, 8, {
    "cache_last_channel": ("N", 2, 6, 4), "cache_last_time": ("N", 2, 4, 3),
    "cache_last_channel_len": ("N",),
}, {
    "model_type": "EncDecHybridRNNTCTCBPEModel", "normalize_type": "", "subsampling_factor": 8,
    "cache_last_channel_dim1": 2, "cache_last_channel_dim2": 6, "cache_last_channel_dim3": 4,
    "cache_last_time_dim1": 2, "cache_last_time_dim2": 4, "cache_last_time_dim3": 3,
})  # fmt: skip

TYPES = {
    "zipformer2": _ZIPFORMER2,
    "zipformer": _ZIPFORMER,
    "lstm": _LSTM,
    "conformer": _CONFORMER,
    "zipformer2-ctc": _ZIPFORMER2,
    "nemo": _NEMO,
    "nemo-ctc": _NEMO,
}


def write(folder, kind, seed=0, prompts=None, whisper=False):
    """Fill a folder with a model of one of `TYPES`, and give the folder.

    With `prompts`, which number some languages, NeMo's transducer is a multilingual one. With
    `whisper`, a Zipformer2 takes that model's features.
    """
    layout, is_ctc = TYPES[kind], kind.endswith("-ctc")
    if layout is _NEMO:
        labels = ["<unk>", *(piece.lower() for piece in PIECES), "<blk>"]
        files = _nemo(layout, labels, is_ctc, seed, prompts)
    else:
        labels = ["<blk>", "<sos/eos>", "<unk>", *PIECES]
        files = _icefall(layout, labels, is_ctc, seed, whisper)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tokens.txt").write_text("".join(f"{x} {n}\n" for n, x in enumerate(labels)), "utf-8")
    for name, part in files.items():
        (folder / f"{name}.onnx").write_bytes(part.serialized())
    return folder


def retag(path, **metadata):
    """Change a file's metadata. None takes a key away."""
    model = onnx.load(path)
    merged = {each.key: each.value for each in model.metadata_props} | metadata
    helper.set_model_props(model, {key: str(x) for key, x in merged.items() if x is not None})
    onnx.save(model, path)


def dequantize(source, target):
    """Write the float form of a file that ONNX Runtime has quantised dynamically."""
    model = onnx.load(source)
    graph, weights = model.graph, {tensor.name: tensor for tensor in model.graph.initializer}
    for node in graph.node:
        if node.op_type == "DynamicQuantizeLinear":  # Its input passes through, with a scale of 1.
            graph.initializer.append(numpy_helper.from_array(np.float32(1), node.output[1]))
            node.op_type = "Identity"
            del node.output[1:]
        elif node.op_type == "MatMulInteger":
            matrix, zero = (numpy_helper.to_array(weights[x]) for x in node.input[1::2])
            floats = numpy_helper.from_array(matrix.astype(np.float32) - zero, node.input[1])
            weights[node.input[1]].CopyFrom(floats)
            node.op_type = "MatMul"
            del node.input[2:]
    used = {name for node in graph.node for name in node.input}
    for name in weights.keys() - used:
        graph.initializer.remove(weights[name])
    del graph.value_info[:]
    onnx.save(model, target)


def first_network(folder):
    """Find the encoder, or the CTC model."""
    return next(x for x in sorted(folder.glob("*.onnx")) if not x.name.startswith(("dec", "join")))


def recognizer(folder, **options):
    """Load a folder into sherpa-onnx, with its float files where it has both kinds."""
    make = package("sherpa_onnx").OnlineRecognizer
    paths = sorted(folder.glob("*.onnx"), key=lambda path: ".int8." not in path.name)
    files = {re.split("[-.]", path.name)[0]: str(path) for path in paths}
    options |= {"tokens": str(folder / "tokens.txt"), "num_threads": 1}
    if "joiner" in files:
        return make.from_transducer(**files, **options)
    if "ctc" in files:
        return make.from_zipformer2_ctc(model=files["ctc"], **options)
    return make.from_nemo_ctc(**files, **options)


def greedy(folder, samples, language=None, **options):
    """Give sherpa-onnx's tokens for floats at 16 kHz, each with its time. A space stands for "▁".

    It adds no silence, so what does not fill a last chunk is left unheard.
    """
    peer = recognizer(folder, **options)
    stream = peer.create_stream()
    if language:
        stream.set_option("language", language)
    stream.accept_waveform(RATE, samples)
    stream.input_finished()
    while peer.is_ready(stream):
        peer.decode_stream(stream)
    times = [round(time, 2) for time in peer.timestamps(stream)]
    return list(zip(peer.tokens(stream), times, strict=True))


class _Part(Net):
    """One file of a model."""

    def __init__(self, seed, **metadata):
        super().__init__(13, seed)
        self.outputs, self.metadata = [], metadata

    def output(self, name, value, shape, kind=_FLOAT):
        self.Identity(value, outputs=[name])
        self.outputs.append(helper.make_tensor_value_info(name, kind, shape))

    def mix(self, x, inputs, outputs, gain=1.0):
        return self.MatMul(x, self.normal(inputs, outputs) * (2 * gain / math.sqrt(inputs)))

    def serialized(self):
        model = self.model([])
        model.graph.output.extend(self.outputs)
        helper.set_model_props(model, {key: str(value) for key, value in self.metadata.items()})
        return model.SerializeToString()


def _icefall(layout, labels, is_ctc, seed, whisper):
    chunk = {"T": layout.window, "decode_chunk_len": layout.shift}
    net = _Part(seed, **layout.metadata, **chunk, version=1, model_author="k2-fsa")
    features = net.Transpose(net.input("x", ["N", layout.window, BINS]), perm=[0, 2, 1])
    if whisper:
        net.metadata["feature"] = "whisper"
        features = net.Mul(net.Sub(features, 0.5), 4 * math.log(10))
    frames, states = _encode(net, layout, features)
    if is_ctc:
        scores = net.LogSoftmax(_logits(net, frames, labels, ["<sos/eos>", "<unk>"]))
        net.output("log_probs", scores, ["N", "frames", len(labels)])
    else:
        net.output("encoder_out", frames, ["N", "frames", _WIDTH])
    for name, state in states.items():
        if layout is not _CONFORMER or name != "processed_lens":  # Its caller does the counting.
            net.output(f"new_{name}", *state)
    if is_ctc:
        return {"ctc-epoch-9-avg-1": net}

    predictor = _Part(seed + 1, context_size=_CONTEXT, vocab_size=len(labels))
    ids = predictor.input("y", ["N", _CONTEXT], _INT64)
    rows = predictor.Gather(predictor.normal(len(labels), _WIDTH), predictor.Max(ids, 0))
    known = predictor.Unsqueeze(predictor.Cast(predictor.GreaterOrEqual(ids, 0), to=_FLOAT), [2])
    flat = predictor.Reshape(predictor.Mul(rows, known), [0, -1])
    predictor.output("decoder_out", predictor.mix(flat, _CONTEXT * _WIDTH, _WIDTH), ["N", _WIDTH])

    joiner = _Part(seed + 2, joiner_dim=_WIDTH)
    both = joiner.Add(*(joiner.input(f"{x}coder_out", ["N", _WIDTH]) for x in ("en", "de")))
    joiner.output("logit", _logits(joiner, both, labels, ["<sos/eos>"]), ["N", len(labels)])
    parts = {"encoder": net, "decoder": predictor, "joiner": joiner}
    return {f"{name}-epoch-9-avg-1": part for name, part in parts.items()}


def _nemo(layout, labels, is_ctc, seed, prompts):
    sizes = {"window_size": layout.window, "chunk_shift": layout.shift}
    net = _Part(seed, **layout.metadata, **sizes, vocab_size=len(labels) - 1, model_author="NeMo")
    features = net.input("audio_signal", ["N", BINS, "time"])
    length = net.input("length", ["N"], _INT64)
    frames, states = _encode(net, layout, features)
    error = net.Cast(net.Sub(length, layout.window), to=_FLOAT)
    frames = net.Add(frames, net.Unsqueeze(error, [1, 2]))
    if prompts:
        net.metadata["prompt_dictionary"] = json.dumps(prompts)
        index = net.input("prompt_index", ["N"], _INT64)
        prompt = net.Gather(net.normal(128, 1, _WIDTH) / 4, index)
        frames = net.Add(frames, prompt)
    if is_ctc:
        scores = net.LogSoftmax(_logits(net, frames, labels, ["<unk>"]))
        net.output("logprobs", scores, ["N", "frames", len(labels)])
    else:
        net.output("outputs", net.Transpose(frames, perm=[0, 2, 1]), ["N", _WIDTH, "frames"])
    count = net.Div(net.Sub(length, layout.window - layout.shift), layout.stride)
    net.output("encoded_lengths", count, ["N"], _INT64)
    for name, state in states.items():
        net.output(f"{name}_next".replace("len_next", "next_len"), *state)
    for port, axis in zip(net.inputs[2:4], (2, 3), strict=True):
        port.type.tensor_type.shape.dim[axis].dim_param = f"{port.name}_size"  # See the metadata.
    if is_ctc:
        return {"model": net}
    net.metadata |= {"pred_rnn_layers": 1, "pred_hidden": _HIDDEN}

    joiner = _Part(seed + 2)
    frame, prediction = (
        joiner.Transpose(joiner.input(name, ["N", size, f"{name}_time"]), perm=[0, 2, 1])
        for name, size in [("encoder_outputs", _WIDTH), ("decoder_outputs", _HIDDEN)]
    )
    prediction = joiner.Unsqueeze(joiner.mix(prediction, _HIDDEN, _WIDTH, 4), [1])
    both = joiner.Add(joiner.Unsqueeze(frame, [2]), prediction)
    logits = _logits(joiner, both, labels, ["<unk>"], margin=9.5)  # A frame may give ten tokens.
    joiner.output("outputs", logits, ["N", "frames", "tokens", len(labels)])
    return {"encoder": net, "decoder": _lstm_predictor(_Part(seed + 1), labels), "joiner": joiner}


def _lstm_predictor(net, labels):
    """Its state's ports have whatever names the exporter's tracing gave them."""
    ids = net.input("targets", ["N", "tokens"], _INT32)
    length = net.input("target_length", ["N"], _INT32)
    state = net.input("states.1", [1, "N", _HIDDEN]), net.input("onnx::LSTM_3", [1, 1, _HIDDEN])
    rows = net.Transpose(net.Gather(2 * net.normal(len(labels), _HIDDEN), ids), perm=[1, 0, 2])
    weights = net.recurrent_weights("LSTM", _HIDDEN, _HIDDEN)
    rows, *state = net.LSTM(rows, *weights, "", *state, hidden_size=_HIDDEN, outputs=3)
    rows = net.Transpose(net.Squeeze(rows, [1]), perm=[1, 2, 0])
    net.output("outputs", rows, ["N", _HIDDEN, "tokens"])
    net.output("prednet_lengths", length, ["N"], _INT32)
    for name, value in zip(["states", "74"], state, strict=True):
        net.output(name, value, [1, "N", _HIDDEN])
    return net


def _encode(net, layout, features):
    """Turn (N, bins, time) into (N, frames, width), whose first channel is high in silence.

    Also give each state's next value, shape and type.
    """
    kernel = net.normal(_WIDTH, BINS, layout.window - layout.shift + layout.stride)
    kernel -= kernel.mean(2, keepdims=True) * 0.98  # so that change counts for more than level
    kernel *= 2 / math.sqrt(kernel[0].size)
    kernel[0], bias = -4 / kernel[0].size, np.float32([-4 * 14] + [0] * (_WIDTH - 1))
    frames = net.Transpose(
        net.Conv(features, kernel, bias, strides=[layout.stride]), perm=[0, 2, 1]
    )
    summary = net.Tanh(net.ReduceMean(frames, axes=[1], keepdims=0))
    states, gain = {}, 1.5 / math.sqrt(len(layout.states))
    for name, shape in layout.states.items():
        kind, axis = _INT64 if "len" in name else _FLOAT, shape.index("N")
        order = [axis, *(n for n in range(len(shape)) if n != axis)]
        sizes = [shape[n] for n in order[1:]]
        flat = net.Reshape(net.Transpose(net.input(name, shape, kind), perm=order), [0, -1])
        if kind == _INT64:  # As in the real models, a count only lifts a mask.
            steps = np.arange(0, 64, 4)
            mask = net.Cast(net.Less(steps, net.Slice(flat, [0], [1], [1])), to=_FLOAT)
            recalled = net.mix(mask, len(steps), _WIDTH, gain)
            after = net.Add(name, layout.shift // layout.stride)
        else:
            recalled = net.mix(flat, math.prod(sizes), _WIDTH, gain)
            flat = net.Add(net.Mul(flat, 0.5), net.mix(summary, _WIDTH, math.prod(sizes)))
            after = net.Transpose(net.Reshape(flat, [0, *sizes]), perm=np.argsort(order).tolist())
        frames, states[name] = net.Add(frames, net.Unsqueeze(recalled, [1])), (after, shape, kind)
    return frames, states


def _logits(net, hidden, labels, never, margin=7.5):
    """The blank scores `margin` in speech, and far more in silence."""
    weights, blank = net.normal(_WIDTH, len(labels)) * 2, labels.index("<blk>")
    bias = np.float32([-50 * (label in never) for label in labels])
    weights[0], weights[:, blank] = 0, 0
    weights[0, blank], bias[blank] = 10, 10 + margin
    return net.Add(net.MatMul(net.Tanh(hidden), weights), bias)
