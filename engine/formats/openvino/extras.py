"""What legacy IR keeps beside its layers: means to subtract, and ranges for calibration."""

import math
from collections.abc import Mapping
from xml.etree.ElementTree import Element

import numpy as np

from voxloom.engine.errors import ModelError, blame
from voxloom.engine.formats.openvino.markup import Attributes
from voxloom.engine.formats.openvino.weights import WeightsFile
from voxloom.engine.formats.options import check_names
from voxloom.engine.graph.cells import Array, Shape


def means(root: Element, inputs: Mapping[str, Shape], weights: WeightsFile) -> dict[str, Array]:
    """Read what `pre-process` subtracts from an input. Like OpenVINO, this ignores its scales."""
    element = root.find("pre-process")
    if element is None or element.find("channel/mean") is None or not inputs:
        return {}
    given = Attributes.of(element)
    name = given.text("reference-layer-name", "").strip()
    name = name or min(inputs, key=lambda name: len(inputs[name]) != 4)
    check_names("<pre-process>", [name], "input", inputs)
    shape = inputs[name] if len(inputs[name]) > 1 else (1, *inputs[name], 1)[:2]
    channels, plane = shape[1], shape[2:]
    found: dict[int, Array] = {}
    number = -1
    with blame("<pre-process>"):
        for channel in element.iterfind("channel"):
            number = Attributes.of(channel).integer("id", number + 1)
            mean = Attributes.of(channel.find("mean"))
            if number in found or not 0 <= number < channels:
                raise ModelError(f"channel {number} is repeated, or not one of {channels}")
            if "value" in mean:
                found[number] = np.full([1] * len(plane), mean.number("value"))
            elif mean:
                image = weights.locate(mean, given.text("mean-precision", "FP32")).read()
                if image.size != math.prod(plane):
                    raise ModelError(f"a mean of {image.size} values does not fit {plane}")
                found[number] = image.reshape(plane)
        if len(found) != channels:
            raise ModelError(f"it has means for {len(found)} of {name!r}'s {channels} channels")
        if len({mean.shape for mean in found.values()}) > 1:
            raise ModelError("it mixes mean values with mean images")
    return {name: np.stack([found[number] for number in range(channels)]).astype(np.float32)}


def ranges(root: Element) -> dict[str, tuple[Array, Array]]:
    """Read each layer's least and greatest output, channel by channel, from `statistics`."""
    found = {}
    for element in root.iterfind("statistics/layer"):
        given = Attributes({child.tag: child.text or "" for child in element})
        with blame(f"<statistics> of layer {given.get('name', '').strip()!r}"):
            name = given.text("name").strip()
            low, high = (np.array(given.numbers(end), np.float32) for end in ("min", "max"))
            if not low.size or low.size != high.size:
                raise ModelError(f"it has {low.size} minima and {high.size} maxima")
            if not (np.isfinite([low, high]).all() and (low <= high).all()):
                raise ModelError("its ranges must be finite, with no minimum above its maximum")
        found[name] = low, high
    return found
