"""Sizes that a graph works out as it runs. Each is an int64 vector of one element."""

import numpy as np
from onnx import TensorProto


def dimension(g, x, axis):
    axis %= g.rank(x)
    if g.opset >= 15 and g.chance(0.3):
        return g.node("Shape", x, start=axis, end=axis + 1)
    shape = g.node("Shape", x)
    return g.node("Gather", shape, [axis]) if g.chance() else g.node("Slice", shape, [axis], [axis + 1])


def any_dimension(g):
    x = g.rng.choice([name for name, shape in g.shapes.items() if shape])
    return dimension(g, x, g.axis(x))


def _in_integers(g, size):
    other = any_dimension(g) if g.chance(0.3) else [g.rng.randint(1, 3)]
    match kind := g.one_of("Add", "Sub", "Sub", "Mul", "Div", "Mod", "Min", "Max", "Where", "Abs", "Pow"):
        case "Div" | "Mod" if g.chance(0.3):
            return g.node(kind, size, g.node("Add", any_dimension(g), [1]))
        case "Pow":
            return g.node("Min", g.node(kind, size, [2]), [12])
        case "Div":
            return g.node(kind, size, [g.one_of(2, 2, 3, -2)])
        case "Mod":
            return g.node(kind, size, [g.one_of(2, 3, -3)], fmod=g.one_of(0, 1))
        case "Where":
            return g.node(kind, g.node(g.one_of("Less", "Equal", "Greater"), size, [3]), other, size)
        case "Abs":
            return g.node(kind, g.node("Sub", other, size))
    return g.node(kind, size, other)


def _in_floats(g, size):
    scaled = g.node(g.one_of("Mul", "Div", "Sub"), g.floats(size), [g.one_of(0.5, 1.5, 2.0, 0.75, 3.0)])
    rounding = g.one_of("Floor", "Ceil", "Round", "Identity")
    return g.node("Cast", g.node(rounding, scaled), to=TensorProto.INT64)


def _in_float16(g, size):
    value = g.node("Cast", size, to=TensorProto.FLOAT16)
    for _ in range(g.one_of(1, 1, 2)):
        number = [g.one_of(0.5, 2.0, 3.0, 0.3333, 0.7, 1.1)]
        other = g.node("Cast", number, to=TensorProto.FLOAT16) if g.chance() else np.float16(number)
        value = g.node(g.one_of("Mul", "Div", "Add"), value, other)
    if g.chance(0.3):
        value = g.floats(value)
    rounded = g.node(g.one_of("Floor", "Ceil", "Round", "Identity"), value)
    return g.node("Min", g.node("Cast", rounded, to=TensorProto.INT64), [24])


def _from_whole_shape(g):
    """Several sizes at once, rearranged and then folded into one."""
    sizes = g.node("Concat", g.node("Shape", g.pick()), any_dimension(g), axis=0)
    for _ in range(g.one_of(1, 2)):
        match kind := g.one_of("Slice", "CumSum", "Pad", "Tile", "Sub", "Sign", "Cast", "Range", "Where"):
            case "Slice":
                sizes = g.node(kind, sizes, [-1], [g.one_of(-3, -100)], [0], [g.one_of(-1, -2)])
            case "CumSum":
                sizes = g.node(kind, sizes, 0, exclusive=g.one_of(0, 1), reverse=g.one_of(0, 1))
            case "Pad":
                sizes = g.node(kind, sizes, [1, g.one_of(0, 1, -1)], mode=g.one_of("constant", "edge"))
            case "Tile" | "Sub":
                sizes = g.node(kind, sizes, [2])
            case "Sign":
                sizes = g.node(kind, sizes)
            case "Cast":
                narrow = g.node(kind, sizes, to=g.one_of(TensorProto.INT32, TensorProto.BOOL, TensorProto.UINT8))
                sizes = g.node(kind, narrow, to=TensorProto.INT64)
            case "Range":
                sizes = g.node(kind, g.one_of(0, -2), scalar(g, g.node("Add", any_dimension(g), [1])), g.one_of(1, 2))
            case "Where":
                sizes = g.node(kind, g.node("Not", g.node("Equal", sizes, 1)), sizes, 2)
    if g.chance(0.3):
        return g.node("Gather", sizes, [g.one_of(0, -1)])
    return g.node("Mod", g.node(g.one_of("ReduceSum", "ReduceProd", "ReduceMax", "ReduceMin"), sizes), [7])


def _from_data(g):
    signs = g.node("Cast", g.node("Greater", g.node("Reshape", "x0", [-1]), 0.0), to=TensorProto.INT64)
    return g.node("Mod", g.node("ReduceSum", signs), [4])


def computed(g, size=None):
    size = size or g.rng.choices((any_dimension, _from_whole_shape, _from_data), (16, 3, 1))[0](g)
    for _ in range(g.one_of(0, 1, 1, 2)):
        size = g.rng.choices((_in_integers, _in_floats, _in_float16), (4, 2, 1))[0](g, size)
    return size


def some_size(g, *constants):
    """One of the constants, or else a computed size."""
    return computed(g) if g.chance(0.3) else g.one_of(*constants)


def vector(g, sizes):
    """Integers and computed sizes, joined."""
    if all(isinstance(size, int) for size in sizes):
        return list(sizes)
    return g.node("Concat", *([size] if isinstance(size, int) else size for size in sizes), axis=0)


def scalar(g, size):
    return size if isinstance(size, int) else g.node("Gather", size, 0)
