"""RNN, GRU and LSTM."""

from __future__ import annotations

from shapewise.opkit.op import CannotRun, Op
from shapewise.opkit.registry import operator
from shapewise.opkit.tensor import Tensor
from shapewise.ops.common.indices import require_sequence_lengths
from shapewise.ops.common.windows import require_shape

_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4, "DynamicQuantizeLSTM": 4}
_DIRECTIONS = {"forward": 1, "reverse": 1, "bidirectional": 2}


@operator("RNN", "GRU", "LSTM", indices=[4], index_map="stated")
@operator("DynamicQuantizeLSTM", domain="com.microsoft", indices=[4])
def recurrent(
    op: Op,
    x: Tensor,
    weights: Tensor,
    recurrence: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    initial_hidden: Tensor | None = None,
    initial_cell: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
) -> list[Tensor]:
    if direction not in _DIRECTIONS:
        raise CannotRun(f"{direction!r} is not a direction")
    directions = _DIRECTIONS[direction]
    steps, batch, features = op.shape_of(x, 3)
    if layout:
        steps, batch = batch, steps
    transposed = op.op_type == "DynamicQuantizeLSTM"
    hidden = hidden_size or op.shape_of(recurrence, 3)[1 if transposed else 2]
    gates = _GATES[op.op_type] * hidden
    for matrix, inner in ((weights, features), (recurrence, hidden)):
        require_shape(op, matrix, directions, *((inner, gates) if transposed else (gates, inner)))
    require_shape(op, bias, directions, 2 * gates)
    require_shape(op, peepholes, directions, 3 * hidden)
    state = (batch, directions, hidden) if layout else (directions, batch, hidden)
    for initial in (initial_hidden, initial_cell):
        require_shape(op, initial, *state)
    if lengths is not None and lengths.dims is not None:
        require_sequence_lengths(op, lengths, batch, steps)
    op.macs(directions, steps, batch, op.simplest(features) + hidden, gates)
    if not layout:
        op.link({0: 2, 1: 1, 2: 1}, {0: 1, 4: 0, 5: 1, 6: 1})
    every_step = (batch, steps, directions, hidden) if layout else (steps, *state)
    return [x.with_shape(shape) for shape in (every_step, state, state)]
