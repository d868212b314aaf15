"""Steps that the optimiser's rules look for, half of them spoilt in one detail, and steps that have tripped it up."""

import math

import numpy as np
from onnx import TensorProto

from support.graphs.builder import suits
from support.graphs.sizes import dimension


def _nearly(g, right, *wrong):
    return g.one_of(*wrong) if g.chance(0.12) else right


def _number(g, value):
    """The number, or another, or one whose shape adds an axis."""
    return np.full(
        _nearly(g, (), (1,), (1, 1, 1, 1, 1)), _nearly(g, value, value * 1.01, -value, value + 1), np.float32
    )


def _either_way(g, op_type, *operands):
    return g.node(_nearly(g, op_type, "Sub") if g.chance(0.3) else op_type, *g.rng.sample(operands, 2))


def _times(g, x, factor):
    return g.node("Div", x, _number(g, 1 / factor)) if g.chance() else _either_way(g, "Mul", x, _number(g, factor))


def _also_read(g, name):
    """Now and then a step in the middle of a formula has another reader."""
    return g.also_output(name) if g.chance(0.08) else name


def _same(g, x):
    return _nearly(g, x, g.node("Neg", x)) if g.chance(0.3) else x


def gelu(g, x):
    if g.chance():
        gate = g.node(_nearly(g, "Erf", "Tanh"), _times(g, x, math.sqrt(0.5)))
    else:
        cube = g.node("Pow", x, _nearly(g, 3.0, 2.0)) if g.chance() else g.node("Mul", g.node("Mul", x, x), x)
        inner = _either_way(g, "Add", x, _times(g, cube, 0.044715))
        gate = g.node("Tanh", _times(g, inner, math.sqrt(2 / math.pi)))
    gate = _either_way(g, "Add", _also_read(g, gate), _number(g, 1))
    if g.chance():
        return _times(g, _either_way(g, "Mul", _same(g, x), gate), 0.5)
    return _either_way(g, "Mul", _times(g, _same(g, x), 0.5), gate)


def _clip(g, x, low, high):
    return (
        g.node("Clip", x, float(low), float(high))
        if g.opset >= 11
        else g.node("Clip", x, min=float(low), max=float(high))
    )


def hard_swish(g, x):
    x = g.node("Mul", x, 5.0)
    ramp = _also_read(g, _clip(g, _either_way(g, "Add", x, _number(g, 3)), _nearly(g, 0, -1), _nearly(g, 6, 5)))
    return _times(g, ramp if g.chance(0.3) else _either_way(g, "Mul", _same(g, x), ramp), 1 / 6)


def norm(g, x):
    suits(g.rank(x) and min(g.shapes[x]))
    last = list(range(-g.rng.randint(1, min(g.rank(x), 2)), 0))

    def mean(value):
        return g.listing("ReduceMean", value, 18, "axes", _nearly(g, last, [0], [-1]), keepdims=_nearly(g, 1, 0))

    centred = g.node("Sub", x, mean(_same(g, x))) if g.chance() else x
    square = g.node("Pow", centred, _nearly(g, 2.0, 4.0)) if g.chance() else g.node("Mul", centred, centred)
    root = g.node("Sqrt", _either_way(g, "Add", _also_read(g, mean(square)), np.float32(g.one_of(0.01, 0.1))))
    y = g.node("Div", centred, root) if g.chance() else g.node("Mul", _same(g, centred), g.node("Reciprocal", root))
    for op_type in ("Mul", "Add")[g.one_of(0, 0, 1) : g.one_of(1, 2, 2)]:
        y = _either_way(g, op_type, y, g.weight(*_nearly(g, g.shapes[x][last[0] :], g.shapes[x], [1])))
    return y


def constants(g, x):
    """A chain of arithmetic, which may end in a jump at some distance."""
    jumps = g.chance(0.3)
    y = g.node("Floor", g.node("Mul", x, 500.0)) if jumps and g.opset >= 7 else x
    number = g.one_of(49.0, 3.0, 0.1, 1.0)
    for op_type in g.one_of(("Div", "Mul"), ("Mul", "Div"), ("Mul", "Mul"), ("Add", "Sub"), ("Sub", "Add", "Add")):
        y = g.node(op_type, y, number if jumps else g.one_of(number, 0.0 if op_type != "Div" else 2.0, 0.5))
    for _ in range(g.rng.randint(0, 6) * jumps):
        y = g.node(g.one_of("Identity", "Neg", "Abs", "Transpose", "Relu"), y)
    return g.node(g.one_of("Floor", "Ceil"), y) if jumps else y


