"""Steps that move elements about."""

import numpy as np
from onnx import numpy_helper

from support.graphs.builder import suits
from support.graphs.sizes import computed, dimension, scalar, some_size, vector

FAR = 2**63 - 1


def slice_(g, x):
    def bound():
        size = some_size(g, 0, 0, 1, 1, 2, 3, 5, -1, -1, -2, -4, 100, -100, FAR, FAR, -FAR, -FAR - 1, 2**31 - 1)
        return g.node("Neg", size) if isinstance(size, str) and g.chance(0.3) else size

    axes = g.axes(g.rank(x))
    starts, ends = (vector(g, [bound() for _ in axes]) for _ in range(2))
    return g.node("Slice", x, starts, ends, axes, [g.one_of(1, 1, 1, 2, 3, -1, -1, -2) for _ in axes])


def trim(g, x):
    """Leaves nothing at the smaller sizes."""
    start, end = g.one_of((1, FAR), (2, FAR), (0, -1), (1, -1))
    return g.node("Slice", x, [start], [end], [g.axis(x)])


def reshape(g, x):
    target = [g.one_of(0, size) if g.chance(0.3) else dimension(g, x, at) for at, size in enumerate(g.shapes[x])] or [1]
    at = g.rng.randrange(len(target))
    match g.one_of("merge", "split", "shuffle", "insert", "compute"):
        case "merge" if at:
            target[at - 1 : at + 1] = [g.node("Mul", dimension(g, x, at - 1), dimension(g, x, at))]
        case "split" if g.rank(x):
            parts = g.one_of(2, 3)
            target[at : at + 1] = [g.node("Div", dimension(g, x, at), [parts]), parts]
        case "shuffle":
            g.rng.shuffle(target)
        case "insert":
            target.insert(at, 1)
        case "compute":
            target[at:] = [computed(g), -1]
    if -1 not in target and g.chance():
        target[g.rng.randrange(len(target))] = -1
    return g.node("Reshape", x, vector(g, target), **g.since(14, allowzero=g.one_of(0, 0, 1)))


def expand(g, x):
    target = [
        some_size(g, 1, 2, 3) if size == 1 else g.one_of(1, size) if g.chance(0.6) else dimension(g, x, axis)
        for axis, size in enumerate(g.shapes[x])
    ]
    target = [some_size(g, 1, 2), *target] if g.chance() or not target else target[g.rng.randrange(len(target)) :]
    return g.node("Expand", x, vector(g, target))


def tile(g, x):
    suits(g.rank(x))
    return g.node("Tile", x, vector(g, [some_size(g, 1, 2, 2, 3, 0) if g.chance() else 1 for _ in g.shapes[x]]))


def _joins(shape, other, axis):
    return np.array_equal(np.delete(shape, axis), np.delete(other, axis))


def concat(g, x):
    axis = g.axis(x)
    shape = list(g.shapes[x])
    shape[axis] = g.one_of(0, 1, 2)
    others = [name for name in g.shapes if g.rank(name) == g.rank(x) and _joins(g.shapes[name], g.shapes[x], axis)]
    parts = [x, *(g.weight(*shape) if g.chance(0.2) else g.one_of(*others) for _ in range(g.one_of(1, 1, 2)))]
    g.rng.shuffle(parts)
    return g.node("Concat", *parts, axis=axis)


def split(g, x):
    axis, count = g.axis(x), g.one_of(2, 2, 3)
    if g.chance():
        return g.one_of(*g.node("Split", x, outputs=count, axis=axis, **g.since(18, num_outputs=count)))
    first = g.one_of(0, 1, 2)
    sizes = [first, g.shapes[x][axis] - first]
    if g.opset >= 13 and g.chance(0.8):
        first = some_size(g, first)
        sizes = vector(g, [first, g.node("Sub", dimension(g, x, axis), vector(g, [first]))])
    return g.one_of(*g.listing("Split", x, 13, "split", sizes, outputs=2, axis=axis))


