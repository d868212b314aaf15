"""The operators that onnxruntime runs correctly at one opset, and not at a later one."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from onnx import GraphProto, ModelProto, NodeProto, defs

from shapewise.graph.build import opsets_of, standard
from shapewise.rewrite.engine.names import graphs_in
from shapewise.rewrite.options import Options, Release


class _Gap(NamedTuple):
    last_opset: int  # at which every release has a CPU kernel that is right
    closed_in: Release | None = None
    affects: Callable[[NodeProto], bool] = lambda node: True

    def is_open(self, opset: int, options: Options) -> bool:
        return opset > self.last_opset and (self.closed_in is None or options.oldest_release(opset) < self.closed_in)


def _counts_uneven_padding(pool: NodeProto) -> bool:
    """Whether its averages count padding that may differ from one edge to another."""
    given = {each.name: each for each in pool.attribute}
    if "count_include_pad" not in given or not given["count_include_pad"].i:
        return False
    rounds_up = "ceil_mode" in given and given["ceil_mode"].i == 1
    pads_to_same = "auto_pad" in given and given["auto_pad"].s.startswith(b"SAME")
    return rounds_up or pads_to_same or ("pads" in given and len(set(given["pads"].ints)) > 1)


UNEVEN_AVERAGES = _Gap(18, Release(1, 29), _counts_uneven_padding)
_RANDOM = ("Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")
_GAPS = {
    **dict.fromkeys((*_RANDOM, "GlobalLpPool", "MaxRoiPool", "RoiAlign"), _Gap(21)),
    "AveragePool": UNEVEN_AVERAGES,
    "LpNormalization": _Gap(21, Release(1, 25)),
    "QuantizeLinear": _Gap(22, Release(1, 24)),
}


def with_kernels(model: ModelProto, opset: int | None, options: Options) -> tuple[int | None, str | None]:
    """The opset that is asked for, or else the highest at which the model still runs, with the reason."""
    if type(opset) is not int or opset > defs.onnx_opset_version():  # `at_opset` refuses a bad one
        return opset, None
    own = opsets_of(model.opset_import).get("", 1)
    tops = model.graph, *(GraphProto(node=function.node) for function in model.functions)
    nodes = (node for top in tops for graph in graphs_in(top) for node in graph.node if not standard(node.domain))
    gaps = ((_GAPS[node.op_type], node) for node in nodes if node.op_type in _GAPS)
    met = ((gap, node.op_type) for gap, node in gaps if gap.is_open(opset, options) and gap.affects(node))
    limits = [(gap.last_opset, name) for gap, name in met if own <= gap.last_opset]
    if not limits:
        return opset, None
    last, name = min(limits)
    reason = f"onnxruntime {options.oldest_release(opset)} cannot run its {name} rightly beyond that"
    return last, f"the result has opset {last}, not {opset}: {reason}"
