"""Each layout rule where it applies and where it must not. `rewritten` compares the outputs in onnxruntime."""

import re

import numpy as np
import pytest

from support.models import model
from support.rewrites import operators, rewritten

END = 2**63 - 1


def graph(inputs, nodes):
    """`#[1, 2]` is an int64 vector, `#3` an int64 scalar and `#0.5` a float. The outputs are y, and z if it is made."""
    constants = {}

    def declare(match):
        text = match[1]
        kind = f"int64[{text.count(',') + 1}]" if "[" in text else "float" if "." in text else "int64"
        name = f"k{len(constants)}"
        constants[name] = f"{kind} {name} = {{{text.strip('[]')}}}"
        return name

    nodes = re.sub(r"#(\[.*?\]|[-\d.]+)", declare, nodes.replace("END", str(END)))
    stored = f"<{', '.join(constants.values())}>" if constants else ""
    outputs = "y, z" if re.search(r"\bz =", nodes) else "y"
    return f"({inputs}) => ({outputs}) {stored} {{ {nodes} }}"


X = "float[N,6] x"
OPEN = "float[N,M] x"
CUBE = "float[N,M,4] x"
PAIR = "float[N,2] x, float[N,3] w"
FLAG = "float[N] x, float[N] w, bool c"
CELL = "float[3,2,1] x, float[1,4,1] w"
BRANCHES = "then_branch = t () => (float[N] a) { a = Relu(x) }, else_branch = e () => (float[N] b) { b = Neg(w) }"
HALVES = "a = Slice(x, #[0], #[2], #[1]) b = Slice(x, #[2], #[END], #[-1]) y = Concat<axis = 1>(b, a)"

