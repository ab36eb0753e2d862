"""What quantisation decided. It is kept with the model, for `inspect` and for int16 inputs."""

from dataclasses import dataclass

BYTES = "int8x8"  # Its inputs have too few bits for a fixed scale, so each step finds its own.
NARROW = "int7x8"  # the same, with weights that a CPU without VNNI multiplies more quickly
PRECISIONS = NARROW, BYTES, "int8", "int16", "float32"  # from the narrowest


@dataclass(frozen=True)
class LayerReport:
    precision: str
    range: float = 0.0  # the largest input in calibration
    scale: float = 0.0  # an input times this is its int16: the least of several, or 0 for none
    error: float = 0.0  # of its outputs in calibration, relative to their size
    reason: str = ""  # why it is not at the model's precision


@dataclass(frozen=True)
class Quantization:
    precision: str
    input_scales: dict[str, float]
    layers: dict[str, LayerReport]
