"""Steps on which a rule has stopped a run, or could pass a check without a proof."""

import numpy as np
from onnx import TensorProto

from support.graphs.builder import suits
from support.graphs.sizes import dimension


def equal_outputs(g, x):
    """Several outputs that hold the same tensor, some of them as copies of others."""
    op_type, made = g.one_of("Identity", "Neg"), []
    for _ in range(g.rng.randint(2, 4)):
        made.append(g.also_output(g.node("Identity", g.one_of(*made)) if made and g.chance() else g.node(op_type, x)))
    return made[-1]


def equal_size_outputs(g, x):
    """The same for a size, which each output works out in its own way."""
    suits(g.rank(x))
    axis, made = g.axis(x), []
    for _ in range(g.rng.randint(2, 4)):
        if made and g.chance(0.3):
            size = g.node("Identity", g.one_of(*made))
        else:
            size = g.node("Shape", x) if g.rank(x) == 1 and g.chance() else dimension(g, x, axis)
        made.append(g.also_output(size, TensorProto.INT64))
    return g.node("Add", x, g.floats(g.one_of(*made)))


def embeddings(g, x):
    """The norm of a sum of look-ups, in which a table, an index or a weight may be broadcast."""
    suits(g.rank(x) >= 2 and g.opset >= 17 and min(g.shapes[x]))
    rows = g.node("Flatten", x) if g.rank(x) > 2 else x
    width, total = g.one_of(2, 4), None
    for at in range(g.one_of(2, 2, 3)):
        ids = g.node("Cast", g.node("Greater", rows, g.one_of(-0.5, 0.0, 0.5)), to=TensorProto.INT64)
        if axes := g.one_of([], [], [], [0], [0], [1], [0, 1]) if at else []:
            ids = g.node("Slice", ids, [0] * len(axes), [1] * len(axes), axes)
        found = g.node("Gather", g.weight(2, 1 if at and g.chance(0.25) else width), ids)
        total = found if total is None else g.node("Add", *g.rng.sample([total, found], 2))
    return g.node("LayerNormalization", total, g.weight(width), g.weight(width), epsilon=0.01)


def unknown_rank(g, x):
    """Needless nodes on a tensor whose rank depends on the sizes, and whose shape comes back at the end."""
    y = g.node("Squeeze", x)
    for _ in range(g.rng.randint(1, 3)):
        match g.one_of("Identity", "Neg", "Mul", "Cast", "twice", "Where"):
            case "Identity":
                y = g.node("Identity", y)
            case "Neg":
                y = g.node("Neg", g.node("Neg", y))
            case "Mul":
                y = g.node("Mul", g.node("Mul", y, 0.5), np.full(g.one_of((), (1,)), 3.0))
            case "Cast":
                y = g.floats(g.node("Cast", y, to=g.one_of(TensorProto.FLOAT, TensorProto.DOUBLE)))
            case "twice":
                y = g.node("Add", g.node("Tanh", y), g.node("Tanh", y))
            case "Where":
                y = g.node("Where", g.node("Not", g.node("Greater", y, 0.0)), y, 2.0)
    return g.node("Reshape", y, g.node("Shape", x))


STEPS = (equal_outputs, equal_size_outputs, embeddings, embeddings, unknown_rank)
