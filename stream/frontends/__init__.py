"""Front ends, by the `type` that a manifest gives them."""

from voxloom.stream.frontends.base import FrontEnd
from voxloom.stream.frontends.erb import Erb
from voxloom.stream.frontends.kaldi import KaldiFbank, KaldiMfcc
from voxloom.stream.frontends.spectral import Mel, Stft, Window
from voxloom.stream.frontends.speech_features import Fbank, LogFbank, Mfcc

FRONT_ENDS: dict[str, type[FrontEnd]] = {
    "window": Window,
    "stft": Stft,
    "mel": Mel,
    "erb": Erb,
    "fbank": Fbank,
    "logfbank": LogFbank,
    "mfcc": Mfcc,
    "kaldi-fbank": KaldiFbank,
    "kaldi-mfcc": KaldiMfcc,
}
