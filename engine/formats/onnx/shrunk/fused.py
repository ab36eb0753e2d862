"""The operators into which ONNX Runtime's optimiser fuses several, taken apart again."""

from collections.abc import Sequence

from voxloom.engine.errors import ModelError
from voxloom.engine.formats.onnx.shrunk.rewriter import MS, Site, expands
from voxloom.engine.operators.elementwise import FUNCTIONS


def _activated(site: Site, y: str, parameters: Sequence[float | None]) -> str:
    kind = site.get("activation")
    if kind == "Clip":
        return site(kind, y, *parameters)
    if kind and kind not in FUNCTIONS:
        raise ModelError(f"activation {kind!r} is not supported")
    return site(kind, y, **dict(zip(FUNCTIONS[kind][1], parameters, strict=False))) if kind else y


@expands(MS + "FusedConv")
def _conv(site: Site) -> str:
    y = site("Conv", site[0], site[1], site[2], **site.op.attributes)
    return _activated(site, site.plus(y, 3), site.get("activation_params", ()))


@expands(MS + "FusedGemm")
def _gemm(site: Site) -> str:
    names = FUNCTIONS.get(site.get("activation"), (None, ()))[1]
    y = site("Gemm", *site.op.inputs, **site.op.attributes)
    return _activated(site, y, [site.get(f"activation_{name}") for name in names])


@expands(MS + "FusedMatMul", MS + "TransposeMatMul")
def _matmul(site: Site) -> str:
    def term(side: str, first: str, last: str) -> str:
        if site.get(f"trans{side}"):
            first, last = last, first
        return f"{first}...{last}" if site.get(f"transBatch{side}") else f"...{first}{last}"

    terms = f"{term('A', 'i', 'j')},{term('B', 'j', 'k')}"
    kind = "MatMul" if terms == "...ij,...jk" else "Einsum"
    y = site(kind, site[0], site[1], equation=f"{terms}->...ik")
    return site("Mul", y, site.get("alpha", 1.0))


@expands(MS + "Gelu", MS + "BiasGelu", MS + "FastGelu")
def _gelu(site: Site) -> str:
    form = "tanh" if site.op.type.endswith("FastGelu") else "none"
    return site("Gelu", site.plus(site[0], 1), approximate=form)


@expands(MS + "QuickGelu")
def _quick_gelu(site: Site) -> str:
    return site("Swish", site[0], alpha=site.get("alpha", 1.702))


@expands("SimplifiedLayerNormalization")
def _rms_norm(site: Site) -> str:
    return site("RMSNormalization", site[0], site[1], **site.op.attributes)


@expands(MS + "SkipLayerNormalization", MS + "SkipSimplifiedLayerNormalization")
def _skip_norm(site: Site) -> list[str]:
    rms = "Simplified" in site.op.type
    total = site.plus(site.plus(site[0], 3 if rms else 4), 1)
    kind, shift = ("RMSNormalization", "") if rms else ("LayerNormalization", site[3])
    return [site(kind, total, site[2], shift, epsilon=site.get("epsilon", 1e-12)), "", "", total]
