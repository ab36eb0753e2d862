import numpy as np
import pytest

from voxloom.stream.frontends.base import Framing
from voxloom.stream.runtime.framing import Framer

PADDING = {"zero": "constant", "mirror": "symmetric", "reflect": "reflect"}


@pytest.mark.parametrize("edge", PADDING)
def test_frames_equal_slices_of_the_padded_stream(edge):
    random = np.random.default_rng(1)
    for _ in range(400):
        size, hop, length = (int(random.integers(1, n)) for n in (14, 16, 60))
        lead = int(random.integers(0, size))
        clip = random.normal(size=length).astype(np.float32)
        whole = max((length + lead - size) // hop + 1, 0)
        begins = np.arange(max(-(-length // hop), whole)) * hop - lead
        padded = np.pad(clip, 40, PADDING[edge])

        framer = Framer(Framing(size, hop, lead, lambda n, hop=hop: -(-n // hop), edge), 2)
        pieces = np.split(clip, np.sort(random.integers(0, length + 1, random.integers(8))))
        pushes = [
            framer.push(np.array([1]), x, np.array([len(x)]), np.array([x is pieces[-1]]))
            for x in pieces
        ]
        frames, filled, _ = map(np.concatenate, zip(*pushes, strict=True))
        np.testing.assert_array_equal(frames, [padded[40 + at :][:size] for at in begins])
        np.testing.assert_array_equal(filled, np.clip(length - begins, 0, size))
