"""Dropout, losses and optimiser steps."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

from shapewise.dims import ne
from shapewise.graph.dtypes import BOOL
from shapewise.opkit.op import CannotRun, Op
from shapewise.opkit.registry import operator
from shapewise.opkit.tensor import Tensor, Undetermined
from shapewise.ops.common.indices import known_extremes, require_in_range
from shapewise.ops.common.shapes import require_one_element
from shapewise.ops.common.windows import require_shape

_TRAINING = "ai.onnx.preview.training"
# For each optimiser: the state tensors that it keeps for a weight, and its arithmetic for each element.
_OPTIMISERS = {"Momentum": (1, 7), "Adagrad": (1, 9), "Adam": (2, 15)}


@operator("Dropout", inplace=(0,), index_map="stated")
def dropout(op: Op, x: Tensor) -> tuple[Tensor, Tensor]:
    """Before opset 12 it has no training mode, and copies its input."""
    op.link_all_but()
    return x, x.blank(BOOL if op.opset >= 10 else x.dtype)


@operator("Dropout", since=12, inplace=(0,), random=True, index_map="stated")
def switched_dropout(
    op: Op, x: Tensor, ratio: Tensor | None = None, training: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    require_one_element(op, ratio)
    if training is None or training.item == 0:
        return dropout(op, x)
    op.flops(x, 2)  # mask and rescale
    op.opaque()
    return x.blank(), x.blank(BOOL)


def _without(op: Op, labels: Tensor, ignored: int | None) -> Tensor:
    """The labels, with a span of only those that provably differ from `ignore_index`, and so are looked up."""
    if ignored is None:
        return labels
    kept = [label for label in known_extremes(labels) if op.decide(ne(label, ignored))]
    return Tensor(
        labels.dtype, labels.dims, span=(reduce(op.minimum, kept), reduce(op.maximum, kept)) if kept else None
    )


@operator("NegativeLogLikelihoodLoss", indices=[1], index_map="stated")
def likelihood_loss(op: Op, scores: Tensor, labels: Tensor, weights: Tensor | None = None) -> Tensor:
    if scores.rank < 2:
        raise CannotRun("its scores have no axis of classes")
    batch, classes, *rest = scores.shape
    shape = op.require_same_shape((batch, *rest), labels.shape)
    require_shape(op, weights, classes)
    require_in_range(op, _without(op, labels, op.attribute("ignore_index")), classes)
    reduced = op.attribute("reduction", "mean") != "none"
    op.flops(labels, 1 + (weights is not None) + reduced)
    if not reduced:
        op.link(0, {0: 0, 1: 0})
    return scores.with_shape(() if reduced else shape)


@operator("SoftmaxCrossEntropyLoss", indices=[1], index_map="stated")
def cross_entropy_loss(op: Op, scores: Tensor, labels: Tensor, weights: Tensor | None = None) -> tuple[Tensor, Tensor]:
    op.flops(scores, 3)
    return likelihood_loss(op, scores, labels, weights), scores.blank()


@operator(*_OPTIMISERS, domain=_TRAINING)
def optimiser_step(op: Op, rate: Tensor, step: Tensor, *tensors: Tensor) -> list[Tensor]:
    """Takes all the weights, all their gradients, then each kind of state. Gives the new weights and states."""
    states, flops = _OPTIMISERS[op.op_type]
    count, left_over = divmod(len(tensors), 2 + states)
    if left_over:
        raise CannotRun(f"it needs {2 + states} inputs for each weight")
    updated = [tensors[at].with_shape(op.broadcast(*(x.shape for x in tensors[at::count]))) for at in range(count)]
    for weight in updated:
        op.flops(weight, flops)
    return updated * (1 + states)


@operator("Gradient", domain=_TRAINING)
def gradient(op: Op, *inputs: Tensor, xs: Sequence[str]) -> list[Tensor]:
    if len(inputs) < len(xs):
        raise Undetermined("it lacks a value for one of its variables")
    op.flops(op.unknown())  # the backward pass is not in the graph
    return [x.blank() for x in inputs[: len(xs)]]
