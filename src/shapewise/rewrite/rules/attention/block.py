"""An attention block: two products around a Softmax, with the role of each factor of their axes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import onnx_ir as ir

from shapewise.dims import Size
from shapewise.graph.dtypes import FLOATS
from shapewise.rewrite.engine.edit import Edit, Mismatch, Refusal, qualified_name
from shapewise.rewrite.rules.attention.contraction import CONTRACTIONS, Contraction, contraction
from shapewise.rewrite.rules.attention.scores import (
    ScoreOp,
    Scores,
    arithmetic_of,
    require_no_rounding,
    scores_before,
    uniform_number,
)
from shapewise.rewrite.rules.layout.factors import Axis, Layout, ValueWithLayout, after, fresh, leaves, upstream
from shapewise.rewrite.rules.layout.views import MOVES
from shapewise.rewrite.rules.operands import number

_NEAR = 8  # a Softmax within this many nodes of two products is reported as attention that was not fused


class AxisRoles(NamedTuple):
    batch: Axis
    groups: Axis  # the heads that keys or values have
    repeats: Axis  # the query heads that share each of those
    queries: Axis
    keys: Axis
    width: Axis
    value_width: Axis

    @property
    def heads(self) -> Axis:
        return self.groups + self.repeats


@dataclass(frozen=True)
class Block:
    """`q`, `k` and `v` are taken from before the views, Transposes, repeats and scales that lead up to the products."""

    q: ValueWithLayout
    k: ValueWithLayout
    v: ValueWithLayout
    scale: float  # of q and k together
    steps: Sequence[ScoreOp]
    is_guarded: bool  # a row of NaNs from the Softmax becomes zeros
    result: ValueWithLayout
    roles: AxisRoles
    products: tuple[ir.Node, ir.Node]


def block_around(edit: Edit, softmax: ir.Node) -> Block:
    """Raises Mismatch where it is not attention, and Refusal where it is attention that does not fit a `Block`."""
    if not (_product_near(softmax, upwards=True) and _product_near(softmax, upwards=False)):
        raise Mismatch("it does not stand between two products")
    if edit.fact(softmax.inputs[0]).dims is None:
        raise Refusal("the shape of its scores is unknown")
    edit.take_as_nonempty(rows_of(softmax, edit.fact(softmax.inputs[0]).shape, edit.opset))
    layout = fresh(edit.simplest_shape(softmax.inputs[0]))
    if (scores := scores_before(edit, softmax.inputs[0], layout)) is None:
        raise Refusal("its scores are not a product with only scales, biases, masks and a soft cap")
    normalised = [layout[axis] for axis in _normalised_axes(softmax, len(layout), edit.opset)]
    weights, second, index, is_guarded = _second_product(edit, ValueWithLayout(softmax.outputs[0], layout))
    axes = dict(zip(second.operands[index], weights))
    inputs = (*scores.product.node.inputs, second.node.inputs[1 - index], *(step.operand for step in scores.steps))
    at_hand = [each for each in inputs if each is not None]
    v = second.operand(edit, 1 - index, axes, at_hand)
    result = ValueWithLayout(second.node.outputs[0], tuple(axes[label] for label in second.result))
    if set(leaves(*(axes[label] for label in second.summed))) != set(leaves(*normalised)) or not any(normalised):
        raise Refusal("its second product does not sum over the axis of its Softmax")
    q, k = _queries_and_keys(edit, scores, leaves(*normalised), at_hand)
    (plain_q, q_scale), (plain_k, k_scale) = _unscaled(edit, q), _unscaled(edit, k)
    plain_v, last = upstream(edit, v), _downstream(edit, result)
    roles = _roles(layout, leaves(*normalised), (q, k, v), (plain_q, plain_k, plain_v), last)
    products = scores.product.node, second.node
    steps = arithmetic_of(edit, scores)
    return Block(plain_q, plain_k, plain_v, q_scale * k_scale, steps, is_guarded, result, roles, products)


def _normalised_axes(softmax: ir.Node, rank: int, opset: int) -> range:
    first = softmax.attributes.get_int("axis", -1 if opset >= 13 else 1) % max(rank, 1)
    return range(first, first + 1 if opset >= 13 else rank)


def rows_of(softmax: ir.Node, shape: Sequence[Size], opset: int) -> list[Size]:
    """The sizes of the scores' axes other than the keys'. If one is 0 the result is empty; with 0 keys it is not."""
    return [size for axis, size in enumerate(shape) if axis not in _normalised_axes(softmax, len(shape), opset)]


def _product_near(softmax: ir.Node, *, upwards: bool) -> bool:
    """Whether the nearest product on some path is of two activations. That tells attention from a classifier."""
    nodes = [softmax]
    for _ in range(_NEAR * (1 + upwards)):
        neighbours = (node.predecessors() if upwards else node.successors() for node in nodes)
        found = dict.fromkeys(x for group in neighbours for x in group if x.op_type not in ("Shape", "Softmax"))
        products = [node for node in found if node.op_type in (*CONTRACTIONS, "Gemm", "Conv")]
        if any(node.inputs[-1] and not node.inputs[-1].is_initializer() for node in products):
            return True
        nodes = [node for node in found if node not in products]
    return False


def _consumers(value: ir.Value) -> list[ir.Node]:
    return [node for node in value.consumers() if node.op_type != "Shape"]


def _second_product(edit: Edit, weights: ValueWithLayout) -> tuple[Layout, Contraction, int, bool]:
    """The weights' layout at the product, the product, which input they are, and whether NaNs were replaced."""
    (value, layout), is_guarded, casts = weights, False, list[int]()
    while True:
        nodes = {qualified_name(node): node for node in _consumers(value)}
        has_guard = nodes.keys() == {"IsNaN", "Where"} and _replaces_nan(edit, nodes["Where"], nodes["IsNaN"], layout)
        if value.is_graph_output() or len(_consumers(value)) != (2 if has_guard else 1):
            raise Refusal("its attention weights are needed elsewhere too")
        if has_guard:
            value, is_guarded = nodes["Where"].outputs[0], True
            continue
        ((name, node),) = nodes.items()
        if name in CONTRACTIONS and node.graph is edit.graph and (product := contraction(edit, node)):
            for dtype in casts:
                require_no_rounding(edit.fact(value).dtype, dtype, "attention weights")
            return layout, product, node.inputs.index(value), is_guarded
        if name in MOVES and (moved := after(edit, node, layout)) is not None:
            value, layout = node.outputs[0], moved
        elif name == "Cast" and edit.fact(node.outputs[0]).dtype in FLOATS:
            value = node.outputs[0]
            casts.append(edit.fact(value).dtype)
        else:
            raise Refusal(f"a {name} stands between its Softmax and its second product")


