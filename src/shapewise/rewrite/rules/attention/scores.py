"""From a Softmax back to the product that made its scores, and all that is done to them on the way."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import onnx_ir as ir

from shapewise.dims import Size
from shapewise.graph.dtypes import DOUBLE, FLOAT, FLOAT16, FLOATS, UNDEFINED, name_of
from shapewise.rewrite.engine.edit import Edit, Refusal
from shapewise.rewrite.rules.attention.contraction import CONTRACTIONS, Contraction, contraction
from shapewise.rewrite.rules.layout.factors import Layout, before, broadcast_against, size_of
from shapewise.rewrite.rules.layout.views import MOVES
from shapewise.rewrite.rules.operands import clip_bounds, filler, number

_STEPS = ("Cast", "Add", "Sum", "Sub", "Mul", "Div", "Where", "Max", "Clip", "Tanh")
_MOST_STEPS = 24
_WIDENINGS = ((FLOAT16, FLOAT), (FLOAT16, DOUBLE), (FLOAT, DOUBLE))


class ScoreOp(NamedTuple):
    """One thing that is done to the scores. `layout` is theirs at that point, and `operand` broadcasts to it."""

    kind: Literal["Add", "Sub", "Mul", "Div", "Tanh", "keep", "drop", "floor", "copy"]  # a Cast or a move is a copy
    layout: Layout
    operand: ir.Value | None = None  # for "keep" and "drop", the condition under which a score is kept or dropped
    amount: float | None = None  # the operand, if it is one number; what fills in for a score; or the floor
    before: Sequence[Size] = ()  # the scores' shape before it, which the operand may enlarge
    dtype: int = UNDEFINED  # of the scores after it


class Scores(NamedTuple):
    product: Contraction
    layout: Layout  # of the product
    steps: tuple[ScoreOp, ...]  # in running order

    def then(self, edit: Edit, node: ir.Node, step: ScoreOp) -> Scores:
        return self._replace(steps=(*self.steps, step._replace(dtype=edit.fact(node.outputs[0]).dtype)))


def scores_before(edit: Edit, value: ir.Value | None, layout: Layout, budget: int = _MOST_STEPS) -> Scores | None:
    node = edit.producer(value, *CONTRACTIONS, *MOVES, *_STEPS, shared=True)
    if node is None or not budget or any(each and edit.fact(each).dims is None for each in node.inputs):
        return None
    if node.op_type in CONTRACTIONS:
        product = None if any(map(edit.is_constant, node.inputs[1:])) else contraction(edit, node)
        return product and Scores(product, layout, ())
    if node.op_type in MOVES:
        # Scores that a later bias may have enlarged can be followed through a Transpose, but not through a view.
        is_whole = edit.same(edit.simplest_shape(value), list(map(size_of, layout)))
        earlier = before(edit, node, layout) if is_whole or node.op_type == "Transpose" else None
        found = None if earlier is None else scores_before(edit, node.inputs[0], earlier, budget - 1)
        return found and found.then(edit, node, ScoreOp("copy", layout))
    for source, step in _as_score_ops(edit, node, layout):
        sizes = () if source is None else edit.simplest_shape(source)
        is_spread = len(sizes) != len(layout) or any(axis and size == 1 for size, axis in zip(sizes, layout))
        if not is_spread and (found := scores_before(edit, source, layout, budget - 1)):
            return found.then(edit, node, step._replace(before=sizes))
    return None


def arithmetic_of(edit: Edit, scores: Scores) -> list[ScoreOp]:
    """The steps without the copies. A kernel keeps its scores in float, so no copy may round more than the product did.

    onnxruntime adds a float16 bias in float too, and rounds the sum only if a Cast or a move follows.
    """
    kept = edit.fact(scores.product.node.outputs[0]).dtype  # the narrowest type that holds the scores so far
    for step in scores.steps:
        if step.kind == "copy":
            require_no_rounding(kept, step.dtype, "scores")
        elif step.dtype not in (FLOAT16, FLOAT):
            raise Refusal(f"it works on its scores in {name_of(step.dtype)}")
        elif step.kind in ("Add", "Sub") or (step.kind in ("keep", "drop", "floor") and step.dtype == FLOAT):
            kept = FLOAT
    return [step for step in scores.steps if step.kind != "copy"]


def require_no_rounding(needed: int, dtype: int, what: str) -> None:
    if dtype != needed and (needed, dtype) not in _WIDENINGS:
        raise Refusal(f"its {what} are rounded to {name_of(dtype)}, which a kernel would not do")


def _as_score_ops(edit: Edit, node: ir.Node, layout: Layout) -> Iterator[tuple[ir.Value | None, ScoreOp]]:
    """Each input that could be the scores, with what the node then does to them."""
    inputs = node.inputs
    match node.op_type:
        case "Cast" if edit.fact(inputs[0]).dtype in FLOATS:
            yield inputs[0], ScoreOp("copy", layout)
        case "Tanh":
            yield inputs[0], ScoreOp("Tanh", layout)
        case "Sub" | "Div" as kind:
            yield inputs[0], ScoreOp(kind, layout, inputs[1], number(edit, inputs[1]))
        case "Add" | "Sum" | "Mul" if len(inputs) == 2:
            for scores, other in (inputs, inputs[::-1]):
                yield scores, ScoreOp("Mul" if node.op_type == "Mul" else "Add", layout, other, number(edit, other))
        case "Where":
            if (fill := uniform_number(edit, inputs[2], layout)) is not None:
                yield inputs[1], ScoreOp("keep", layout, inputs[0], fill)
            if (fill := uniform_number(edit, inputs[1], layout)) is not None:
                yield inputs[2], ScoreOp("drop", layout, inputs[0], fill)
        case "Max" if len(inputs) == 2:
            for scores, other in (inputs, inputs[::-1]):
                if (floor := number(edit, other)) is not None:
                    yield scores, ScoreOp("floor", layout, None, floor)
        case "Clip" if (bounds := clip_bounds(edit, node)) and bounds[1] == float("inf"):
            yield inputs[0], ScoreOp("floor", layout, None, bounds[0])


def uniform_number(edit: Edit, value: ir.Value | None, layout: Layout) -> float | None:
    """The one number that fills a tensor which is broadcast to this layout."""
    if value is None or broadcast_against(edit, value, layout) is None:
        return None
    if repeat := edit.producer(value, "Expand", shared=True):
        return number(edit, repeat.inputs[0])
    if filled := edit.producer(value, "ConstantOfShape", shared=True):
        return float(filler(filled))
    return number(edit, value)
