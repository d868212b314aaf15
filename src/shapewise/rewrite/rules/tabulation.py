"""Relative positions: n*m pairs of positions have only n+m differences."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from shapewise.dims import Dim
from shapewise.graph.dtypes import INT64
from shapewise.opkit.tensor import Tensor
from shapewise.rewrite.engine.edit import Edit, Mismatch, qualified_name
from shapewise.rewrite.engine.registry import rule
from shapewise.rewrite.engine.size_builder import SizeBuilder
from shapewise.rewrite.pattern.terms import const, op, var
from shapewise.rewrite.rules.operands import ELEMENTWISE, filler, rebuilt

_LONGEST_CHAIN = 64


@rule("TabulateDifferences", op.Gather(const("table"), var("indices"), axis=0), default=False)
def tabulate_differences(edit: Edit, table: ir.Value, indices: ir.Value) -> ir.Value:
    """Compute a relative position bias once for each distance, instead of once for each pair of positions."""
    chain: dict[ir.Node, None] = {}
    sources = set(_sources(edit, indices, chain))
    if len(sources) != 1 or not chain or edit.opset < 11:
        raise Mismatch("its indices are no function of one difference of positions")
    (difference,) = sources
    fact, sizes = edit.fact(difference), SizeBuilder(edit)
    if fact.span is None or fact.dtype != INT64 or not edit.same(fact.shape, edit.fact(indices).shape):
        raise Mismatch("the range of its differences is not known")
    if not isinstance(fact.size, Dim) or not sizes.can_build(Tensor.vector(fact.span)):
        raise Mismatch("its range is fixed, or no input's shape gives it")
    low, stop = (sizes.scalar(each) for each in (fact.span[0], fact.span[1] + 1))
    tabulated = {difference: edit.add("Range", low, stop, 1)}
    for node in chain:
        inputs = (each and (tabulated.get(each) or _as_scalar(edit, each)) for each in node.inputs)
        tabulated[node.outputs[0]] = rebuilt(edit, node, *inputs)
    # The offset goes into one of the two rows of positions, which are small.
    later, earlier = (difference.producer() or ir.node("Sub", [])).inputs
    places = edit.add("Sub", edit.add("Sub", later, low), earlier)
    return edit.add("Gather", edit.add("Gather", table, tabulated[indices]), places)


def _sources(edit: Edit, value: ir.Value, chain: dict[ir.Node, None], depth: int = 0) -> list[ir.Value]:
    """The differences that a value is an element-wise function of. The nodes on the way join `chain`, in order."""
    node = value.producer()
    if _is_uniform(edit, value) or node in chain:
        return []
    if node is None or node.graph is not edit.graph or qualified_name(node) not in ELEMENTWISE:
        raise Mismatch("its indices depend on more than positions")
    if node.op_type == "Sub" and all(_is_range(edit, each) for each in node.inputs):
        return [value]
    if depth > _LONGEST_CHAIN:
        raise Mismatch("its indices take too many steps")
    found = [source for each in node.inputs if each for source in _sources(edit, each, chain, depth + 1)]
    chain[node] = None
    return found


def _is_range(edit: Edit, value: ir.Value | None) -> bool:
    """Whether it is a view of a Range with no gaps, so that every difference in the span occurs."""
    while view := edit.producer(value, "Unsqueeze", "Reshape", shared=True):
        value = view.inputs[0]
    counter = edit.producer(value, "Range", shared=True)
    return counter is not None and edit.fact(counter.inputs[2]).item == 1


def _is_uniform(edit: Edit, value: ir.Value) -> bool:
    is_single = edit.is_constant(value) and edit.fact(value).size == 1
    return is_single or edit.producer(value, "ConstantOfShape", shared=True) is not None


def _as_scalar(edit: Edit, value: ir.Value) -> ir.Value:
    node = edit.producer(value, "ConstantOfShape", shared=True)
    return edit.store(np.reshape(filler(node) if node else np.asarray(edit.constant(value)), ()))
