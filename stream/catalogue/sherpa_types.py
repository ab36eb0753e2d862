"""The streaming models that sherpa-onnx runs: from their files' metadata to a manifest's tables."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from voxloom.engine import ModelError
from voxloom.engine.errors import blame
from voxloom.engine.formats.loading import format_of
from voxloom.stream import checksums

Table = dict[str, Any]

_ICEFALL = "zipformer2", "zipformer", "lstm", "conformer"
_SUPPORTED = (
    "Voxloom runs streaming Zipformer, Zipformer2, LSTM, Conformer and NeMo transducers, "
    "and streaming Zipformer2 and NeMo CTC models"
)
_TAIL_MS = 500  # A model gives a word's last token up to about this long after the word.
_PEER_PADDING_MS = 800  # sherpa-onnx's server adds this, and leaves up to a chunk of it unheard.
_NEMO_SYMBOLS = 10  # on one frame
_NEMO_TAG = re.compile(r"<[a-z]{2,3}(-[A-Z]{2})?>")  # <unk> or a language: predicted, but not shown

_FBANK = {"type": "kaldi-fbank", "snip_edges": False, "scale": 1, "high_freq": -400}
_NEMO_FBANK = _FBANK | {"low_freq": 0, "high_freq": 0, "is_librosa": True}
_NEMO_FBANK |= {"window_type": "hann", "remove_dc_offset": False, "log_offset": 2**-24}
_WHISPER = {"type": "mel", "size": 400, "hop": 160, "lead": 120, "edge": "mirror"}
_WHISPER |= {"log": "log10", "top_db": 80, "cmvn": {"mean": -4, "std": 4}}


class Header(NamedTuple):
    """What an ONNX file says of itself."""

    metadata: dict[str, str]
    inputs: dict[str, list[int]]  # An open axis has the length 0.
    outputs: dict[str, list[int]]

    def number(self, key: str) -> int:
        if not re.fullmatch(r"[1-9][0-9]{0,8}", text := self.metadata.get(key, "").strip()):
            raise ModelError(f"its metadata needs a positive number for {key!r}, not {text!r}")
        return int(text)

    def shapes(self, names: Sequence[str]) -> dict[str, list[int]]:
        """Give these inputs' shapes for one stream."""
        return {name: [length or 1 for length in self.inputs[name]] for name in names}


def check_type(path: Path) -> None:
    """Refuse an encoder or a CTC model, by the name of its type, unless it is one that runs."""
    header = _header_of(path)
    metadata = header.metadata
    kind = metadata.get("streaming_model_type") or metadata.get("model_type")
    if _is_nemo(header) or (kind in _ICEFALL and "decode_chunk_len" in metadata):
        return
    if not kind:
        told = "its metadata has no model_type, as an offline or an unknown model's may not"
    elif kind.startswith((*_ICEFALL, "EncDec")) and "decode_chunk_len" not in metadata:
        told = f"it is an offline model, of the type {kind!r}"
    else:
        told = f"it is a model of the type {kind!r}"
    raise ModelError(f"{path}: {told}. {_SUPPORTED}")


def _header_of(path: Path) -> Header:
    with blame(path):
        if (found := format_of(path).title) != "ONNX":
            raise ModelError(f"its format is {found}, and not ONNX")
        return checksums.checksum(path, _read_header)


def _read_header(path: Path) -> Header:
    from voxloom.engine.formats.onnx.file import read_proto  # slow to import

    model = read_proto(path)
    weights = {tensor.name for tensor in model.graph.initializer}
    inputs, outputs = (
        {
            port.name: [max(axis.dim_value, 0) for axis in port.type.tensor_type.shape.dim]
            for port in ports
            if port.name not in weights
        }
        for ports in (model.graph.input, model.graph.output)
    )
    return Header({str(x.key): str(x.value) for x in model.metadata_props}, inputs, outputs)


def tables(files: Sequence[Path], labels: list[str], language: object) -> Table:
    """Describe an encoder with its predictor and joiner, or a CTC model alone.

    The paths of the networks and of the labels are left to the caller.
    """
    encoder, *others = map(_header_of, files)
    with blame(files[0]):
        is_nemo = _is_nemo(encoder)
        frontend, network = _nemo(encoder, language) if is_nemo else _icefall(encoder)
        if not others:
            frames = _frames(encoder, frontend["chunk"]["step"], is_nemo)
            if not (blanks := [x for x in ("<blk>", "<eps>", "<blank>") if x in labels]):
                raise ModelError("its tokens.txt has no <blk>, <eps> or <blank>")
            decoder = {"type": "ctc-beam", "blank": labels.index(blanks[0]), "frames": frames}
            # Like a transducer, it gives a token once it has heard it.
            decoder |= {"beam": 4, "delay_ms": 200}
            return {"frontend": frontend, "network": [network], "decoder": decoder}
    decoder = {"type": "transducer"}
    with blame(files[1]):
        if is_nemo:
            network["transposed"] += network["outputs"]
            decoder |= {"blank": -1, "symbols": _NEMO_SYMBOLS}
            decoder["labels"] = ["" if _NEMO_TAG.fullmatch(x) else x for x in labels]
            predictor = _nemo_predictor(others[0])
        else:
            decoder |= {"skip": ["<unk>"]} if "<unk>" in labels else {}
            tokens, *_ = _ports(others[0], 1, 1)[0]
            predictor = {"shapes": {tokens: [1, others[0].number("context_size")]}}
    with blame(files[2]):
        joiner = {"shapes": others[1].shapes(_ports(others[1], 2, 1)[0])}
    networks = [network, predictor | {"states": {}}, joiner | {"states": {}}]
    return {"frontend": frontend, "network": networks, "decoder": decoder}


