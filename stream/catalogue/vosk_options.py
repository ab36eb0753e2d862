"""A Vosk model's `.conf` files, as a manifest's tables. Each function raises ModelError."""

import math
from collections.abc import Collection
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np

from voxloom.engine import ModelError
from voxloom.stream import validation
from voxloom.stream.decoders.words import Endpoint
from voxloom.stream.frontends import FRONT_ENDS, dsp
from voxloom.stream.recognition import texts
from voxloom.stream.recognition.settings import ENDPOINTS, MAX_ACTIVE, Ivector, Search
from voxloom.stream.stages.manifest import Rate

Options = dict[str, Any]  # as `texts.options` gives them

OLD_LAYOUT = {  # what Vosk assumes for a model that has no model.conf
    "max_active": 7000,
    "beam": 13.0,
    "acoustic_scale": 1.0,
    "frame_subsampling_factor": 3,
    "endpoint.silence_phones": "1:2:3:4:5:6:7:8:9:10",
}
_RULE = {
    "must_contain_nonsilence": "speech",
    "min_trailing_silence": "silence",
    "max_relative_cost": "cost",
    "min_utterance_length": "length",
}
# These change no best path. They are for lattices, compiling, logs, resampling, and a warp of the
# mel scale that Vosk never applies.
_IGNORED = (
    *("lattice_beam", "prune_", "determinize", "hash_ratio", "delta", "max_mem", "minimize"),
    *("phone_determinize", "word_determinize", "debug_", "optimization.", "memory_pool_"),
    *("computation.", "print_args", "verbose", "allow_", "max_feature_vectors", "vtln_"),
)
_SILENCE = "endpoint.silence_phones"
_Factor = Annotated[int, msgspec.Meta(ge=1)]
_Frames = Annotated[int, msgspec.Meta(ge=0)]


class ModelConf(NamedTuple):
    network: dict[str, Any]
    decoder: dict[str, Any]
    period: int  # Vosk makes an i-vector for each chunk of so many frames.


def frontend(kind: str, options: Options) -> tuple[int, dict[str, Any]]:
    """Give the rate and the `[frontend]` table that an `mfcc.conf` or `fbank.conf` stands for."""
    if not options:
        raise ModelError("it has no options, so it is empty or cut short")
    types = {"sample_frequency": Rate} | _types(FRONT_ENDS[kind])
    table: Options = {"type": kind, "dither": 1.0} | _checked(options, types)
    rate = table.pop("sample_frequency", 16000)
    try:
        _check_filters(validation.typed(table, FRONT_ENDS, "frontend"), rate)
    except ValueError as error:
        raise ModelError(str(error)) from None
    return rate, table


def decoding(options: Options, is_chain: bool) -> ModelConf:
    """Give the `[network]` and `[decoder]` keys that a `model.conf` stands for."""
    # Vosk cannot run without the first, and Kaldi's defaults for the others suit no chain model.
    _require(options, [*["acoustic_scale", "frame_subsampling_factor"] * is_chain, _SILENCE])
    search = _types(Search, ["beam", "beam_delta", "max_active", "min_active", "acoustic_scale"])
    rules = {
        f"endpoint.rule{number}.{theirs}": (number - 1, ours)
        for number in range(1, len(ENDPOINTS) + 1)
        for theirs, ours in _RULE.items()
    }
    types = search | {name: _types(Endpoint)[ours] for name, (_, ours) in rules.items()}
    types |= {
        "max_active": Annotated[int, msgspec.Meta(ge=2)],
        "frame_subsampling_factor": _Factor,
        "extra_left_context_initial": _Frames,
        "frames_per_chunk": _types(Ivector)["period"],
        _SILENCE: int | Annotated[str, msgspec.Meta(pattern=r"^\d+([:,]\d+)*$")],
    }
    own = _checked(options, types)

    endpoints = [msgspec.structs.asdict(rule) for rule in ENDPOINTS]
    for name in own.keys() & rules.keys():
        endpoints[rules[name][0]][rules[name][1]] = own[name]
    for number, rule in enumerate(endpoints, 1):
        if not rule["silence"] and not rule["length"]:
            raise ModelError(f"--endpoint.rule{number} waits for no silence and for no length")
    decoder = {name: own[name] for name in search if name in own} | {
        "max_active": min(own.get("max_active", math.inf), MAX_ACTIVE),
        "silence_phones": texts.integers(str(own[_SILENCE]).replace(",", ":"), ":"),
        "endpoints": endpoints,
    }
    network = {
        "subsampling": own.get("frame_subsampling_factor", 1),
        "context": [own.get("extra_left_context_initial", 0), 0],
    }
    return ModelConf(network, decoder, own.get("frames_per_chunk", 24))


def _check_filters(kaldi: Any, rate: int) -> None:
    """Kaldi refuses a mel filter that holds no bin, so no model was trained with one."""
    high = kaldi.high_freq if kaldi.high_freq > 0 else rate / 2 + kaldi.high_freq
    dsp.check_band("low_freq and high_freq", kaldi.low_freq, high, rate)
    size = kaldi.framing(rate).size
    padded = dsp.power_of_two(size) if kaldi.round_to_power_of_two else size
    bins = np.fft.rfftfreq(padded, 1 / rate)
    corners = np.geomspace(700 + kaldi.low_freq, 700 + high, kaldi.num_mel_bins + 2) - 700
    if (bins.searchsorted(corners[:-2]) == bins.searchsorted(corners[2:])).any():
        raise ValueError(f"{kaldi.low_freq:g} to {high:g} Hz is too narrow for --num-mel-bins")


def _require(options: Options, names: Collection[str]) -> None:
    if absent := [_flag(name) for name in names if name not in options]:
        raise ModelError(f"it does not set {', '.join(absent)}, so it is empty or cut short")


def _checked(options: Options, types: dict[str, Any]) -> Options:
    """Check the options that have an effect, and give them. As in Kaldi, none may be unknown."""
    used = {key: x for key, x in options.items() if key in types or not key.startswith(_IGNORED)}
    for name, value in used.items():
        if name not in types:
            fix = validation.suggestion(_flag(name), map(_flag, types))
            raise ModelError(f"unknown option {_flag(name)[:60]!a}: {fix}")
        try:
            validation.checked(value, types[name], _flag(name))
        except ValueError as error:
            raise ModelError(str(error)) from None
    return used


def _types(kind: type[msgspec.Struct], names: Collection[str] = ()) -> dict[str, Any]:
    fields = msgspec.structs.fields(kind)
    return {each.name: each.type for each in fields if each.name in names or not names}


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
