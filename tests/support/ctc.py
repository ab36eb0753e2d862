"""A CTC model with no network: each label is a tone, and the blank is a hum under them all."""

import numpy as np
import tomli_w

RATE, HOP = 8000, 160
LETTERS = ["_", "|", *"abcdefghijklmnopqrstuvwxyz'"]
TABLE = {
    "rates": [RATE],
    "frontend": {"type": "stft", "size": HOP, "hop": HOP},
    "decoder": {"type": "ctc-beam", "labels": [*LETTERS, *["<pad>"] * (81 - len(LETTERS))]},
}


def write_model(folder, **decoder):
    path = folder / "tones.toml"
    path.write_text(tomli_w.dumps(TABLE | {"decoder": TABLE["decoder"] | decoder}))
    return path


def spoken(text):
    """A character takes 0.1 s: three frames of its tone, and two blank ones. "." is silence."""
    columns = [[LETTERS.index({" ": "|", ".": "_"}.get(c, c))] * 3 + [0, 0] for c in text]
    turns = np.ravel(columns)[:, None] * np.arange(HOP) / HOP
    return (0.5 * np.cos(2 * np.pi * turns)).ravel().astype(np.float32)
