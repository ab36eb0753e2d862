"""The records through which Python and compiled code talk about a turn.

A turn takes the audio that has come for some streams, and gives their rows of output. Lengths are
in samples unless they say otherwise.
"""

from typing import Any

import numpy as np


class Struct:
    """Named words, such as "name* age": addresses, which have a star, and int64."""

    def __init__(self, fields: str) -> None:
        self.names = fields.replace("*", "").split()
        self.addresses = {name[:-1] for name in fields.split() if name.endswith("*")}
        self.dtype = np.dtype([(name, np.int64) for name in self.names])
        self.size = self.dtype.itemsize

    def words(self, **values: Any) -> list[Any]:
        """Put the values in this record's order."""
        return [values[name] for name in self.names]


# A packet is `size` bytes for a stream. Packets' bytes follow one another, and a negative slot is
# passed over. The turn fills in the rest, and says in `used` how many bytes it took.
PACKET = Struct("slot size kind used start next")
ENCODED, FLOATS, END = range(3)  # The eight bytes of an END count the stream's frames.

# No decoder's or filter's overshoot reaches 30 dB over full scale, so floats beyond this are at
# another scale. The turn makes NaN of them, which fails their stream, and marks it as `loud`.
MAX_LEVEL = 32

# This is the part of a slot's record that follows the network's state. The last `history` samples
# at the native rate follow it.
STREAM = Struct(
    "width channels "  # the bytes and the values in a sample; a second value is the far end's
    "alaw "  # whether a value of one byte is in A-law, and not in mu-law
    "inward* outward* far* "  # the filters to and from the native rate, and the far end's; or null
    "tapped kept* room "  # whether to give out its first channel too: at `kept`, if so many fit
    "partial "  # the bytes of a sample whose rest has not come
    "floats loud "  # whether it has been fed any floats, and any beyond `MAX_LEVEL`
    "seen rows given "  # samples at the native rate; rows made; samples made at the stream's rate
    "head tail bytes blocked ending count length first frames row"  # its part in the current turn
)

# A filter changes the rate by `up / down`. `rows` holds `phases + 1` sets of `taps` weights each.
# `recent` and `seen` hold each slot's last `taps - 1` inputs, and their count.
# If `groups` is not 0, every `hop` inputs give a block of `outputs` in so many groups of `GROUP`.
# A group weighs `span` inputs from its entry in `starts`, and `bands` has the weights for each.
FILTER = Struct("up down taps phases rows* recent* seen* groups outputs hop span starts* bands*")
GROUP = 16

# A turn reports on each of its streams.
REPORT = Struct("slot rows samples flags")
ENDED, FAILED = 1, 2
# A stream is active if its decoder must look at its rows. It has `count` new rows, which lie at
# `start` in the results, after `first` earlier ones, and it is `length` samples long.
ACTIVE = Struct("slot count first length start")
TAP = Struct("slot start end")  # where a tapped stream's samples lie in `decoded`

ROOM = "line_rows", "work_size", "results_size", "decoded_size"
ZERO, MIRROR, REFLECT = range(3)
TURN = Struct(
    "streams actives taps rows samples flags left "  # what it made, and whether it left any audio
    "share low high "  # It takes up to `share` from each slot in this range
    "natives* native "  # whose entry here is `native`.
    "taken* stops* marks* "  # for each slot: its bytes so far, those it may reach, and a zero byte
    "records* pitch own drained "  # where a `STREAM`, and the memory `DRAINED`, lie in a record
    "size hop lead least history edge "  # of frames; the first one waits for `least` samples
    "channels "  # of frames, side by side. A stream that has fewer gets a silent far end.
    "lookahead stride tail outputs "  # of the network, which has so many outputs in a row
    "skip "  # outputs that come before the stream's first sample; -1 if they are scores
    "idle* column "  # `Decoder.idle` and `Decoder.column`, which say which streams are active
    "reports* active* tapped* line* filled* made* work* results* decoded* "
    "line_rows work_size results_size decoded_size"  # If too small, it only raises these.
)
