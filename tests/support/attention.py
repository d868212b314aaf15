"""Random attention blocks, spelt as different exporters do, some of them spoilt so that they are no attention."""

import itertools
from dataclasses import dataclass, field, replace

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

LOWEST = float(np.finfo(np.float32).min)
SIZES = [(2, 5, 3), (1, 4, 0), (3, 1, 4), (2, 3, 0), (1, 2, 6)]  # batch, seq, past
HALF_LOWEST = float(np.finfo(np.float16).min)
MASKS = ("ones", "holes", "left", "none")
SPOILS = ("axis", "weights", "scores", "fill", "relu", "by_key")


@dataclass
class Spec:
    heads: int = 4
    kv_heads: int = 4
    width: int = 8
    value_width: int = 8
    kind: str = "self"  # or "cross", or "cache"
    packed: bool = False
    product: str = "matmul"  # "bmm", "einsum" or "turned", in which the keys come first
    repeat: str = "expand"  # or "tile"
    scale: str = "scores"  # "q", "both", "head" or "none"
    softcap: bool = False
    relative: bool = False
    mask: str = "none"  # "padding", "causal", "both" or "window"
    masking: str = "add"  # "where" or "int"
    fill: float = LOWEST
    guard: bool = False
    rotary: bool = False
    spoil: str = ""
    half: bool = False  # inputs, weights and products are float16
    upcast: str = (
        ""  # the float16 scores become float before the "biases" or the "softmax", or "around" the biases alone
    )
    slope: float = 0  # of a bias that grows with the key's position, as ALiBi's does
    detour: tuple[str, int] | None = None  # the "scores" or the "weights" are cast to this type and back
    opset: int = 18
    seed: int = field(default=0, compare=False)

    @staticmethod
    def random(rng):
        heads = rng.choice((1, 2, 4, 6))
        width = rng.choice((8, 8, 16, 6))
        kind = rng.choice(("self", "cross", "cache", "cache"))
        return Spec(
            heads=heads,
            kv_heads=rng.choice([each for each in (1, 2, heads, heads) if heads % each == 0]),
            width=width,
            value_width=rng.choice((width, width, width, 4)),
            kind=kind,
            packed=kind != "cross" and rng.random() < 0.3,
            product=rng.choice(("matmul", "matmul", "bmm", "einsum", "turned")),
            repeat=rng.choice(("expand", "expand", "tile")),
            scale=rng.choice(("scores", "q", "both", "head", "none")),
            softcap=rng.random() < 0.15,
            relative=rng.random() < 0.2,
            mask=rng.choice(("none", "padding") if kind == "cross" else ("none", "padding", "causal", "both", "both", "window")),
            masking=rng.choice(("add", "add", "where", "int")),
            fill=rng.choice((LOWEST, LOWEST, -np.inf, -1e9)),
            guard=rng.random() < 0.3,
            rotary=kind != "cross" and rng.random() < 0.3,
            spoil=rng.choice(SPOILS) if rng.random() < 0.2 else "",
            opset=rng.choice((13, 14, 17, 18, 20)),
            seed=rng.randrange(1000),
        )  # fmt: skip

    def with_random_types(self, rng, *, half):
        detours = itertools.product(
            ("scores", "weights"), (TensorProto.FLOAT16, TensorProto.DOUBLE, TensorProto.FLOAT8E4M3FN)
        )
        # Float8 would magnify the last bits of a float16, which any rule may change.
        detours = [each for each in detours if not half or each[1] != TensorProto.FLOAT8E4M3FN]
        detour = rng.choice(detours) if rng.random() < 0.15 else None
        upcast = rng.choice(("", "", "biases", "biases", "softmax", "around")) if half else ""
        fill = self.fill
        if half and upcast in ("", "softmax"):
            fill = rng.choice((HALF_LOWEST, HALF_LOWEST, -np.inf, -1e4))
        slope = rng.choice((0, 0, 0, 0.7)) * (fill != -1e9)  # beside that, a large bias leaves only rounding errors
        return replace(self, half=half, upcast=upcast, fill=fill, slope=slope, detour=detour, opset=20 if detour else self.opset)  # fmt: skip

    @property
    def dtype(self):
        return TensorProto.FLOAT16 if self.half else TensorProto.FLOAT

    def model(self):
        return _Writer(self).model()

    def feeds(self, batch, seq, past, mask):
        rng, keys = np.random.default_rng(self.seed), {"self": seq, "cross": past + 1, "cache": past + seq}[self.kind]
        shapes = {"x": (batch, seq, 8), "memory": (batch, keys, 8)}
        shapes |= {"past_k": (batch, self.kv_heads, past, self.width), "past_v": (batch, self.kv_heads, past, self.value_width)}  # fmt: skip
        kept = rng.random((batch, keys)) > 0.4 if mask == "holes" else np.ones((batch, keys), bool)
        kept[0, : {"left": keys - 1, "none": keys}.get(mask, 0)] = False
        dtype = helper.tensor_dtype_to_np_dtype(self.dtype)
        feeds = {name: rng.standard_normal(shape).astype(dtype) for name, shape in shapes.items()}
        feeds["mask"] = kept.astype(np.int64)
        return {value.name: feeds[value.name] for value in _inputs(self)}

    def every_feed(self, masks=MASKS):
        return (self.feeds(*sizes, mask) for sizes, mask in itertools.product(SIZES, masks))

    def feeds_without_keys(self):
        return {name: x if name == "x" else x[:, :0] for name, x in self.feeds(2, 3, 0, "ones").items()}

    def empty_feeds(self):
        """An empty batch, and an empty sequence."""
        full = self.feeds(2, 3, 2, "ones")
        return [{name: x[:0] for name, x in full.items()}, self.feeds(2, 0, 2, "ones")]


