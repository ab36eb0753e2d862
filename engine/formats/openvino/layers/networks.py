"""Matrix products, convolutions and pooling."""

from typing import Any

from voxloom.engine.errors import ModelError
from voxloom.engine.formats.openvino.layers.elementwise import scaled
from voxloom.engine.formats.openvino.markup import Attributes
from voxloom.engine.formats.openvino.translation import Site, legacy, modern
from voxloom.engine.layers.convolution import Window
from voxloom.engine.operators.call import Value

_PADDING = {"explicit": "NOTSET", "notset": "NOTSET", "valid": "VALID"}
_PADDING |= {"same_upper": "SAME_UPPER", "same_lower": "SAME_LOWER"}


@legacy("FullyConnected", "InnerProduct")
def _dense(site: Site) -> Value:
    x, width = site.op("Flatten", site[0], axis=1), site.data.integer("out-size")
    weights = site.blob("weights", width, x.shape[1])
    y = site.op("Gemm", x, weights, site.biases(width), transB=1)
    return site.reshape(y, [*y.shape, *[1] * (len(site.shape) - 2)])


@modern("MatMul", inputs=2)
def _matmul(site: Site) -> Value:
    def operand(x: Value, flag: str) -> Value:
        if x.ndim < 2 or not site.data.flag(flag):
            return x
        order = [*range(x.ndim - 2), x.ndim - 1, x.ndim - 2]
        return site.once(flag, lambda x: site.op("Transpose", x, perm=order), x)

    return site.op("MatMul", operand(site[0], "transpose_a"), operand(site[1], "transpose_b"))


@legacy("Gemm", inputs=(2, 3))
def _gemm(site: Site) -> Value:
    y = scaled(site, _matmul(site), site.data.number("alpha", 1))
    if not site.has(2):
        return y
    return site.op("Add", y, scaled(site, site[2], site.data.number("beta", 1)))


def _listed(data: Attributes, rank: int) -> dict[str, Any]:
    """A window's attributes as ONNX has them, from the spelling with lists."""
    before = data.integers("pads_begin", []) or [0] * rank
    return {
        "strides": data.integers("strides", []) or [1] * rank,
        "dilations": data.integers("dilations", []) or [1] * rank,
        "pads": before + (data.integers("pads_end", []) or before),
        "auto_pad": data.pick("auto_pad", _PADDING, "explicit"),
    }


def _window(data: Attributes) -> dict[str, Any]:
    """The same with the kernel, from any of the three spellings of legacy files."""
    if "kernel" in data:
        kernel = data.integers("kernel")
        return _listed(data, len(kernel)) | {"kernel_shape": kernel}

    def pair(stem: str, default: int, caffe: str) -> list[int]:
        names = [(f"{stem}-{axis}", f"{stem}_{side}", caffe) for axis, side in ("yh", "xw")]
        return [data.integer(data.spelling(*spellings), default) for spellings in names]

    kernel, before = pair("kernel", 0, "kernel_size"), pair("pad", 0, "pad")
    if min(kernel) < 1:
        raise ModelError("its kernel is missing, or not positive")
    return _listed(data, 2) | {
        "kernel_shape": kernel,
        "strides": [stride or 1 for stride in pair("stride", 1, "stride")],
        "dilations": pair("dilation", 1, "dilation"),
        "pads": [*before, data.integer("pad-b", before[0]), data.integer("pad-r", before[1])],
    }


@legacy("Convolution", "Deconvolution")
def _legacy_convolution(site: Site) -> Value:
    window, groups = _window(site.data), site.data.integer("group", 1)
    channels, width = site[0].shape[1], site.data.integer("output")
    if groups < 1 or channels % groups or width % groups:
        raise ModelError(f"{groups} group(s) do not divide {channels} and {width} channels")
    if site.layer.kind == "convolution":
        kind, shape = "Conv", (width, channels // groups)
    else:
        kind, shape = "ConvTranspose", (channels, width // groups)
    weights = site.blob("weights", *shape, *window["kernel_shape"])
    return site.op(kind, site[0], weights, site.biases(width), group=groups, **window)


@modern("Convolution", "GroupConvolution", inputs=2)
@modern("ConvolutionBackpropData", "GroupConvolutionBackpropData", inputs=(2, 3))
def _convolution(site: Site) -> Value:
    x, weights = site[0], site.call.constant(1)
    window = _listed(site.data, x.ndim - 2)
    if site.layer.kind.startswith("group"):
        window["group"], weights = len(weights), weights.reshape(-1, *weights.shape[2:])
    if not site.layer.kind.endswith("backpropdata"):
        return site.op("Conv", x, weights, **window)
    window["output_padding"] = site.data.integers("output_padding", []) or None
    if "SAME" in window["auto_pad"]:
        if site.has(2):
            window["output_shape"] = site.integers(2)
            # An odd amount is cut at the other end than in ONNX.
            window["auto_pad"] = "SAME_LOWER" if "UPPER" in window["auto_pad"] else "SAME_UPPER"
        else:  # with no shape to reach, nothing is cut
            window["auto_pad"] = "VALID"
    elif site.has(2):
        raise ModelError("an output shape is supported only with auto_pad=same_upper or same_lower")
    return site.op("ConvTranspose", x, weights, **window)


@legacy("Pooling")
@modern("MaxPool", "AvgPool")
def _pool(site: Site) -> Value:
    data, old = site.data, site.layer.legacy
    if not old:
        greatest = site.layer.kind == "maxpool"
    elif "kernel" in data or "kernel-x" in data:
        greatest = data.choice("pool-method", ("max", "avg"), "max") == "max"
    else:
        greatest = data.text("pool", "caffe.PoolingParameter.MAX") == "caffe.PoolingParameter.MAX"
    window = _window(data)
    rounding = data.spelling("rounding_type", "rounding-type")
    up = data.choice(rounding, ("floor", "ceil", "ceil_torch"), "ceil" if old else "floor")
    fixed = "SAME" in window["auto_pad"] or (old and window["auto_pad"] == "VALID")
    window["ceil_mode"] = up != "floor" and not fixed
    window["count_include_pad"] = not data.flag(data.spelling("exclude-pad", "exclude_pad"))
    if window["ceil_mode"] and window["count_include_pad"] and not (old or greatest):
        _count_overhang(site, window)
    return site.op("MaxPool" if greatest else "AveragePool", site[0], **window)


def _count_overhang(site: Site, window: dict[str, Any]) -> None:
    """From version 10 on, a last, partial window is divided by the size of a whole one."""
    site.refuse_time()
    rank, pads = len(window["kernel_shape"]), window["pads"]
    ends = pads[:rank], pads[rank:]
    plain = Window(window["kernel_shape"], window["strides"], window["dilations"], *ends)
    window["pads"] = [*plain.before, *plain.rounded_up(site[0].shape[2:]).after]
    window["ceil_mode"], window["auto_pad"] = False, "NOTSET"
