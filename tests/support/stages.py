"""Tiny stages to put in lists: a filter, a speech detector, a whistle detector and plain frames."""

import tomllib

import numpy as np
import tomli_w

from support.pipelines import TINY, tiny_table
from voxloom.stream import Pipeline

_SPECTRA = {"type": "stft", "size": 16, "hop": 16}
TABLES = {
    "filter": {
        "rates": [16000],
        "frontend": {"type": "stft", "size": 64, "hop": 24, "splice": [0, 2]},
        "decoder": {"type": "audio", "attenuation_limit_db": 20},
    },
    "vad": tiny_table()
    | {"network": tiny_table()["network"] | {"path": str(TINY.with_suffix(".onnx"))}},
    "frames": {"rates": [8000], "frontend": {"type": "window", "size": 40, "hop": 40}},
    "runs": {"rates": [8000], "frontend": _SPECTRA | {"stack": 8}, "decoder": {"type": "labels"}},
    "whistle": {
        "rates": [8000],
        "frontend": {"type": "stft", "size": 160, "hop": 160},
        "decoder": {"type": "keywords", "threshold": 12, "smoothing_ms": 0, "refractory_ms": 900},
    },
}
ON_SPEECH, ON_KEYWORD = {"when": "speech"}, {"when": "keyword"}
TALK = ("-", 0.5), ("t", 0.5), ("-", 0.3), ("t", 0.4), ("-", 0.6), ("t", 0.35)
COMMANDS = (
    ("t", 0.4),
    ("-", 0.4),
    ("w", 0.3),
    ("-", 0.5),
    ("t", 0.6),
    ("-", 0.5),
    ("w", 0.3),
    ("t", 0.7),
)
LISTS = {
    "plain": ("filter", "vad", "whistle", "runs"),
    "side by side": ("runs", "vad", "filter"),
    "gated": ("filter", "vad", ("whistle", ON_SPEECH), ("runs", ON_KEYWORD)),
    "late audio": ("vad", "whistle", "filter", ("runs", ON_KEYWORD), ("filter", ON_SPEECH)),
}
EVERYTHING = "scores", "events", "audio", "utterances"


def write(folder, *stages):
    """A list's manifest, with its stages' beside it. A stage is a name, or a name and more keys."""
    for name, table in TABLES.items():
        (folder / f"{name}.toml").write_text(tomli_w.dumps(table))
    entries = [(stage, {}) if isinstance(stage, str) else stage for stage in stages]
    table = {"version": 2, "stage": [{"model": f"{name}.toml", **keys} for name, keys in entries]}
    (folder / "list.toml").write_text(tomli_w.dumps(table))
    return folder / "list.toml"


def listed(folder, *stages, **settings):
    return Pipeline.load(write(folder, *stages), settings)


def alone(name, **decoder):
    table = tomllib.loads(tomli_w.dumps(TABLES[name]))
    return Pipeline.from_settings(
        table | ({"decoder": table["decoder"] | decoder} if decoder else {})
    )


def scene(rate, *parts):
    """Floats: each part is seconds of silence ("-"), talk ("t") or a whistle ("w")."""
    random, pieces = np.random.default_rng(0), []
    for kind, seconds in parts:
        count = int(seconds * rate)
        talk = random.normal(0, 0.2, count // (rate // 8000 or 1) + 1).repeat(rate // 8000 or 1)[
            :count
        ]
        sounds = {
            "-": np.zeros(count),
            "t": talk,
            "w": 0.6 * np.sin(2000 * np.pi * np.arange(count) / rate),
        }
        pieces.append(sounds[kind])
    return np.concatenate(pieces).astype(np.float32)