def pad(g, x):
    suits(g.rank(x))
    axes = [g.axes(g.rank(x))] if g.opset >= 18 and g.chance() else []
    count = 2 * (len(axes[0]) if axes else g.rank(x))
    pads = vector(g, [some_size(g, 1, 1, 2, -1, -2) if g.chance(0.4) else 0 for _ in range(count)])
    mode = g.one_of("constant", "constant", "edge", "reflect", "wrap" if g.opset >= 19 else "edge")
    return g.node("Pad", x, pads, 0.5, *axes, mode=mode)


def squeeze(g, x):
    ones = [axis for axis, size in enumerate(g.shapes[x]) if size == 1]
    suits(ones)
    return g.listing("Squeeze", x, 13, "axes", [g.one_of(*ones) - g.rank(x) * g.chance()])


def unsqueeze(g, x):
    count = g.one_of(1, 1, 2)
    return g.listing("Unsqueeze", x, 13, "axes", g.axes(g.rank(x) + count, count))


def flatten(g, x):
    return g.node("Flatten", x, axis=g.rng.randint(-g.rank(x), g.rank(x)))


def transpose(g, x):
    suits(g.rank(x) > 1)
    return g.node("Transpose", x, perm=g.rng.sample(range(g.rank(x)), g.rank(x)) if g.chance(0.8) else None)


def gather(g, x):
    axis = g.axis(x)
    match g.one_of("stored", "computed", "range"):
        case "stored":
            indices = g.one_of(0, -1, 2, [0], [1, -2], [[0, 1], [3, 0]])
        case "computed":
            indices = g.node("Sub", computed(g), [1])
        case "range":
            indices = g.node("Range", g.one_of(0, 1, -2), scalar(g, computed(g)), g.one_of(1, 2))
    return g.node("Gather", x, indices, axis=axis)


def _filled(g, shape, value):
    return g.node("ConstantOfShape", shape, value=numpy_helper.from_array(np.array([value])))


def gather_elements(g, x):
    shape = [some_size(g, 1, 2) if g.chance() else dimension(g, x, axis) for axis in range(g.rank(x))]
    axis = g.axis(x)
    return g.node("GatherElements", x, _filled(g, vector(g, shape), np.int64(g.one_of(0, 1, -1))), axis=axis)


def gather_nd(g, x):
    batch = int(g.opset >= 12 and g.chance(0.3))
    suits(g.rank(x) > batch)
    shape = [*(dimension(g, x, 0) for _ in range(batch)), some_size(g, 1, 2), g.rng.randint(1, g.rank(x) - batch)]
    indices = _filled(g, vector(g, shape), np.int64(g.one_of(0, 1, -1)))
    return g.node("GatherND", x, indices, **g.since(12, batch_dims=batch))


def range_(g, x):
    ends = [scalar(g, size) for size in g.rng.sample([some_size(g, 0, 1, 7, -2), computed(g)], 2)]
    if g.chance(0.3):
        steps = g.node("Range", *map(g.floats, ends), g.one_of(0.5, 1.0, 1.5, -2.0))
    else:
        steps = g.floats(g.node("Range", *ends, g.one_of(1, 1, 2, 3, -1, -2)))
    return g.node("Add", g.listing("Unsqueeze", x, 13, "axes", [-1]) if g.chance(0.7) else x, steps)


def constant_of_shape(g, x):
    shape = g.node("Shape", x) if g.chance() else vector(g, [computed(g), some_size(g, 1)])
    return g.node("Mul", x, _filled(g, shape, np.float32(1.5)))


def move_blocks(g, x):
    suits(g.rank(x) == 4)
    return g.node(g.one_of("DepthToSpace", "SpaceToDepth"), x, blocksize=g.one_of(1, 2, 2))


STEPS = (
    *(slice_, slice_, trim, reshape, reshape, reshape, expand, tile, concat, concat, split, pad, squeeze, unsqueeze),
    *(flatten, transpose, gather, gather_elements, gather_nd, range_, constant_of_shape, move_blocks),
)
