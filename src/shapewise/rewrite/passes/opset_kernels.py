"""The operators that onnxruntime runs at one opset, and not at a later one."""

from __future__ import annotations

from typing import NamedTuple

from onnx import ModelProto, defs

from shapewise.graph.build import opsets_of, standard
from shapewise.rewrite.options import Options, Release
from shapewise.runtime.session import operators_in


class _Gap(NamedTuple):
    last_opset: int  # at which every release has a CPU kernel
    closed_in: Release | None = None


_RANDOM = ("Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")
_GAPS = {
    **dict.fromkeys((*_RANDOM, "GlobalLpPool", "MaxRoiPool", "RoiAlign"), _Gap(21)),
    "LpNormalization": _Gap(21, Release(1, 25)),
    "QuantizeLinear": _Gap(22, Release(1, 24)),
}


def with_kernels(model: ModelProto, opset: int | None, options: Options) -> tuple[int | None, str | None]:
    """The opset that is asked for, or else the highest at which the model still loads, with the reason."""
    if type(opset) is not int or opset > defs.onnx_opset_version():  # `raise_opset` refuses a bad one
        return opset, None
    own, oldest = opsets_of(model.opset_import).get("", 1), options.oldest_release(opset)
    used = {name for domain, name in operators_in(model) if not standard(domain)}
    limits = [
        (last, name)
        for name, (last, closed_in) in _GAPS.items()
        if name in used and own <= last < opset and (closed_in is None or oldest < closed_in)
    ]
    if not limits:
        return opset, None
    last, name = min(limits)
    return last, f"the result has opset {last}, not {opset}: onnxruntime {oldest} has no kernel for {name} beyond that"