def _is_nemo(encoder: Header) -> bool:
    """Its cache-aware exports have many names for their type, which its offline ones share."""
    return "cache_last_channel_dim1" in encoder.metadata


def _icefall(encoder: Header) -> tuple[Table, Table]:
    (features, *states), (result, *later) = _ports(encoder, 2, 2)
    frames, bins = encoder.number("T"), _bins(encoder, features, 2)
    network: Table = {"shapes": encoder.shapes(states) | {features: [1, frames, bins]}}
    if encoder.metadata["model_type"] == "conformer":  # It keeps no count of its own.
        network["takes"] = {features: "features", states.pop(): "position"}
    network |= {"states": _paired(states, later), "outputs": [result]}
    chunk = _chunk(frames, encoder.number("decode_chunk_len"))
    match encoder.metadata.get("feature", "fbank"):
        case "whisper":
            return _WHISPER | {"bins": bins, "chunk": chunk}, network
        case "fbank" | "":
            return _FBANK | {"num_mel_bins": bins, "chunk": chunk}, network
        case other:
            raise ModelError(f"it needs {other!r} features, and not 'fbank' or 'whisper'")


def _nemo(encoder: Header, language: object) -> tuple[Table, Table]:
    if (norm := encoder.metadata.get("normalize_type", "")) not in ("", "NA"):
        raise ModelError(f"its normalize_type, {norm!r}, needs the whole of an utterance")
    (features, length, *states), (result, _, *later) = _ports(encoder, 5, 5)
    frames, bins = encoder.number("window_size"), _bins(encoder, features, 1)
    constants = {length: frames}
    if "prompt_index" in states:
        states.remove("prompt_index")
        constants["prompt_index"] = _prompt(encoder, language)
    shapes = {features: [1, bins, frames], states[-1]: [1]}
    for name, cache in zip(states, ("channel", "time"), strict=False):
        shapes[name] = [1, *(encoder.number(f"cache_last_{cache}_dim{n}") for n in (1, 2, 3))]
    network = {"shapes": shapes, "constants": constants, "states": _paired(states, later)}
    network |= {"outputs": [result], "transposed": [features]}
    chunk = _chunk(frames, encoder.number("chunk_shift"))
    return _NEMO_FBANK | {"num_mel_bins": bins, "chunk": chunk}, network


def _nemo_predictor(header: Header) -> Table:
    (tokens, length, *states), (result, _, *later) = _ports(header, 4, 4)
    shapes = header.shapes([tokens, *states])
    return {"shapes": shapes, "constants": {length: 1}, "outputs": [result, *later]}


def _prompt(encoder: Header, language: object) -> int:
    """Number the language that a multilingual model is told to hear. By default it detects one."""
    try:
        listed = json.loads(encoder.metadata.get("prompt_dictionary", "")).items()
        prompts = {name.lower().replace("_", "-"): int(number) for name, number in sorted(listed)}
    except (ValueError, TypeError, AttributeError):
        raise ModelError("its metadata has no prompt_dictionary of languages and numbers") from None
    if language is None:
        return prompts["auto"] if "auto" in prompts else encoder.number("auto_prompt_id")
    wanted = str(language).lower()
    for name in wanted, *(x for x in prompts if x.startswith(f"{wanted}-")):
        if name in prompts:
            return prompts[name]
    raise ModelError(f"it has no language {language!r}, only {', '.join(prompts)}")


def _frames(model: Header, step: int, is_nemo: bool) -> int:
    """Count the frames of scores that a CTC model gives for a chunk."""
    return step // (model.number("subsampling_factor") if is_nemo else 4)


def _chunk(frames: int, step: int) -> Table:
    """At the end of a stream, a model with short chunks hears no less than under sherpa-onnx."""
    tail = max(_TAIL_MS, _PEER_PADDING_MS - 10 * frames)
    return {"frames": frames, "step": step, "tail_ms": tail}


def _bins(encoder: Header, features: str, axis: int) -> int:
    if len(shape := encoder.inputs[features]) != 3:
        raise ModelError(f"its first input, {features!r}, is not a batch of frames")
    return shape[axis] or 80


def _ports(header: Header, inputs: int, outputs: int) -> tuple[list[str], list[str]]:
    if len(header.inputs) < inputs or len(header.outputs) < outputs:
        raise ModelError(f"a network of its type has {inputs} inputs and {outputs} outputs or more")
    return list(header.inputs), list(header.outputs)


def _paired(states: list[str], later: list[str]) -> dict[str, str]:
    """Names differ between exporters, but the order does not."""
    if len(states) != len(later):
        raise ModelError(f"it takes {len(states)} states, and gives {len(later)}")
    return dict(zip(states, later, strict=True))