# fmt: off
APPLIES = [
    ("ViewChain", X, "a = Reshape(x, #[0, 2, 3]) b = Unsqueeze(a, #[0]) y = Reshape(b, #[-1, 3])", "Reshape"),
    ("ViewChain", X, "a = Unsqueeze(x, #[1]) b = Flatten(a) y = Relu(b)", "Relu"),
    ("ViewChain", X, "a = Reshape(x, #[-1, 2]) y = Reshape(a, #[0, 1, 2])", "Reshape"),
    ("ViewChain", OPEN, "a = Unsqueeze(x, #[0]) y = Unsqueeze(a, #[2])", "Unsqueeze"),
    ("ViewChain", CUBE, "a = Unsqueeze(x, #[0]) y = Flatten<axis = 3>(a)", "Reshape"),
    ("ViewChain", "float[N,M,K] x", "a = Unsqueeze(x, #[0]) y = Flatten<axis = 3>(a)", "Flatten"),
    ("ViewChain", OPEN, "a = Unsqueeze(x, #[0]) y = Transpose<perm = [1, 0, 2]>(a)", "Unsqueeze"),
    ("ViewChain", X, "z = Unsqueeze(x, #[0]) y = Reshape(z, #[-1])", "Unsqueeze Reshape"),
    ("ViewChain", f"{OPEN}, float[M,N] w", "s = Shape(w) a = Reshape(x, #[-1]) y = Reshape<allowzero = 1>(a, s)", "Shape Reshape"),
    ("PlainView", "float[N,1,M] x", "y = Gather<axis = 1>(x, #-1)", "Squeeze"),
    ("PlainView", "float[N,1,M] x", "y = ReduceMean<keepdims = 0>(x, #[1])", "Squeeze"),
    ("PlainView", "float[N,1] x", "a = Slice(x, #[-1], #[-9], #[1], #[-1]) y = Relu(a)", "Relu"),
    ("PlainView", OPEN, "y = Expand(x, #[1, 1, 1])", "Unsqueeze"),
    ("PlainView", OPEN, "s = Shape(x) t = Concat<axis = 0>(#[1], s) y = Reshape<allowzero = 1>(x, t)", "Unsqueeze"),
    ("TransposeChain", CUBE, "a = Transpose<perm = [1, 0, 2]>(x) y = Transpose<perm = [0, 2, 1]>(a)", "Transpose"),
    ("TransposeChain", CUBE, "a = Transpose(x) b = Transpose(a) y = Relu(b)", "Relu"),
    ("TransposeUnitAxes", CUBE, "a = Transpose<perm = [1, 2, 0]>(x) b = Unsqueeze(a, #[1]) y = Transpose<perm = [2, 1, 0, 3]>(b)", "Transpose Unsqueeze"),
    ("TransposeUnitAxes", OPEN, "a = Unsqueeze(x, #[0]) b = Transpose(a) y = Squeeze(b, #[2])", "Transpose"),
    ("TransposeAcrossElementwise", CUBE, "a = Transpose<perm = [1, 2, 0]>(x) b = Mul(a, #0.5) c = Elu<alpha = 2.0>(b) y = Transpose<perm = [1, 2, 0]>(c)", "Mul Elu Transpose"),
    ("TransposeAcrossElementwise", f"{X}, float[N,6] w", "a = Transpose(x) b = Transpose(w) c = Sub(a, b) y = Transpose(c)", "Sub"),
    ("ViewAcrossElementwise", X, "a = Reshape(x, #[-1, 3]) b = Sigmoid(a) c = Mul(a, b) y = Reshape(c, #[-1, 6])", "Sigmoid Mul"),
    ("ViewAcrossElementwise", f"{X}, float[6] w", "a = Unsqueeze(x, #[1]) b = Add(a, w) y = Reshape(b, #[-1])", "Add Reshape"),
    ("TransposeGather", CUBE, "a = Transpose<perm = [1, 0, 2]>(x) y = Gather<axis = -2>(a, #-1)", "Gather"),
    ("ZeroState", CELL, "n = Shape<start = 1, end = 2>(x) s = Concat<axis = 0>(#[2], n, #[1]) a = ConstantOfShape(s) h, c = Split(a, #[1, 1]) y = LSTM<hidden_size = 1>(x, w, w, , , h, c)", "LSTM"),
    ("ExpandBroadcast", f"{X}, float[6] w", "s = Shape(x) a = Expand(w, s) y = Sub(a, x)", "Sub"),
    ("ExpandBroadcast", OPEN, "s = Shape(x) a = ConstantOfShape<value = float[1] {0.25}>(s) y = Min(x, a)", "Min"),
    ("ExpandBroadcast", f"{OPEN}, bool[N,1] c", "s = Shape(x) a = Expand(c, s) b = ConstantOfShape(s) y = Where(a, b, x)", "Where"),
    ("ExpandChain", "float[N,1] x", "a = Expand(x, #[1, 3]) y = Expand(a, #[2, 1, 1])", "Expand"),
    ("ExpandChain", "float[1] x, float[N,3] w", "s = Shape(w) a = Expand(x, #[3]) y = Expand(a, s)", "Shape Expand"),
    ("CastChain", X, "a = Cast<to = 11>(x) b = Cast<to = 1>(a) y = Relu(b)", "Relu"),
    ("CastChain", "bool[N] x", "a = Cast<to = 7>(x) y = Cast<to = 1>(a)", "Cast"),
    ("CastChain", "int32[N] x", "a = Cast<to = 11>(x) y = Cast<to = 7>(a)", "Cast"),
    ("DoubleNegation", X, "a = Neg(x) b = Neg(a) y = Relu(b)", "Relu"),
    ("DoubleNegation", FLAG, "a = Not(c) b = Not(a) y = Where(b, x, w)", "Where"),
    ("NotWhere", FLAG, "a = Not(c) y = Where(a, x, w)", "Where"),
    ("NotIf", FLAG, f"n = Not(c) y = If<{BRANCHES}>(n)", "If"),
    ("SliceChain", OPEN, "a = Slice(x, #[1], #[END], #[0]) y = Slice(a, #[-1], #[0], #[1], #[-2])", "Slice"),
    ("SliceChain", OPEN, "a = Slice(x, #[1], #[END], #[1], #[2]) y = Slice(a, #[1], #[END], #[-1], #[2])", "Slice"),
    ("SliceChain", OPEN, "a = Slice(x, #[1], #[END]) y = Slice(a, #[0], #[1], #[1]) z = Slice(a, #[0], #[-1])", "Slice Slice"),
    ("SlicesSplit", X, HALVES, "Split Concat"),
    ("SlicesSplit", X, "z = Slice(x, #[-1], #[9], #[1]) a = Relu(z) b = Slice(x, #[0], #[-1], #[1]) y = Add(a, b)", "Split Relu Add"),
    ("SlicesSplit", PAIR, "y = Gather<axis = 1>(x, #[0]) z = Gather<axis = 1>(x, #[-1])", "Split"),
    ("SlicesSplit,ViewChain", PAIR, "a = Gather<axis = 1>(x, #0) b = Gather<axis = 1>(x, #1) y = Unsqueeze(a, #[0]) z = Unsqueeze(b, #[1, 2])", "Split Reshape Unsqueeze"),
    ("PickView", X, "a = Slice(x, #[-2], #[-1], #[1]) y = Squeeze(a, #[1])", "Gather"),
    ("PickView", OPEN, "a = Gather<axis = 1>(x, #-1) y = Unsqueeze(a, #[1])", "Gather"),
    ("ConcatChain", PAIR, "a = Concat<axis = -1>(x, w) y = Concat<axis = 1>(w, a, x)", "Concat"),
    ("SplitConcat", X, "a, b = Split<axis = 1>(x, #[2, 4]) c = Concat<axis = -1>(a, b) y = Relu(c)", "Relu"),
    ("SplitConcat", X, "a, b = Split<axis = 1>(x, #[2, 4]) y = Concat<axis = 1>(x, a, b)", "Concat"),
    ("ConcatPick", PAIR, "a = Concat<axis = 1>(x, w) b = Slice(a, #[2], #[END], #[1]) y = Relu(b)", "Relu"),
    ("ConcatPick", PAIR, "a = Concat<axis = 1>(x, w, x) b, c = Split<axis = 1>(a, #[2, 5]) y = Relu(b) z = Neg(c)", "Concat Relu Neg"),
    ("ConcatPick", "float[N,M] x, float[N,1] w", "a = Concat<axis = 1>(x, w) y = Gather<axis = 1>(a, #-1)", "Squeeze"),
    ("ConcatPick", "float[N] x, float[M] w", "n = Shape(x) a = Concat<axis = 0>(x, w) b = Slice(a, n, #[END]) y = Relu(b)", "Relu"),
    ("SequenceItem", PAIR, "s = SequenceConstruct(x, w) a = SequenceAt(s, #-1) y = Relu(a)", "Relu"),
    ("SequenceItem", PAIR, "e = SequenceEmpty() s = SequenceInsert(e, x) t = SequenceInsert(s, w, #-1) y = ConcatFromSequence<axis = 1>(t)", "Concat"),
    ("SequenceSplit,SlicesSplit", X, "s = SplitToSequence<axis = 1>(x, #4) y = SequenceAt(s, #0) z = SequenceAt(s, #-1)", "Split"),
    ("SequenceSplit", X, "s = SplitToSequence<axis = -1>(x, #[1, 2, 3]) y = SequenceAt(s, #1)", "Slice"),
    ("SequenceSplit", X, "s = SplitToSequence(x, #2) y = SequenceAt(s, #0)", "Slice"),
    ("SequenceSplit", X, "s = SplitToSequence<keepdims = 0>(x) y = SequenceAt(s, #-1)", "Gather"),
    ("SequenceSplit", "float[N] x", "n = Shape(x) m = Sub(n, #[1]) k = Concat<axis = 0>(m, #[1]) s = SplitToSequence(x, k) y = SequenceAt(s, #0) z = SequenceAt(s, #1)", "Shape Sub Concat Split"),
    ("ExpandBroadcast", "float[2,3] x, float[3] w", "a = Expand(w, #[2, 3]) y = PRelu(x, a)", "PRelu"),
    ("ExpandLast", "float[3] x, double[2] w", "a = Expand(x, #[2, 3]) y = CastLike(a, w)", "CastLike Expand"),
    ("TransposeAcrossElementwise", OPEN, "a = Transpose(x) b = Atan(a) c = PRelu(b, #0.5) y = Transpose(c)", "Atan PRelu"),
]

