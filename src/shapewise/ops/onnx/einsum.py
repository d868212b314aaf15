"""Einsum."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import TypeAlias

from shapewise.dims import Size
from shapewise.opkit.indexing import Link
from shapewise.opkit.op import CannotRun, Op
from shapewise.opkit.registry import operator
from shapewise.opkit.stated_maps import Operands, link
from shapewise.opkit.tensor import Tensor

Label: TypeAlias = str | int  # a letter, or an axis of the ellipsis, counted from its end
Axes: TypeAlias = dict[Label, Size]

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


@operator("Einsum", index_map="stated")
def einsum(op: Op, *operands: Tensor, equation: str) -> Tensor:
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    if len(terms) != len(operands):
        raise CannotRun(f"its equation has {len(terms)} terms for {len(operands)} inputs")
    inputs = [_axes_of(op, term, operand) for term, operand in zip(terms, operands)]
    sizes: Axes = {}
    for axes in inputs:
        sizes = _joined(op, sizes, axes)
    if not arrow:
        once = [letter for letter, count in Counter(left).items() if count == 1 and letter.isalpha()]
        right = "..." + "".join(sorted(once))
    output = labels_of(right, sum(isinstance(label, int) for label in sizes))
    if len(set(output)) != len(output) or not set(output) <= sizes.keys():
        raise CannotRun(f"its output {right!r} repeats a label, or has one that no input has")
    _count_work(op, inputs, output)
    op.maps(_links, terms, output)
    return operands[0].with_shape(sizes[label] for label in output)


def _links(node: Operands, terms: Sequence[str], output: Sequence[Label]) -> Iterator[Link]:
    """Each label of the output is a link, unless an operand takes a diagonal along it."""
    operands = [_operand_labels(term, len(node.input(at))) for at, term in enumerate(terms)]
    for axis, label in enumerate(output):
        if all(labels.count(label) <= 1 for labels in operands):
            yield from link(node, axis, {at: each.index(label) for at, each in enumerate(operands) if label in each})


def _operand_labels(term: str, rank: int) -> list[Label]:
    return labels_of(term, rank - len(term.replace(".", "")))


def labels_of(term: str, ellipsis_rank: int) -> list[Label]:
    parts = _TERM.fullmatch(term)
    if parts is None:
        raise CannotRun(f"{term!r} is not a term of an equation")
    return [*parts[1], *(range(-ellipsis_rank, 0) if parts[2] else ()), *parts[3]]


def _axes_of(op: Op, term: str, operand: Tensor) -> Axes:
    """An operand's sizes by label. A repeated label takes a diagonal."""
    labels = _operand_labels(term, operand.rank)
    axes: Axes = {}
    for label, size in zip(labels, op.shape_of(operand, len(labels))):
        axes[label] = op.require_equal(axes.get(label, size), size)
    return axes


def _joined(op: Op, left: Axes, right: Axes) -> Axes:
    return left | {label: op.broadcast([left.get(label, 1)], [size])[0] for label, size in right.items()}


def _count_work(op: Op, inputs: Sequence[Axes], output: Collection[Label]) -> None:
    """Operands are multiplied from left to right, and a label is summed as soon as nothing later needs it."""
    result, *rest = inputs
    if not rest:
        _summed(op, result, output)
    for at, operand in enumerate(rest, 1):
        needed = set(output).union(*rest[at:])
        # An axis that is 1 on one side only is not contracted: the other side is summed first.
        shared = {label for label in result.keys() & operand.keys() if (result[label] == 1) == (operand[label] == 1)}
        both = _joined(op, _summed(op, result, needed | shared), _summed(op, operand, needed | shared))
        (op.macs if shared - needed else op.flops)(*both.values())
        result = {label: size for label, size in both.items() if label in needed}


def _summed(op: Op, axes: Axes, kept: Collection[Label]) -> Axes:
    if any(label not in kept and size != 1 for label, size in axes.items()):
        op.flops(*axes.values())
    return {label: size for label, size in axes.items() if label in kept}
