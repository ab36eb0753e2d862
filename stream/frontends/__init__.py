"""Front ends, by the `type` that a manifest gives them."""

from voxloom.stream.frontends.base import FrontEnd
from voxloom.stream.frontends.spectral import Mel, Stft, Window

FRONT_ENDS: dict[str, type[FrontEnd]] = {
    "window": Window,
    "stft": Stft,
    "mel": Mel,
}