def _inputs(spec):
    shapes = {"x": ["batch", "seq", 8]}
    if spec.kind == "cross":
        shapes["memory"] = ["batch", "keys", 8]
    if spec.kind == "cache":
        shapes["past_k"] = ["batch", spec.kv_heads, "past", spec.width]
        shapes["past_v"] = ["batch", spec.kv_heads, "past", spec.value_width]
    values = [helper.make_tensor_value_info(name, spec.dtype, shape) for name, shape in shapes.items()]
    if spec.mask in ("padding", "both", "window"):
        keys = {"self": "seq", "cross": "keys", "cache": "total"}[spec.kind]
        values.append(helper.make_tensor_value_info("mask", TensorProto.INT64, ["batch", keys]))
    return values


class _Writer:
    def __init__(self, spec):
        self.spec, self.rng = spec, np.random.default_rng(spec.seed)
        self.nodes, self.weights, self.outputs = [], [], {}
        self.dtype = spec.dtype  # of the constants that are written next

    def node(self, op_type, *inputs, outputs=1, **attributes):
        """An input that is no name is a constant."""
        names = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        made = [f"t{len(self.nodes)}_{at}" for at in range(outputs)]
        self.nodes.append(helper.make_node(op_type, names, made, **attributes))
        return made[0] if outputs == 1 else made

    def constant(self, value):
        array = np.asarray(value)
        array = array.astype(helper.tensor_dtype_to_np_dtype(self.dtype)) if array.dtype.kind == "f" else array
        self.weights.append(numpy_helper.from_array(array, f"c{len(self.weights)}"))
        return self.weights[-1].name

    def cast(self, x, dtype):
        """Later constants take this type too."""
        was, self.dtype = self.dtype, dtype
        return x if dtype == was else self.node("Cast", x, to=dtype)

    def detour(self, x, place):
        where, dtype = self.spec.detour or ("", 0)
        return self.node("Cast", self.node("Cast", x, to=dtype), to=self.dtype) if where == place else x

    def output(self, x, rank):
        self.outputs[x] = helper.make_tensor_value_info(x, self.dtype, [None] * rank)

    def size(self, x, axis):
        return self.node("Gather", self.node("Shape", x), [axis])

    def view(self, x, *sizes):
        return self.node("Reshape", x, self.node("Concat", *([n] if isinstance(n, int) else n for n in sizes), axis=0))

    def count(self, start, end):
        ends = (each if isinstance(each, int) else self.node("Squeeze", each, [0]) for each in (start, end))
        return self.node("Range", *ends, 1)

    def model(self):
        spec, batch, seq = self.spec, self.size("x", 0), self.size("x", 1)
        q, k, v = self.projections(batch)
        start = self.size("past_k", 2) if spec.kind == "cache" else 0
        if spec.rotary:
            positions = self.count(start, self.node("Add", seq, start or [0]))
            q, k = self.rotated(q, positions), self.rotated(k, positions)
        if spec.kind == "cache":
            k, v = self.node("Concat", "past_k", k, axis=2), self.node("Concat", "past_v", v, axis=-2)
            self.output(k, 4)
            self.output(v, 4)
        keys = self.size(k, 2)
        k, v = self.repeated(k, batch, keys, spec.width), self.repeated(v, batch, keys, spec.value_width)
        scores = self.detour(self.scores(q, k, batch, seq, keys), "scores")
        scores = self.cast(scores, TensorProto.FLOAT if spec.upcast in ("biases", "around") else spec.dtype)
        scores = self.masked(scores, start, seq, keys)
        scores = self.cast(scores, TensorProto.FLOAT if spec.upcast in ("biases", "softmax") else spec.dtype)
        y = self.node("Transpose", self.mixed(scores, v, batch, seq, keys), perm=[0, 2, 1, 3])
        hidden = spec.heads * spec.value_width
        self.output(self.node("MatMul", self.view(y, batch, seq, hidden), self.rng.standard_normal((hidden, 8))), 3)
        outputs = list(self.outputs.values())
        graph = helper.make_graph(self.nodes, "attention", _inputs(spec), outputs, self.weights)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", spec.opset)], ir_version=10)
        onnx.checker.check_model(model)
        return model

    def projections(self, batch):
        spec, source = self.spec, "memory" if self.spec.kind == "cross" else "x"
        parts = [("x", spec.heads, spec.width), (source, spec.kv_heads, spec.width), (source, spec.kv_heads, spec.value_width)]  # fmt: skip
        widths = [heads * width for _, heads, width in parts]
        weights = [self.rng.standard_normal((8, width)) / (3 if spec.half else 2) for width in widths]
        if spec.packed:
            flat = self.node("Split", self.node("MatMul", "x", np.hstack(weights)), widths, axis=-1, outputs=3)
        else:
            flat = [self.node("MatMul", x, weight) for (x, *_), weight in zip(parts, weights)]
        split = (self.view(each, batch, self.size(x, 1), *sizes) for each, (x, *sizes) in zip(flat, parts))
        return [self.node("Transpose", each, perm=[0, 2, 1, 3]) for each in split]

    def rotated(self, x, positions):
        half = self.spec.width // 2
        column = self.node("Unsqueeze", self.node("Cast", positions, to=self.dtype), [1])
        angles = self.node("Mul", column, 0.7 ** np.arange(half))
        angles = self.node("Concat", angles, angles, axis=-1)
        low, high = self.node("Slice", x, [0], [half], [3]), self.node("Slice", x, [half], [2**62], [-1])
        turned = self.node("Concat", self.node("Neg", high), low, axis=-1)
        terms = self.node("Mul", x, self.node("Cos", angles)), self.node("Mul", turned, self.node("Sin", angles))
        return self.node("Add", *terms)

    def repeated(self, x, batch, keys, width):
        spec, times = self.spec, self.spec.heads // self.spec.kv_heads
        if times == 1:
            return x
        if spec.repeat == "tile":
            return self.node("Tile", x, [1, times, 1, 1])
        wide = self.node("Expand", self.node("Unsqueeze", x, [2]), [1, 1, times, 1, 1])
        return self.view(wide, batch, spec.heads, keys, width)

    def scores(self, q, k, batch, seq, keys):
        spec = self.spec
        q = self.node("Mul", q, 0.6) if spec.scale in ("q", "both") else q
        k = self.node("Div", k, 1.5) if spec.scale == "both" else k
        if spec.product == "bmm":
            flat = self.node("Mul", batch, [spec.heads])
            k = self.node("Transpose", self.view(k, flat, keys, spec.width), perm=[0, 2, 1])
            scores = self.node("MatMul", self.view(q, flat, seq, spec.width), k)
            scores = self.view(scores, batch, spec.heads, seq, keys)
        elif spec.product == "einsum":
            scores = self.node("Einsum", q, k, equation="bhqd,bhkd->bhqk")
        else:
            left, right = (k, q) if spec.product == "turned" else (q, k)
            scores = self.node("MatMul", left, self.node("Transpose", right, perm=[0, 1, 3, 2]))
            scores = self.node("Transpose", scores, perm=[0, 1, 3, 2]) if spec.product == "turned" else scores
        if spec.scale in ("scores", "head"):
            scores = self.node("Mul", scores, 0.35 if spec.scale == "scores" else self.rng.random((spec.heads, 1, 1)))
        if spec.spoil == "by_key":
            scores = self.node("Mul", scores, self.node("Cast", self.count(0, keys), to=self.dtype))
        if spec.softcap:
            scores = self.node("Mul", self.node("Tanh", self.node("Div", scores, 2.0)), 2.0)
        if spec.spoil == "scores":
            self.output(scores, 4)
        return self.node("Relu", scores) if spec.spoil == "relu" else scores

    def masked(self, scores, start, seq, keys):
        spec, columns = self.spec, self.count(0, keys)
        rows = self.node("Unsqueeze", self.count(start, self.node("Add", seq, start or [0])), [1])
        if spec.relative:
            distances = self.node("Abs", self.node("Sub", rows, columns))
            table = self.node("Gather", self.rng.standard_normal((256, spec.heads)), distances)
            scores = self.node("Add", scores, self.node("Transpose", table, perm=[2, 0, 1]))
        if spec.slope:  # in float it starts so far on that float16 could not tell the positions apart
            positions = self.node("Add", columns, 8000 if self.dtype == TensorProto.FLOAT else 0)
            scores = self.node("Add", scores, self.node("Mul", self.node("Cast", positions, to=self.dtype), spec.slope))
        conditions = [self.node("LessOrEqual", columns, rows)] if spec.mask in ("causal", "both", "window") else []
        if spec.mask == "window":
            conditions.append(self.node("Greater", columns, self.node("Sub", rows, 3)))
        if spec.mask in ("padding", "both", "window"):
            picked = self.node("Gather", "mask", columns, axis=1) if spec.kind == "cache" else "mask"
            conditions.append(self.node("Cast", self.node("Unsqueeze", picked, [1, 2]), to=TensorProto.BOOL))
        if spec.spoil == "fill":
            scores = self.node("Where", self.node("Less", columns, 1), -1.0, scores)
        if not conditions:
            return scores
        kept = conditions[0]
        for condition in conditions[1:]:
            kept = self.node("And", kept, condition)
        if spec.masking == "where":
            return self.node("Where", kept, scores, spec.fill)
        if spec.masking == "int" and spec.fill in (LOWEST, HALF_LOWEST):
            dropped = self.node("Sub", 1.0, self.node("Cast", kept, to=self.dtype))
            return self.node("Add", scores, self.node("Mul", dropped, spec.fill))
        return self.node("Add", self.node("Where", kept, 0.0, spec.fill), scores)

    def mixed(self, scores, v, batch, seq, keys):
        spec = self.spec
        weights = self.node("Softmax", scores, axis=2 if spec.spoil == "axis" else -1)
        if spec.guard:
            weights = self.node("Where", self.node("IsNaN", weights), 0.0, weights)
        if spec.spoil == "weights":
            self.output(weights, 4)
        weights = self.cast(self.detour(weights, "weights"), spec.dtype)
        if spec.product == "einsum":
            return self.node("Einsum", weights, v, equation="...qk,...kd->...qd")
        if spec.product != "bmm":
            return self.node("MatMul", weights, v)
        flat = self.node("Mul", batch, [spec.heads])
        y = self.node("MatMul", self.view(weights, flat, seq, keys), self.view(v, flat, keys, spec.value_width))
        return self.view(y, batch, spec.heads, seq, spec.value_width)
