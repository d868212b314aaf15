"""The operations on the scores, reduced to what a kernel takes: a scale, a soft cap and one bias in float."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
from onnx import helper

from shapewise.dims import symbol
from shapewise.graph.dtypes import BOOL, FLOAT
from shapewise.rewrite.engine.edit import Edit, Refusal
from shapewise.rewrite.rules.attention.block import Block
from shapewise.rewrite.rules.attention.elements import Element, Elements, options_of, symbols_in
from shapewise.rewrite.rules.attention.padding import padding_masks
from shapewise.rewrite.rules.attention.scores import ScoreOp
from shapewise.rewrite.rules.layout.factors import (
    Arranger,
    Axis,
    ValueWithLayout,
    broadcast_against,
    leaves,
    size_of,
    upstream,
)

LOWEST = float(np.finfo(np.float32).min)
ABSORBING = -1e30  # a float32 below this is unchanged when a score is added to it
_MASKING = -6e4  # a score that is set to this, or to less, has no weight beside one that is kept
_ZERO = frozenset([0.0])
_ROW, _COLUMN, _GAP = (symbol(f"<{name}>", 0) for name in ("query", "key", "gap"))
_OUTER = symbol("<batch>", 0), symbol("<head>", 0)


def scalar(edit: Edit, amount: float, dtype: int = FLOAT) -> ir.Value:
    with np.errstate(over="ignore"):
        return edit.store(np.asarray(amount).astype(helper.tensor_dtype_to_np_dtype(dtype)))


class Bias:
    """A value of rank 4, each axis of which is 1 or that of the scores, and what can be proved of it."""

    def __init__(self, edit: Edit, value: ir.Value, block: Block, all_ones: Sequence[ir.Value]) -> None:
        self.value, self._elements = value, Elements(edit, dict.fromkeys(all_ones, 1))
        self._past = size_of(block.roles.keys) - size_of(block.roles.queries)

    def _at(self, column: Element) -> Element:
        return self._elements.at(self.value, (*_OUTER, _ROW, column))

    @cached_property
    def options(self) -> frozenset[float] | None:
        """The numbers that it may hold. None where they may be any."""
        return options_of(self._at(_COLUMN))

    def may_hold(self, amount: float) -> bool:
        return self.options is None or amount in self.options

    @property
    def fits_float16(self) -> bool:
        """Whether narrowing it is proved to change nothing."""
        with np.errstate(over="ignore"):
            return self.options is not None and all(float(np.float16(each)) == each for each in self.options)

    @property
    def is_by_key(self) -> bool:
        """Whether it is the same for every query."""
        return str(_ROW) not in symbols_in(self._at(_COLUMN))

    @cached_property
    def in_past(self) -> frozenset[float] | None:
        """As `options`, for the keys up to each query's own. The queries are the last of the keys."""
        return options_of(self._at(_ROW + self._past - _GAP))

    @cached_property
    def in_future(self) -> frozenset[float] | None:
        return options_of(self._at(_ROW + self._past + 1 + _GAP))

    @property
    def is_only_causal(self) -> bool:
        """Whether it masks every later key, and changes no other score."""
        return self.in_future is not None and max(self.in_future) <= _MASKING and self.in_past == _ZERO


class Scoring(NamedTuple):
    q: ValueWithLayout  # already multiplied by any scale that is not one constant number
    scale: float
    softcap: float | None
    bias: Bias | None
    all_ones: Sequence[ir.Value]  # the masks that the user has promised to give without padding


