"""Steps that do arithmetic."""

from onnx import TensorProto

from support.graphs.builder import suits
from support.graphs.sizes import computed, dimension, some_size, vector


def unary(g, x):
    return g.node(g.one_of("Relu", "Tanh", "Neg", "Abs", "Sigmoid", "Identity"), x)


def cast(g, x):
    return g.floats(g.node("Cast", x, to=g.one_of(TensorProto.DOUBLE, TensorProto.INT32, TensorProto.BOOL)))


def _partner(g, x):
    if g.chance(0.7):
        return g.rng.choice(list(g.shapes))
    return g.weight(*(g.one_of(1, 1, size) for size in g.shapes[x][g.one_of(0, 1) :]))


def broadcast(g, x):
    if g.chance(0.2):
        return g.node(g.one_of("Sum", "Max", "Mean"), x, _partner(g, x), _partner(g, x))
    return g.node(g.one_of("Add", "Sub", "Mul"), *g.rng.sample([x, _partner(g, x)], 2))


def where(g, x):
    return g.node("Where", g.node("Greater", _partner(g, x), 0.0), x, _partner(g, x))


def matmul(g, x):
    suits(g.rank(x))
    if g.chance(0.4):
        return g.node("MatMul", x, g.weight(g.shapes[x][-1], *g.one_of((), (2,), (3,))))
    if g.rank(x) > 1 and g.chance():
        *batch, rows, columns = range(g.rank(x))
        return g.node("MatMul", x, g.node("Transpose", x, perm=[*batch, columns, rows]))
    return g.node("MatMul", x, g.pick())


def gemm(g, x):
    suits(g.rank(x) == 2)
    first, second = g.one_of(0, 1), g.one_of(0, 1)
    other = g.pick() if g.chance() else g.weight(*[g.shapes[x][1 - first], 3][:: -1 if second else 1])
    bias = g.one_of("", g.weight(*g.one_of((), (1,), (3,))), g.pick())
    return g.node("Gemm", x, other, bias, transA=first, transB=second)


def einsum(g, x):
    other = g.pick()
    suits(g.opset >= 12 and g.rank(x) and g.rank(other))
    suits(all(g.shapes[x] + g.shapes[other]))  # or onnxruntime may end the process
    if g.chance(0.3):
        return g.node("Einsum", x, other, equation=g.one_of("...i,...i->...", "...i,...j->...ij", "i...,...i"))
    left = "ijklm"[: g.rank(x)]
    right = []
    for fresh, size in zip("pqrst", g.shapes[other]):
        alike = [label for label, own in zip(left, g.shapes[x]) if own == size and label not in right]
        right.append(g.one_of(fresh, *alike, *alike))
    kept = "".join(label for label in dict.fromkeys([*right, *left]) if g.chance())
    return g.node("Einsum", x, other, equation=f"{left},{''.join(right)}" + g.one_of("", f"->{kept}", f"->{kept}"))


def reduce(g, x):
    kind, keepdims = g.one_of("Sum", "Sum", "Mean", "Max", "Min", "L1", "L2"), g.one_of(0, 1)
    since = 13 if kind == "Sum" else 18
    if g.chance(0.2):
        return g.node(f"Reduce{kind}", x, keepdims=keepdims, **g.since(since, noop_with_empty_axes=g.one_of(0, 1)))
    return g.listing(f"Reduce{kind}", x, since, "axes", g.axes(g.rank(x)), keepdims=keepdims)


def arg_max(g, x):
    return g.floats(g.node("ArgMax", x, axis=g.axis(x), keepdims=g.one_of(0, 1)))


def top_k(g, x):
    return g.node("TopK", x, vector(g, [some_size(g, 0, 1, 2, 3)]), outputs=2, axis=g.axis(x))[0]


def _window(g, x):
    rank = g.rank(x) - 2
    suits(rank > 0)
    kernel = [g.one_of(1, 2, 3) for _ in range(rank)]
    window = {"kernel_shape": kernel, "strides": [g.one_of(1, 1, 2, 3) for _ in kernel]}
    if g.chance(0.3):
        window["dilations"] = [g.one_of(1, 2) for _ in kernel]
    if g.chance():
        return {**window, "pads": [g.rng.randrange(size) for size in kernel * 2]}
    return {**window, "auto_pad": g.one_of("VALID", "SAME_UPPER", "SAME_LOWER")}


def conv(g, x):
    window, channels = _window(g, x), g.shapes[x][1]
    suits(channels)
    group = g.one_of(1, channels)
    filters = group * g.one_of(1, 2, 4)
    weight = g.weight(filters, channels // group, *window["kernel_shape"])
    return g.node("Conv", x, weight, g.weight(filters) if g.chance() else "", group=group, **window)


def conv_transpose(g, x):
    window = _window(g, x)
    suits(all(g.shapes[x]))
    extra = [g.rng.randrange(stride) for stride in window["strides"]]
    weight = g.weight(g.shapes[x][1], g.one_of(1, 2), *window["kernel_shape"])
    return g.node("ConvTranspose", x, weight, output_padding=extra, **window)


def pool(g, x):
    window = _window(g, x)
    if g.chance(0.2):
        return g.node(g.one_of("GlobalAveragePool", "GlobalMaxPool"), x)
    return g.node(g.one_of("MaxPool", "AveragePool"), x, ceil_mode=g.one_of(0, 1), **window)


def resize(g, x):
    suits(g.rank(x))
    changed = [axis >= g.rank(x) - 2 and g.chance(0.7) for axis in range(g.rank(x))]
    mode = g.one_of("nearest", "nearest", "linear")
    if g.chance():
        scales = [g.one_of(0.5, 0.7, 1.5, 2.0, 1 / 3) if change else 1.0 for change in changed]
        return g.node("Resize", x, [], scales, mode=mode)
    sizes = [dimension(g, x, axis) for axis in range(g.rank(x))]
    sizes = [
        (g.node("Abs", computed(g, size)) if g.chance() else 3) if change else size
        for size, change in zip(sizes, changed)
    ]
    policy = g.since(18, keep_aspect_ratio_policy=g.one_of("stretch", "stretch", "not_larger", "not_smaller"))
    return g.node("Resize", x, *[[] if g.opset < 13 else ""] * 2, vector(g, sizes), mode=mode, **policy)


def normalize(g, x):
    axis = g.axis(x)
    match kind := g.one_of("Softmax", "LayerNormalization", "BatchNormalization", "InstanceNormalization"):
        case "Softmax":
            return g.node(kind, x, axis=axis)
        case "LayerNormalization":
            suits(g.opset >= 17)
            return g.node(kind, x, g.weight(*g.shapes[x][axis:]), axis=axis)
    suits(g.rank(x) > 1 and all(g.shapes[x]))
    channels = g.shapes[x][1]
    statistics = [g.weight(channels), [1.0] * channels] if kind == "BatchNormalization" else []
    return g.node(kind, x, g.weight(channels), g.weight(channels), *statistics)


def non_zero(g, x):
    suits(g.rank(x))
    places = g.node("NonZero", g.node("Greater", x, 0.0))
    return g.node("GatherND", x, g.node("Transpose", places)) if g.chance() else g.floats(places)


STEPS = (
    *(unary, unary, cast, broadcast, broadcast, broadcast, where, matmul, gemm, einsum, reduce, reduce, arg_max, top_k),
    *(conv, conv, conv_transpose, pool, pool, resize, normalize, non_zero),
)
