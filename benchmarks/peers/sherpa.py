"""sherpa-onnx on one thread, driven as its own examples drive it. It imports none of Voxloom."""

import functools
import math
import tempfile
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import sherpa_onnx
from numpy.typing import NDArray

Samples = NDArray[np.int16]

_RATE = 16000
_TAIL = np.zeros(round(0.66 * _RATE), np.float32)  # Without this silence it loses the last word.
_ENDPOINT = 0.8  # seconds, as ours


class Sherpa:
    def __init__(self, tokens: str, encoder: str, decoder: str, joiner: str) -> None:
        self._files = {"tokens": tokens, "encoder": encoder, "decoder": decoder, "joiner": joiner}
        pieces = [line.split()[0] for line in Path(tokens).read_text("utf-8").splitlines()]
        self._cased = str.upper if "E" in pieces and "e" not in pieces else str.lower
        # Not every model comes with its tokeniser. That lists its pieces from the likeliest down,
        # so Zipf's law gives back their scores well enough to split a word as it would.
        total = math.log(len(pieces))
        self._scores = {x: -math.log(rank * total) for rank, x in enumerate(pieces, 1)}

    def recognizer(self, beam: int, **options: object) -> Any:
        return sherpa_onnx.OnlineRecognizer.from_transducer(
            **self._files,
            num_threads=1,
            decoding_method="modified_beam_search" if beam > 1 else "greedy_search",
            max_active_paths=beam,
            **options,
        )

    def takes_batches(self) -> bool:
        """An encoder that was exported for phones has room for one stream only."""
        import onnx  # here, so that it is no part of a timed start

        features = onnx.load(self._files["encoder"]).graph.input[0]
        return not features.type.tensor_type.shape.dim[0].dim_value

    def listener(self, beam: int) -> Any:
        """Make a recogniser that ends utterances, for `live`."""
        rules = {"enable_endpoint_detection": True, "rule2_min_trailing_silence": _ENDPOINT}
        return self.recognizer(beam, **rules)

    def words(
        self, clips: Sequence[Samples], beam: int, hotwords: Sequence[Sequence[str]] = ()
    ) -> Iterator[list[str]]:
        """Transcribe each clip, with its own list of hotwords if there are any."""
        with tempfile.TemporaryDirectory() as folder:
            vocabulary = Path(folder, "bpe.vocab")
            vocabulary.write_text("".join(f"{x}\t{y}\n" for x, y in self._scores.items()), "utf-8")
            peer = self.recognizer(beam, modeling_unit="bpe", bpe_vocab=str(vocabulary))
        for n, clip in enumerate(clips):
            stream = peer.create_stream(self._cased("/".join(hotwords[n])) if hotwords else None)
            _give(stream, clip)
            while peer.is_ready(stream):
                peer.decode_stream(stream)
            yield peer.get_result(stream).lower().split()

    def keywords(self, clips: Sequence[Samples], phrases: Sequence[str]) -> Iterator[list[str]]:
        """List the phrases that its keyword spotter finds in each clip, at its own settings."""
        spelt = (self._split(self._cased(f" {x}".replace(" ", "▁")))[1] for x in phrases)
        with tempfile.TemporaryDirectory() as folder:
            listed = Path(folder, "keywords.txt")
            listed.write_text("".join(f"{x}@{n}\n" for n, x in enumerate(spelt)), "utf-8")
            peer = sherpa_onnx.KeywordSpotter(
                **self._files, keywords_file=str(listed), num_threads=1
            )
        for clip in clips:
            _give(stream := peer.create_stream(), clip)
            found = []
            while peer.is_ready(stream):
                peer.decode_stream(stream)
                if number := peer.get_result(stream):
                    found.append(phrases[int(number)])
                    peer.reset_stream(stream)
            yield found

    def _split(self, text: str) -> tuple[float, str]:
        """Find the likeliest pieces of a text, and their score."""

        @functools.cache
        def rest(at: int) -> tuple[float, str]:
            pieces = (x for x in self._scores if text.startswith(x, at))
            ways = ((x, *rest(at + len(x))) for x in pieces)
            scored = ((self._scores[x] + score, f"{x} {more}") for x, score, more in ways)
            return max(scored, default=(-math.inf if text[at:] else 0, ""))

        return rest(0)


def live(peer: Any, calls: Sequence[Sequence[bytes]], batch: int = 32) -> Iterator[list[str]]:
    """Give each call its next packet, and then the words that the first call has finished."""
    streams = [peer.create_stream() for _ in calls]

    def decode() -> list[str]:
        words = list[str]()
        while ready := list(islice(filter(peer.is_ready, streams), batch)):
            peer.decode_streams(ready)
            for stream in ready:
                text = peer.get_result(stream)
                if peer.is_endpoint(stream):
                    words += text.lower().split() if stream is streams[0] else []
                    peer.reset(stream)
        return words

    for packets in zip(*calls, strict=True):
        for stream, packet in zip(streams, packets, strict=True):
            stream.accept_waveform(_RATE, _floats(np.frombuffer(packet, np.int16)))
        yield decode()
    for stream in streams:
        _give(stream, np.zeros(0, np.int16))
    yield decode() + peer.get_result(streams[0]).lower().split()


def _give(stream: Any, clip: Samples) -> None:
    stream.accept_waveform(_RATE, np.concatenate([_floats(clip), _TAIL]))
    stream.input_finished()


def _floats(samples: Samples) -> NDArray[np.float32]:
    return samples * np.float32(1 / 32768)