def scoring_of(arrange: Arranger, block: Block) -> Scoring:
    edit, roles = arrange.edit, block.roles
    q, scale, inside_cap = block.q, block.scale, None
    bias: ir.Value | None = None
    for at, step in enumerate(block.steps):
        if step.kind in ("Mul", "Div") and step.amount is not None and step.amount > 0:
            scale *= step.amount if step.kind == "Mul" else 1 / step.amount
            bias = bias and edit.add(step.kind, bias, scalar(edit, step.amount))
        elif step.kind in ("Mul", "Div", "Tanh") and (bias is not None or inside_cap is not None):
            raise Refusal(f"its scores meet a {step.kind} after a bias, a mask or a soft cap")
        elif step.kind == "Tanh":
            scale, inside_cap = 1.0, scale
        elif step.kind in ("Mul", "Div"):
            axes = roles.batch, roles.queries, roles.heads
            factor = _operand(arrange, step, FLOAT, *axes, ())
            scaled = edit.add(step.kind, edit.cast(arrange(q, *axes, roles.width), FLOAT), factor)
            q = ValueWithLayout(scaled, (*axes, roles.width))
        else:
            is_alone = bias is None and at + 1 == len(block.steps)
            bias = _with_step(arrange, block, bias, step, is_alone=is_alone)
    softcap, scale = (None, scale) if inside_cap is None else (scale, scale * inside_cap)
    if not 1e-30 < scale < 1e30:
        raise Refusal(f"its scale is {scale:g}")
    if bias is None:
        return Scoring(q, scale, softcap, None, ())
    all_ones = padding_masks(edit, bias) if edit.options.no_padding else ()
    known = Bias(edit, bias, block, all_ones)
    return Scoring(q, scale, softcap, None if known.options == _ZERO else known, all_ones)


def _with_step(
    arrange: Arranger, block: Block, bias: ir.Value | None, step: ScoreOp, *, is_alone: bool
) -> ir.Value | None:
    """A mask that overwrites scores becomes a bias only if its number is so low that adding a score leaves it."""
    edit, roles = arrange.edit, block.roles
    axes = roles.batch, roles.heads, roles.queries, roles.keys
    if step.kind in ("Add", "Sub"):
        term = _operand(arrange, step, FLOAT, *axes)
        if bias is None:
            return term if step.kind == "Add" else edit.add("Neg", term)
        return edit.add(step.kind, bias, term)
    fill = step.amount or 0.0
    if not fill <= ABSORBING:
        # With nothing else in the bias, a fully masked row gets equal weights from any such number.
        if not (fill <= _MASKING and is_alone):
            raise Refusal(f"it sets scores to {fill:g}, which is not the same as adding that")
        fill = LOWEST
    if step.kind == "floor":
        return bias and edit.add("Max", bias, scalar(edit, fill))
    choices = bias or scalar(edit, 0), scalar(edit, fill)
    return edit.add("Where", _operand(arrange, step, BOOL, *axes), *(choices if step.kind == "keep" else choices[::-1]))


def _operand(arrange: Arranger, step: ScoreOp, dtype: int, *axes: Axis) -> ir.Value:
    """The operand laid out on these axes, with size 1 on those along which it does not vary."""
    edit, value = arrange.edit, step.operand or ir.Value()
    if (layout := broadcast_against(edit, value, step.layout)) is None:
        # An Expand to the scores' shape makes the same broadcast check as the original node.
        sizes = step.before[len(step.before) - edit.fact(value).rank :]
        wanted = [1 if own == 1 else size for own, size in zip(edit.fact(value).shape, sizes)]
        value = edit.add("Expand", value, arrange.sizes.vector(wanted))
        layout = tuple(() if size == 1 else axis for size, axis in zip(wanted[::-1], step.layout[::-1]))[::-1]
        if broadcast_against(edit, value, step.layout) is None:
            raise Refusal("one of its masks or biases may be broadcast by a later one")
    tensor = upstream(edit, ValueWithLayout(value, layout))
    own = set(leaves(*tensor.layout))
    if not own <= set(leaves(*axes)):
        raise Refusal("its scores are multiplied by a factor that differs from key to key")
    typed = ValueWithLayout(edit.cast(tensor.value, dtype), tensor.layout)
    return arrange(typed, *(axis if own.intersection(leaves(axis)) else () for axis in axes))