MUST_NOT = [
    ("ExpandLast", "float[3] x", "a = Expand(x, #[2, 3]) b = Cast<to = 16>(a) y = Cast<to = 1>(b)"),
    ("ExpandBroadcast", "float[3] x, float[2,3] w", "a = Expand(x, #[2, 3]) y = PRelu(a, w)"),
    ("ExpandLast", "float[3] x, float[2,1] w", "a = Expand(x, #[4, 2, 3]) y = PRelu(a, w)"),
    ("ExpandLast", "float[3] x, double[3] w", "a = Expand(w, #[2, 3]) y = CastLike(x, a)"),
    ("ViewChain", X, "a = Transpose(x) y = Reshape(a, #[-1])"),
    ("ViewChain", "float[N,M,K] x", "a = Flatten<axis = 2>(x) y = Reshape(a, #[0, 0, 1])"),
    ("PlainView", PAIR, "y = Gather<axis = 1>(x, #[1, 0])"),
    ("PlainView", "float[N,1] x", "y = Gather<axis = 1>(x, #[0, 0])"),
    ("PlainView", X, "y = Slice(x, #[-1], #[-9], #[1], #[-1])"),
    ("PlainView", OPEN, "y = ReduceSum(x, #[1])"),
    ("TransposeChain", X, "a = Transpose(x) b = Softmax(a) y = Transpose(b)"),
    ("TransposeUnitAxes", X, "a = Transpose(x) b = Reshape(a, #[2, 3, -1]) y = Transpose(b)"),
    ("TransposeAcrossElementwise", "float[3,3] x, float[3] w", "a = Transpose(x) b = Add(a, w) y = Transpose(b)"),
    ("TransposeAcrossElementwise", X, "a = Transpose(x) z = Relu(a) b = Neg(z) y = Transpose(b)"),
    ("TransposeAcrossElementwise", "float[2,2,2] x", "a = Transpose(x) b = Transpose<perm = [1, 0, 2]>(x) c = Add(a, b) y = Transpose(c)"),
    ("ViewAcrossElementwise", f"{X}, float[3] w", "a = Reshape(x, #[-1, 3]) b = Add(a, w) y = Reshape(b, #[-1, 6])"),
    ("ViewAcrossElementwise", X, "a = Reshape(x, #[-1, 3]) b = Relu(a) z = Neg(b) y = Reshape(b, #[-1, 6])"),
    ("TransposeGather", CUBE, "a = Transpose(x) y = Gather(a, #1)"),
    ("ZeroState", CELL, "n = Shape<start = 1, end = 2>(x) s = Concat<axis = 0>(#[1], n, #[1]) h = Expand(#0.5, s) y = LSTM<hidden_size = 1>(x, w, w, , , h)"),
    ("ExpandBroadcast", "float[N,1] x", "a = Expand(x, #[1, 3]) y = Add(a, x)"),
    ("ExpandBroadcast", X, "a = Expand(x, #[1, 1, 1]) y = Add(a, x)"),
    ("ExpandBroadcast", "float[N] x, float[M] w", "s = Shape(w) a = ConstantOfShape(s) y = Add(a, x)"),
    ("ExpandChain", "float[1] x, float[N] w", "s = Shape(w) a = Expand(x, s) y = Expand(a, #[2, 1])"),
    ("CastChain", X, "a = Cast<to = 10>(x) y = Cast<to = 1>(a)"),
    ("CastChain", X, "a = Cast<to = 7>(x) y = Cast<to = 1>(a)"),
    ("CastChain", "int64[N] x", "a = Cast<to = 11>(x) y = Cast<to = 7>(a)"),
    ("CastChain", "int8[N] x", "a = Cast<to = 12>(x) y = Cast<to = 7>(a)"),
    ("CastChain", "int32[N] x", "a = Cast<to = 11>(x) y = Cast<to = 2>(a)"),
    ("DoubleNegation", X, "a = Neg(x) b = Relu(a) y = Neg(b)"),
    ("NotWhere", FLAG, "a = Xor(c, c) y = Where(a, x, w)"),
    ("NotIf", FLAG, f"z = Not(c) y = If<{BRANCHES}>(z)"),
    ("SliceChain", OPEN, "a = Slice(x, #[0], #[-1]) y = Slice(a, #[0], #[2])"),
    ("SliceChain", OPEN, "a = Slice(x, #[1], #[END]) y = Slice(a, #[1], #[END]) z = Relu(a)"),
    ("SlicesSplit", X, "y = Slice(x, #[0], #[2], #[1]) z = Slice(x, #[3], #[6], #[1])"),
    ("SlicesSplit", X, "y = Slice(x, #[0], #[6], #[1], #[2]) z = Slice(x, #[3], #[6], #[1])"),
    ("SlicesSplit", OPEN, HALVES),
    ("SlicesSplit", PAIR, "y = Gather<axis = 1>(x, #0) z = Gather<axis = 1>(x, #1)"),
    ("PickView", OPEN, "a = Slice(x, #[0], #[1], #[1]) y = Unsqueeze(a, #[1])"),
    ("PickView", X, "z = Gather<axis = 1>(x, #2) y = Unsqueeze(z, #[1])"),
    ("ConcatChain", X, "a = Concat<axis = 0>(x, x) b = Concat<axis = 0>(x, x) y = Concat<axis = 1>(a, b)"),
    ("ConcatChain", PAIR, "z = Concat<axis = 1>(x, w) y = Concat<axis = 1>(z, x)"),
    ("SplitConcat", X, "a, b = Split<axis = 1>(x, #[3, 3]) y = Concat<axis = 1>(b, a)"),
    ("SplitConcat", X, "a, b = Split<axis = 1>(x, #[3, 3]) y = Concat<axis = 0>(a, b)"),
    ("ConcatPick", PAIR, "a = Concat<axis = 1>(x, w) y = Slice(a, #[1], #[3], #[1])"),
    ("ConcatPick", "float[2,2] x", "a = Concat<axis = 1>(x, x) y, b = Split<axis = 0>(a, #[1, 1])"),
    ("ConcatPick", "float[N] x, float[M] w", "a = Concat<axis = 0>(x, w) y = Gather(a, #[0])"),
    ("SequenceItem", X, "s = SequenceConstruct(x, x) y = ConcatFromSequence<axis = 0, new_axis = 1>(s)"),
    ("SequenceSplit", X, "s = SplitToSequence(x, #2) y = SequenceAt(s, #-1)"),
    ("SequenceSplit", X, "s = SplitToSequence(x, #2) y = SequenceAt(s, #1)"),  # a Slice would not fail at N=2
    ("SequenceSplit", X, "s = SplitToSequence(x) y = SequenceAt(s, #0) z = SequenceLength(s)"),
]

