"""Telling which of a model's inputs are states, where the file does not say."""

import re
from collections.abc import Collection, Mapping

from voxloom.engine.errors import ModelError
from voxloom.engine.graph.cells import Shape

Pair = tuple[str, str]  # an input and an output

_STATE = re.compile(r"(?i)state|cache|hidden|cell|mem|hist|prev|past|^[hc][xn]?[._]?\d*$")
_DIRECTIONS = {"in", "input", "out", "output", "new", "next", "old", "prev", "past", "present"}
_DIRECTIONS |= {"init", "initial", "final", "last", "updated", "n", "o", "i"}


def pair_states(
    inputs: Mapping[str, Shape], outputs: Mapping[str, Shape], feeds: Collection[Pair]
) -> dict[str, str]:
    """Which inputs take which outputs' values from the step before. Refuses to guess.

    `feeds` has each input with each output that depends on it. Equal shapes are not enough, since
    a denoiser's input and output have them too: the first plain input is taken to be the signal,
    and the first plain output its result.
    """
    if len(inputs) < 2:
        return {}
    signal, result = _first_plain(inputs), _first_plain(outputs)
    fits = [(i, o) for i in inputs for o in outputs if inputs[i] == outputs[o]]
    pairs: dict[str, str] = {}

    def free() -> list[Pair]:
        return [(i, o) for i, o in fits if i not in pairs and o not in pairs.values()]

    def take_clear(found: list[Pair]) -> None:
        for i, o in found:
            rivals = sum(i == other_i or o == other_o for other_i, other_o in found) - 1
            if not rivals and i != signal:
                pairs[i] = o

    def named(i: str, o: str) -> bool:
        return _says_state(i) or _says_state(o)

    def plausible() -> list[Pair]:
        if len(outputs) < len(pairs) + 2:
            return []  # one output has to be the result
        return [
            (i, o)
            for i, o in free()
            if i != signal
            and ((i, o) in feeds or named(i, o))
            and (o != result or inputs[i] != inputs[signal])
        ]

    take_clear([(i, o) for i, o in free() if _stem(i) == _stem(o)])
    take_clear([(i, o) for i, o in free() if _bare(i) == _bare(o)])
    # A second signal, such as an echo canceller's far end, has the shape of the first.
    take_clear([(i, o) for i, o in plausible() if named(i, o) or inputs[i] != inputs[signal]])

    unclear = plausible()
    if min(len(inputs), len(outputs)) > len(pairs) + 1:  # the first input may be a state after all
        unclear += [(i, o) for i, o in free() if i == signal and _stem(i) == _stem(o)]
    for i, o in unclear:
        if o not in pairs.values():
            pairs.setdefault(i, o)
    if unclear:
        listed = ", ".join(f'"{i}": "{o}"' for i, o in pairs.items())
        raise ModelError(
            "it is not clear which outputs feed back into which inputs: "
            f"pass states={{{listed}}} if that is right, or states={{}} if there are none"
        )
    return {name: pairs[name] for name in inputs if name in pairs}


def _first_plain(names: Collection[str]) -> str:
    return min(names, key=_says_state, default="")


def _says_state(name: str) -> bool:
    return bool(_STATE.search(name) or _STATE.search("".join(_stem(name))))


def _stem(name: str) -> list[str]:
    """A name's words, less those that only say which way it goes: `h_in` and `newH` give `h`."""
    words = [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", name)]
    kept = [word for word in words if word not in _DIRECTIONS]
    return kept if any(map(str.isalpha, kept)) else [name]  # input_1 is no twin of output_1


def _bare(name: str) -> str:
    """The stem without a mark of time either: `h0` and `hn` give `h`."""
    return re.sub(r"(?<=[a-z])[01nt]$", "", "".join(_stem(name)))
