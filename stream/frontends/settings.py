"""The ranges of settings. They lie well above real use, and keep NaN and infinity out."""

from typing import Annotated

from msgspec import Meta

MAX_SAMPLES = 1 << 16  # of a frame, a hop or an FFT

Samples = Annotated[int, Meta(ge=1, le=MAX_SAMPLES)]
Lead = Annotated[int, Meta(ge=0, le=MAX_SAMPLES)]
Filters = Annotated[int, Meta(ge=1, le=512)]
Context = Annotated[int, Meta(ge=0, le=256)]  # frames
Frames = Annotated[int, Meta(ge=1, le=256)]
Hertz = Annotated[float, Meta(ge=0, le=1e6)]
Fraction = Annotated[float, Meta(ge=0, le=1)]
Positive = Annotated[float, Meta(gt=0, le=1e12)]
NonNegative = Annotated[float, Meta(ge=0, le=1e12)]
Finite = Annotated[float, Meta(ge=-1e12, le=1e12)]
