"""Small encoders of a padded batch, in the forms that exporters write, and masks of every kind."""

import random
from dataclasses import dataclass, fields

import numpy as np
import onnx

from support.encoder import with_weights
from support.models import model

WORDS, LONGEST = 20, 40
CHOICES = {
    "masking": ["lowest", "mild", "where", "infinite", "pairs"],
    "pattern": ["full", "full", "causal", "window", "relative"],
    "layout": ["plain", "plain", "flat", "time_first", "merged_heads"],
    "pooling": ["first", "last", "last_real", "mean", "max", "product", "attention"],
    "mask_type": ["int64", "bool", "float", "inverted"],
    "shape": ["b,n", "b,n", "b,n", "1,n", "b,7", "3,7"],
    "opset": [13, 17, 21],
}
_MASKS = {
    "int64": "real = Cast<to=1>(mask)",
    "bool": "real = Cast<to=1>(mask)",
    "float": "real = Identity(mask)",
    "inverted": "is_real = Not(mask) real = Cast<to=1>(is_real)",
}
_PATTERNS = {
    "full": "seen = Identity(by_key)",
    "relative": "seen = Identity(by_key)",
    "causal": "near = LessOrEqual(gaps, zero) near_f = Cast<to=1>(near) seen = Mul(by_key, near_f)",
    "window": "far = Abs(gaps) near = LessOrEqual(far, one) near_f = Cast<to=1>(near) seen = Mul(by_key, near_f)",
}
_BIASES = {
    "lowest": "unseen = Sub(f1, seen) bias = Mul(unseen, lowest)",
    "mild": "unseen = Sub(f1, seen) bias = Mul(unseen, mild)",
    "where": "sees = Cast<to=9>(seen)",
    "infinite": "sees = Cast<to=9>(seen) minus = Log(f0) bias = Where(sees, f0, minus)",
    "pairs": "by_query = Transpose<perm=[0,1,3,2]>(by_key) both = Mul(seen, by_query) sees = Cast<to=9>(both)",
}
_WEIGHTS = "weights = Unsqueeze(real, axis2)"
POOLINGS = {
    "first": "pooled = Gather<axis=1>(z, zero)",
    "last": "cut = Slice(z, last, end, axis1) pooled = Squeeze(cut, axis1)",
    "last_real": """places = Cast<to=1>(columns) marked = Mul(places, real) at = ArgMax<axis=1>(marked)
        pooled = GatherND<batch_dims=1>(z, at)""",
    "mean": f"""{_WEIGHTS} weighed = Mul(z, weights) total = ReduceSum<keepdims=0>(weighed, axis1)
        count = ReduceSum<keepdims=0>(weights, axis1) safe = Max(count, f1) pooled = Div(total, safe)""",
    "max": f"""{_WEIGHTS} counts = Cast<to=9>(weights) low = Where(counts, z, mild)
        top, top_at = TopK<axis=1>(low, axis1) pooled = Squeeze(top, axis1)""",
    "product": "row = Unsqueeze(real, axis1) summed = MatMul(row, z) pooled = Squeeze(summed, axis1)",
    "attention": f"""{_WEIGHTS} counts = Cast<to=9>(weights) score = MatMul(z, probe) low = Where(counts, score, lowest)
        share = Softmax<axis=1>(low) weighed = Mul(z, share) pooled = ReduceSum<keepdims=0>(weighed, axis1)""",
    # These depend on the padded positions.
    "plain_sum": "pooled = ReduceSum<keepdims=0>(z, axis1)",
    "neighbours": f"""{_WEIGHTS} sums = CumSum(z, one) weighed = Mul(sums, weights)
        pooled = ReduceSum<keepdims=0>(weighed, axis1)""",
    "none": "pooled = Identity(z)",
    "masked": f"{_WEIGHTS} counts = Cast<to=9>(weights) pooled = Where(counts, z, f1)",
}


