"""Scan: a loop over the slices of its inputs, whose state keeps its shape."""

from __future__ import annotations

from collections.abc import Sequence

from shapewise.dims import Size, eq, ge
from shapewise.graph.records import Graph
from shapewise.opkit.op import Op
from shapewise.opkit.registry import operator
from shapewise.opkit.tensor import Tensor
from shapewise.opkit.trace import Body
from shapewise.ops.common.shapes import replaced


def _run_body(
    op: Op, body: Graph, states: Sequence[Tensor], slices: Sequence[Tensor], iterations: Size
) -> list[Tensor]:
    """What one iteration adds to each scan output."""
    trace = op.run(body, [*(state.blank() for state in states), *slices])
    op.include(Body(trace, iterations), () if op.decide(ge(iterations, 1)) else (eq(iterations, 0),))
    for state, after in zip(states, trace.outputs):
        if state.dims is not None and after.dims is not None:
            op.require_same_shape(state.dims, after.dims)
    return [Tensor(item.dtype, item.dims) for item in trace.outputs[len(states) :]]


@operator("Scan", since=9)
def scan(
    op: Op,
    *inputs: Tensor,
    body: Graph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
) -> list[Tensor]:
    states, scanned = inputs[:-num_scan_inputs], inputs[-num_scan_inputs:]
    axes = [op.axis(axis, x.rank) for x, axis in zip(scanned, scan_input_axes or [0] * len(scanned))]
    iterations = op.require_equal(*(x.shape[axis] for x, axis in zip(scanned, axes)))
    items = _run_body(
        op, body, states, [x.with_shape(replaced(x.shape, axis)) for x, axis in zip(scanned, axes)], iterations
    )
    outputs = [state.blank() for state in states]
    for item, axis in zip(items, scan_output_axes or [0] * len(items)):
        at = 0 if item.dims is None else op.axis(axis, item.rank + 1)
        outputs.append(item if item.dims is None else item.with_shape((*item.dims[:at], iterations, *item.dims[at:])))
    return outputs


@operator("Scan")
def batched_scan(op: Op, lengths: Tensor | None, *inputs: Tensor, body: Graph, num_scan_inputs: int) -> list[Tensor]:
    states, scanned = inputs[:-num_scan_inputs], inputs[-num_scan_inputs:]
    batch = op.require_equal(*(x.shape[0] for x in inputs))
    iterations = op.require_equal(*(x.shape[1] for x in scanned))
    slices = [x.with_shape(x.shape[2:]) for x in scanned]
    items = _run_body(op, body, [state.with_shape(state.shape[1:]) for state in states], slices, batch * iterations)
    stacked = [item if item.dims is None else item.with_shape((batch, iterations, *item.dims)) for item in items]
    return [*(state.blank() for state in states), *stacked]
