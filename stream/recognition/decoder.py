"""The decoder type "kaldi". Numba is imported only when one is used."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Self

from voxloom.engine.graph.cells import Array
from voxloom.stream import validation
from voxloom.stream.decoders import missing
from voxloom.stream.decoders.base import Decoder, Layout
from voxloom.stream.errors import collecting, warn
from voxloom.stream.recognition.settings import ACOUSTIC, Search

if TYPE_CHECKING:
    from voxloom.stream.recognition.recogniser import KaldiModel


class Kaldi(Search, frozen=True, kw_only=True):
    def changed(self, keys: Mapping[str, object], layout: Layout) -> Self:
        with collecting([]):  # A stream is told of missing words by events, and not in a log.
            own = super().changed(keys, layout)
        # `max_active` bounds the tokens that go on, and the others how many each of those makes.
        most = {
            "max_active": self.max_active,
            "beam": 2 * self.beam,
            "beam_delta": 4 * self.beam_delta,
        }
        validation.check_limits(own, most, {"acoustic_scale": self.acoustic_scale / 2})
        return own

    def check(self, layout: Layout) -> None:
        if words := self.loaded(layout).language.choice(self.phrases).missing:
            warn(missing.warning(words))

    def create(self, layout: Layout, slots: int) -> Decoder:
        from voxloom.stream.recognition.recogniser import Recogniser

        return Recogniser(self, self.loaded(layout), layout, slots)

    def lookahead(self, layout: Layout) -> int:
        held = self.ivector.period - 1 if self.ivector else 0
        return layout.networks[ACOUSTIC].lookahead + held

    def network_inputs(self, layout: Layout, name: str, rows: Array) -> dict[str, Array]:
        return self.loaded(layout).inputs.of_recording(rows)

    def loaded(self, layout: Layout) -> "KaldiModel":
        from voxloom.stream.recognition.recogniser import KaldiModel

        if "recognition" not in layout.shared:
            layout.shared["recognition"] = KaldiModel(self, layout)
        return layout.shared["recognition"]  # type: ignore[no-any-return]