def signed_zero(g, x):
    zeros = g.node("Mul", x, 0.0)
    return g.node("Tanh", g.node("Reciprocal", g.node(g.one_of("Add", "Sub"), zeros, g.one_of(0.0, -0.0))))


def layer(g, x):
    """A product with weights, with a scale or a shift on either side."""
    suits(g.rank(x) > 1 and min(g.shapes[x]))
    channels, spatial = g.shapes[x][1], g.rank(x) - 2
    if g.chance():
        x = g.node(g.one_of("Mul", "Add", "Div"), x, _number(g, 2))
    if spatial and g.chance():
        if g.chance(0.3):
            x = g.listing("Pad", x, 11, "pads", [0, _nearly(g, 0, 1), *[1] * spatial, 0, 0, *[0] * spatial])
        y, shape = g.node("Conv", x, g.weight(2, channels, *[g.one_of(1, 2)] * spatial)), (2, *[1] * spatial)
    else:
        y, shape = g.node("MatMul", x, g.weight(g.shapes.get(x, [3])[-1], 2)), (2,)
    if g.chance(0.3):
        return g.node("BatchNormalization", y, g.weight(2), g.weight(2), g.weight(2), np.float32([0.5, 2]))
    return g.node(g.one_of("Mul", "Add", "Sub"), y, g.weight(*_nearly(g, shape, (1,), (2, 1), (2,))))


def undone(g, x):
    """Two steps, of which the second nearly undoes the first."""
    order = g.rng.sample(range(g.rank(x)), g.rank(x))
    match g.one_of("Transpose", "Reshape", "Cast", "Clip", "Where"):
        case "Transpose" if order:
            turned = g.node(g.one_of("Identity", "Tanh"), g.node("Transpose", x, perm=order))
            return g.node("Transpose", turned, perm=_nearly(g, np.argsort(order).tolist(), order))
        case "Reshape":
            return g.node("Reshape", g.node("Relu", g.node("Reshape", x, [-1, g.one_of(1, 2)])), g.node("Shape", x))
        case "Cast":
            return g.floats(g.node("Cast", x, to=g.one_of(TensorProto.DOUBLE, TensorProto.INT64)))
        case "Clip":
            return _clip(g, g.node("Relu", x), g.one_of(-1, 0.5), g.one_of(0.7, 2))
    return g.node("Where", g.node("Not", g.node("Greater", x, 0.0)), x, g.node("Neg", x))


def baked(g, x):
    """A Reshape in whose target tracing has left one size as a number."""
    suits(g.rank(x) > 1 and min(g.shapes[x]))
    frozen = g.rng.randrange(g.rank(x))
    sizes = [g.constant([size]) if at == frozen else dimension(g, x, at) for at, size in enumerate(g.shapes[x])]
    first, second, *rest = g.rng.sample(sizes, len(sizes))
    parts = [first, second] if g.chance() else [g.node("Mul", first, second)]
    return g.node("Reshape", x, g.node("Concat", *parts, *rest, axis=0))


def narrow_sizes(g, x):
    """Arithmetic on a size in int32, which may wrap round."""
    size = g.node("Cast", dimension(g, x, g.axis(x)), to=TensorProto.INT32)
    for _ in range(g.one_of(1, 2)):
        other = g.one_of(size, *(np.int32([each]) for each in (3, 70_000, 1_103_515_245, 2**31 - 3, -(2**30))))
        size = g.node(g.one_of("Mul", "Mul", "Add", "Sub"), size, other)
    flag = (
        g.node(g.one_of("Less", "Greater"), size, np.int32([0]))
        if g.chance()
        else g.node("Div", size, np.int32([2**29]))
    )
    return g.node("Add", x, g.floats(flag))


STEPS = (gelu, hard_swish, norm, norm, constants, constants, signed_zero, layer, layer, undone, baked, narrow_sizes)
