"""A MatMul, or an Einsum of two operands, as labels on its axes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import onnx_ir as ir

from shapewise.ops.onnx.einsum import Label, labels_of
from shapewise.rewrite.engine.edit import Edit
from shapewise.rewrite.engine.size_builder import SizeBuilder
from shapewise.rewrite.rules.layout.factors import Axis, ValueWithLayout, fresh, size_of
from shapewise.rewrite.rules.operands import operand

CONTRACTIONS = ("MatMul", "Einsum")


class Contraction(NamedTuple):
    node: ir.Node
    operands: tuple[Sequence[Label], Sequence[Label]]
    result: Sequence[Label]

    @property
    def summed(self) -> list[Label]:
        return [label for label in self.operands[0] if label not in self.result]

    def operand(self, edit: Edit, index: int, axes: dict[Label, Axis], others: Sequence[ir.Value]) -> ValueWithLayout:
        """An operand, laid out with the factors that `axes` has for its labels. New labels are added to `axes`.

        The shapes of `others` may give the sizes to which it is broadcast.
        """
        value = operand(self.node, index)
        layout, repeated = [], []
        for label, size in zip(self.operands[index], edit.simplest_shape(value)):
            if label not in axes or (not axes[label] and size != 1 and label in self.result):
                (axes[label],) = fresh([size])
            layout.append(() if size == 1 else axes[label])
            repeated.append(1 if size == 1 or edit.same([size], [size_of(axes[label])]) else size_of(axes[label]))
        if any(size != 1 for size in repeated):  # it may be broadcast, which a kernel would not do
            value = edit.add("Expand", value, SizeBuilder(edit, others).vector(repeated))
        return ValueWithLayout(value, tuple(layout))


def contraction(edit: Edit, node: ir.Node) -> Contraction | None:
    """None for a product with a vector, a diagonal, or a sum over one operand alone."""
    if len(node.inputs) != 2:
        return None
    ranks = [edit.fact(value).rank for value in node.inputs]
    equation = node.attributes.get_string("equation", "") if node.op_type == "Einsum" else "...ij,...jk->...ik"
    terms, arrow, result = equation.replace(" ", "").partition("->")
    if not arrow or min(ranks) < 2:
        return None
    left, right = (labels_of(term, rank - len(term.replace(".", ""))) for term, rank in zip(terms.split(","), ranks))
    labels = labels_of(result, edit.fact(node.outputs[0]).rank - len(result.replace(".", "")))
    is_plain = all(len(set(each)) == len(each) for each in (left, right)) and set(left) ^ set(right) <= set(labels)
    return Contraction(node, (left, right), labels) if is_plain else None
