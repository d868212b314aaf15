"""Steps with sequences and subgraphs."""

import numpy as np
from onnx import TensorProto, helper

from support.graphs import computing, shaping
from support.graphs.builder import suits
from support.graphs.sizes import computed, dimension, scalar, some_size

_TURN = helper.make_tensor_type_proto(TensorProto.INT64, [])
_FLAG = helper.make_tensor_type_proto(TensorProto.BOOL, [])
_SIZE = helper.make_tensor_type_proto(TensorProto.INT64, [1])
_DATA = helper.make_tensor_type_proto(TensorProto.FLOAT, None)
_SAME_RANK = (shaping.slice_, shaping.trim, shaping.concat, shaping.transpose, shaping.pad, computing.unary)


def sequence(g, x):
    axis = g.axis(x)
    suits(all(g.shapes[x]))
    match kind := g.one_of("rows", "chunks", "listed"):
        case "rows":
            items = g.node("SplitToSequence", x, axis=axis)
        case "chunks":
            items = g.node("SplitToSequence", x, scalar(g, some_size(g, 1, 2, 3)), axis=axis)
        case "listed":
            items = g.node("SequenceConstruct", x, g.node("Slice", x, [1], [shaping.FAR], [axis]))
    if g.chance(0.3):
        items = g.node("SequenceInsert", items, x, g.one_of("", 0, 1, -1))
    if g.chance(0.3):
        items = g.node("SequenceErase", items, g.one_of("", 0, 1, -2))
    if g.chance():
        return g.node("SequenceAt", items, scalar(g, some_size(g, 0, 1, -1)))
    return g.node("ConcatFromSequence", items, axis=axis, new_axis=int(kind != "listed" and g.chance()))


def if_(g, x):
    if g.chance(0.8):
        condition = g.node(g.one_of("Less", "Equal", "Greater"), computed(g), [g.rng.randint(1, 4)])
    else:
        condition = g.node("Greater", g.node("ReduceSum", x, keepdims=0), 0.0)
    first, second = (g.subgraph(lambda: [g.one_of(*_SAME_RANK)(g, x)]) for _ in range(2))
    return g.node("If", condition, then_branch=first, else_branch=second)


def loop(g, x):
    scans = g.chance(0.3)

    def body(turn, goes_on, carried):
        if g.chance(0.3):
            goes_on = g.node("Less", turn, scalar(g, some_size(g, 1, 2)))
        match g.one_of("stays", "grows", "shrinks", "turns"):
            case "stays":
                carried = g.node("Add", carried, x)
            case "grows":
                carried = g.node("Concat", carried, x, axis=g.axis(x))
            case "shrinks":
                carried = g.node("Slice", carried, [1], [shaping.FAR], [g.axis(x)])
            case "turns":
                carried = g.node("Transpose", carried)
        return [goes_on, carried, *[g.one_of(x, carried)] * scans]

    # Without a turn, onnxruntime makes up the rank of a scan output.
    trips = g.node("Clip", g.floats(scalar(g, some_size(g, 0, 1, 2, 3))), float(scans), 20.0)
    trips = g.node("Cast", trips, to=TensorProto.INT64)
    results = g.node("Loop", trips, np.True_, x, outputs=1 + scans, body=g.subgraph(body, _TURN, _FLAG, _DATA))
    return g.one_of(*results) if scans else results


def collect(g, x):
    """A loop that counts as it goes, and gathers a piece in each turn, as an exported Python loop does."""
    suits(g.opset >= 14)
    axis, stride = g.axis(x), g.one_of(1, 2)

    def body(turn, goes_on, start, pieces):
        end = g.node("Add", start, [stride])
        if g.chance(0.3):
            goes_on = g.node("Less", scalar(g, end), scalar(g, dimension(g, x, axis)))
        piece = g.node("Slice", x, start if g.chance(0.9) else [0], end, [axis])
        return [goes_on, end, g.node("SequenceInsert", pieces, piece)]

    trips = dimension(g, x, axis)
    trips = scalar(g, g.node("Div", trips, [stride]) if g.chance(0.7) else g.node("Min", computed(g, trips), [20]))
    graph = g.subgraph(body, _TURN, _FLAG, _SIZE, helper.make_sequence_type_proto(_DATA))
    _, pieces = g.node("Loop", trips, np.True_, [0], g.node("SequenceEmpty"), outputs=2, body=graph)
    return g.node("ConcatFromSequence", pieces, axis=axis)


STEPS = (sequence, if_, loop, collect)