OLD_OPSETS = [
    (7, "ViewChain", OPEN, "a = Unsqueeze<axes = [0]>(x) y = Unsqueeze<axes = [3]>(a)", "Unsqueeze"),
    (7, "SliceChain", OPEN, "a = Slice<starts = [1], ends = [-1]>(x) y = Slice<starts = [1], ends = [-1]>(a)", "Slice"),
    (7, "SlicesSplit", X, "y = Slice<starts = [0], ends = [2], axes = [1]>(x) z = Slice<starts = [2], ends = [6], axes = [1]>(x)", "Split"),
    (11, "SlicesSplit", X, HALVES, "Split Concat"),
    (13, "SlicesSplit", "float[N] x", "n = Shape(x) a = Tile(x, #[2]) y = Slice(a, #[0], n) z = Slice(a, n, #[END])", "Tile Split"),
    (8, "ExpandBroadcast", "float[2,3] x, float[3] w", "a = Expand(w, #[2, 3]) y = Max(a, x)", "Max"),
]
# fmt: on


@pytest.mark.parametrize(("opset", "rules", "inputs", "nodes", "left"), [(21, *case) for case in APPLIES] + OLD_OPSETS)
def test_a_rule_applies(opset, rules, inputs, nodes, left):
    result = rewritten(graph(inputs, nodes), rules, opset=opset)
    assert (operators(result), set(result.applied)) == (left.split(), set(rules.split(",")))


