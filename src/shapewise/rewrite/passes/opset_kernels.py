"""The operators that onnxruntime runs at one opset, and not at a later one."""

from __future__ import annotations

from onnx import ModelProto, defs

from shapewise.graph.build import opsets_of, standard
from shapewise.rewrite.options import Options, Release
from shapewise.runtime.session import operators_in

_LAST_WITH_KERNELS = 21
# Opset 22 gave these bfloat16, and so a new version. Each has the release that brought a CPU kernel for it, if any.
_KERNEL_FROM: dict[str, Release | None] = {
    **dict.fromkeys(["Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform"]),
    **dict.fromkeys(["RandomUniformLike", "GlobalLpPool", "MaxRoiPool", "RoiAlign"]),
    "LpNormalization": Release(1, 25),
}


def with_kernels(model: ModelProto, opset: int | None, options: Options) -> tuple[int | None, str | None]:
    """The opset that is asked for, or the highest at which the model still loads, with the reason."""
    own = opsets_of(model.opset_import).get("", 1)
    if type(opset) is not int or not own <= _LAST_WITH_KERNELS < opset <= defs.onnx_opset_version():
        return opset, None
    used = {name for domain, name in operators_in(model) if not standard(domain)}
    oldest = options.oldest_release(opset)
    lacking = [name for name, first in _KERNEL_FROM.items() if name in used and (first is None or oldest < first)]
    if not lacking:
        return opset, None
    reason = f"onnxruntime {oldest} has no kernel for {' or '.join(lacking)} beyond that"
    return _LAST_WITH_KERNELS, f"the result has opset {_LAST_WITH_KERNELS}, not {opset}: {reason}"