@dataclass(frozen=True)
class Encoder:
    masking: str = "lowest"
    pattern: str = "full"
    layout: str = "plain"
    pooling: str = "mean"
    mask_type: str = "int64"
    shape: str = "b,n"
    opset: int = 17

    @staticmethod
    def random(seed):
        rng = random.Random(seed)
        return Encoder(**{each.name: rng.choice(CHOICES[each.name]) for each in fields(Encoder)})

    def _linear(self, x, weight, y):
        if self.layout == "flat":
            return f"{y}_rows = Reshape({x}, flat) {y}_made = Gemm({y}_rows, {weight}) {y} = Reshape({y}_made, whole)"
        if self.layout == "time_first":
            swap = "Transpose<perm=[1,0,2]>"
            return f"{y}_t = {swap}({x}) {y}_m = MatMul({y}_t, {weight}) {y}_s = Tanh({y}_m) {y} = {swap}({y}_s)"
        return f"{y} = MatMul({x}, {weight})"

    def _layer(self, x, y):
        merges, lines = self.layout == "merged_heads", []
        for name, order in ("q", "0,2,1,3"), ("k", "0,2,3,1"), ("v", "0,2,1,3"):
            lines += [self._linear(x, f"w{name}", f"@{name}"), f"@{name}4 = Reshape(@{name}, split)"]
            lines.append(f"@{name}h = Transpose<perm=[{order}]>(@{name}4)")
        lines.append("@raw = MatMul(@qh, @kh) @scaled = Div(@raw, f3)")
        lines.append("@s = Add(@scaled, slope)" if self.pattern == "relative" else "@s = Identity(@scaled)")
        is_set = self.masking in ("where", "pairs")
        lines.append("@masked = Where(sees, @s, lowest)" if is_set else "@masked = Add(@s, bias)")
        lines.append("@m = Reshape(@masked, squares)" if merges else "@m = Identity(@masked)")
        lines.append("@p = Softmax<axis=-1>(@m)")
        lines.append("@nan = IsNaN(@p) @g = Where(@nan, f0, @p)" if self.masking == "infinite" else "@g = Identity(@p)")
        if merges:
            lines.append("@v3 = Reshape(@vh, by_head) @a3 = MatMul(@g, @v3) @a = Reshape(@a3, heads)")
        else:
            lines.append("@a = MatMul(@g, @vh)")
        lines += ["@t = Transpose<perm=[0,2,1,3]>(@a) @c = Reshape(@t, whole)", self._linear("@c", "wo", "@o")]
        lines += [f"@r = Add(@o, {x})", self._linear("@r", "wu", "@u"), "@act = Relu(@u)"]
        lines += [self._linear("@act", "wd", "@d"), f"@sum = Add(@d, @r) {y} = Tanh(@sum)"]
        return " ".join(lines).replace("@", f"{y}_")

    def build(self):
        dtype = "bool" if self.mask_type == "inverted" else self.mask_type
        rank = "?,?,?" if self.pooling in ("none", "masked") else "?,?"
        text = f"""(int64[{self.shape}] ids, {dtype}[{self.shape}] mask) => (float[{rank}] y)
        <float f0 = {{0}}, float f1 = {{1}}, float f3 = {{3}}, float lowest = {{-3.4028234e38}},
        float mild = {{-10000}}, int64 zero = {{0}}, int64 one = {{1}},
        int64[1] axis1 = {{1}}, int64[1] axis2 = {{2}}, int64[1] last = {{-1}},
        int64[1] end = {{9999}}, int64[1] axis0 = {{0}}, int64[2] middle = {{1, 2}}, int64[4] split = {{0, 0, 2, 32}},
        int64[2] flat = {{-1, 64}}, int64[1] width = {{64}}, int64[1] head = {{32}}> {{
        sizes = Shape(ids) whole = Concat<axis=0>(sizes, width) length = Gather(sizes, one) n1 = Gather(sizes, axis1)
        squares = Concat<axis=0>(last, n1, n1) by_head = Concat<axis=0>(last, n1, head)
        heads = Concat<axis=0>(last, axis2, n1, head)
        columns = Range(zero, length, one) rows = Unsqueeze(columns, axis1) gaps = Sub(columns, rows)
        distance = Cast<to=1>(gaps) slope = Div(distance, f3)
        {_MASKS[self.mask_type]} by_key = Unsqueeze(real, middle) {_PATTERNS[self.pattern]} {_BIASES[self.masking]}
        word = Gather(words, ids) place = Gather(positions, columns) x = Add(word, place)
        {self._layer("x", "h")} {self._layer("h", "z")} {POOLINGS[self.pooling]} y = Neg(pooled) }}"""
        squares = dict.fromkeys(["wq", "wk", "wv", "wo", "wu", "wd"], (64, 64))
        proto = model(text, self.opset)
        return with_weights(proto, words=(WORDS, 64), positions=(LONGEST, 64), probe=(64, 1), **squares)

    def feeds(self, real, seed=0):
        dtype = {"int64": np.int64, "float": np.float32}.get(self.mask_type, bool)
        mask = real == 0 if self.mask_type == "inverted" else real.astype(dtype)
        return {"ids": np.random.default_rng(seed).integers(0, WORDS, real.shape), "mask": mask}

    def masks(self, seed=0):
        """Padded on either side, with holes, with the first token masked, with rows of zeros, and full."""
        rng = np.random.default_rng(seed)
        for free in (4, 9), (1, 5), (2, 1):
            batch, length = (int(x) if x.isdigit() else n for x, n in zip(self.shape.split(","), free))
            right = (np.arange(length) < rng.integers(1, length + 1, (batch, 1))).astype(np.int64)
            no_first, no_row = right.copy(), right.copy()
            no_first[:, 0], no_row[-1] = 0, 0
            yield from (right, right[:, ::-1], rng.integers(0, 2, right.shape), no_first, no_row, 0 * right, right | 1)


def tokens_computed(proto):
    """A copy whose last output has an element for each token that is computed."""
    copy = onnx.ModelProto()
    copy.CopyFrom(proto)
    (gathered,) = (node.output[0] for node in copy.graph.node if node.op_type == "NonZero")
    copy.graph.output.append(onnx.ValueInfoProto(name=gathered))
    return copy