@pytest.mark.parametrize(("rules", "inputs", "nodes"), MUST_NOT)
def test_a_rule_declines(rules, inputs, nodes):
    assert rewritten(graph(inputs, nodes), rules).applied == {}


@pytest.mark.parametrize(("inputs", "nodes", "left"), [case[1:] for case in APPLIES])
def test_the_other_rules_do_not_undo_it(inputs, nodes, left):
    assert len(operators(rewritten(graph(inputs, nodes)))) <= len(left.split())


@pytest.mark.parametrize("flag", [False, True])
def test_swapped_choices_give_the_same_on_either_side(flag):
    nodes = f"n = Not(c) y = If<{BRANCHES}>(n) m = Not(c) z = Where(m, x, w)"
    result = rewritten(graph(FLAG, nodes), "NotIf,NotWhere", values={"c": np.array(flag)})
    assert operators(result) == ["If", "Where"]


@pytest.mark.parametrize("length", ["N", 0, 1, 7])
def test_random_slices_of_one_axis(length):
    random = np.random.default_rng(0)
    bounds, steps = [0, 0, 0, 1, 2, 5, -1, -2, -9, END, END, -END, 2**31 - 1], [1, 1, 1, 1, 2, 3, -1, -2]

    def cut(x):
        start, end, step = map(random.choice, (bounds, bounds, steps))
        if step < 0 and end > 9 and length != "N":  # onnxruntime would plan its buffers by ONNX's different answer
            end = -END
        return f"Slice({x}, #[{start}], #[{end}], #[0], #[{step}])"

    count = 40 if length == "N" else 100  # each open length adds a term to the Concat's formula
    pairs = " ".join(f"a{at} = {cut('x')} b{at} = {cut(f'a{at}')}" for at in range(count))
    nodes = f"{pairs} y = Concat<axis = 0>({', '.join(f'b{at}' for at in range(count))})"
    sizes = [{"N": size} for size in range(12)] if length == "N" else None
    text = graph(f"float[{length}] x", nodes).replace("=> (y)", "=> (float[K] y)")
    assert rewritten(model(text), "SliceChain", sizes=sizes).applied["SliceChain"] > count // 10