def _replaces_nan(edit: Edit, where: ir.Node, test: ir.Node, layout: Layout) -> bool:
    condition, filled, kept = where.inputs
    return condition is test.outputs[0] and kept is test.inputs[0] and uniform_number(edit, filled, layout) == 0


def _queries_and_keys(
    edit: Edit, scores: Scores, keys: Axis, at_hand: Sequence[ir.Value]
) -> tuple[ValueWithLayout, ValueWithLayout]:
    axes = dict(zip(scores.product.result, scores.layout))
    operands = [scores.product.operand(edit, index, axes, at_hand) for index in (0, 1)]
    for q, k in (operands, operands[::-1]):
        if set(keys) <= set(leaves(*k.layout)) and set(keys).isdisjoint(leaves(*q.layout)):
            return q, k
    raise Refusal("its Softmax is over an axis that both operands of its first product have")


def _unscaled(edit: Edit, tensor: ValueWithLayout) -> tuple[ValueWithLayout, float]:
    scale = 1.0
    while node := edit.producer((tensor := upstream(edit, tensor)).value, "Mul", "Div", shared=True):
        x, factor = node.inputs[::-1] if node.op_type == "Mul" and edit.is_constant(node.inputs[0]) else node.inputs
        amount = number(edit, factor)
        if x is None or amount is None or amount <= 0 or len(edit.fact(x).dims or ()) != len(tensor.layout):
            break
        tensor, scale = ValueWithLayout(x, tensor.layout), scale * (amount if node.op_type == "Mul" else 1 / amount)
    return tensor, scale


def _downstream(edit: Edit, tensor: ValueWithLayout) -> Layout:
    """Its layout after the views and Transposes that follow it."""
    value, layout = tensor
    while len(nodes := _consumers(value)) == 1 and qualified_name(nodes[0]) in MOVES:
        if edit.fact(nodes[0].outputs[0]).dims is None or (moved := after(edit, nodes[0], layout)) is None:
            break
        value, layout = nodes[0].outputs[0], moved
    return layout


def _roles(
    scores: Layout, keys: Axis, operands: Sequence[ValueWithLayout], sources: Sequence[ValueWithLayout], last: Layout
) -> AxisRoles:
    """Any split of the outer factors into batch and heads is correct, so prefer one that needs no Transpose."""
    in_scores, keys = leaves(*scores), leaves(keys)
    in_q, in_k, in_v = (leaves(*each.layout) for each in operands)
    width, value_width = (tuple(each for each in side if each not in in_scores) for side in (in_q, in_v))
    if not width or not value_width or set(width) != set(in_k) - set(in_scores):
        raise Refusal("its heads are one element wide")
    rows = [each for each in in_scores if each not in in_k and each not in in_v]
    outer = [each for each in in_scores if each not in keys and each not in rows[-1:] and isinstance(each.size, int)]
    not_rows = [each for each in in_scores[1:] if each not in rows]
    guesses = _axis_holding(value_width, last), _axis_holding(width, sources[0].layout), not_rows
    heads = next(filter(None, ([each for each in guess if each in outer] for guess in guesses)), [])
    stored = leaves(*sources[1].layout, *sources[2].layout)
    rest = [each for each in in_scores if each not in heads and each not in keys]
    return AxisRoles(
        batch=tuple(each for each in rest if each not in rows),
        groups=tuple(each for each in heads if each in stored),
        repeats=tuple(each for each in heads if each not in stored),
        queries=tuple(each for each in rest if each in rows),
        keys=keys,
        width=width,
        value_width=value_width,
    )


def _axis_holding(width: Axis, layout: Layout) -> Axis:
    """The factors of the axis that ends in this width."""
    return next((axis for axis in map(leaves, layout) if width[-1] in axis), ())
