import math

import onnx
import pytest

import shapewise as sw
from shapewise.cost.placeholders import known_part

from support.arena import VIEWS
from support.models import model
from support.shared import corpus, corpus_names, needs_shared


def peak(nodes, inputs="", outputs="y", after=""):
    constants = "<int64[1] flat = {-1}, int64 twenty = {20}, bool go = {1}, float[2] w = {1, 2}>"
    return sw.analyze(model(f"(float[N,2] x {inputs}) => ({outputs}) {constants} {{ {nodes} }} {after}")).peak_memory


@pytest.mark.parametrize(
    ("nodes", "formula"),
    [
        ("y = Reshape(x, flat)", "8*N"),
        ("y = Relu(x)", "16*N"),
        ("a = Relu(x) b = Sigmoid(a) c = Reshape(b, flat) y = Softmax(c)", "16*N"),
        ("a = Relu(x) y = Transpose(a)", "24*N"),
        ("a = Relu(x) b = Sigmoid(a) y = Add(a, b)", "24*N"),
        ("a = Relu(x) v = Reshape(a, flat) b = Sigmoid(a) y = Neg(v)", "24*N"),
        ("v = Reshape(x, flat) y = Relu(v)", "16*N"),
        ("a = Relu(x) y = Cast<to = 10>(a)", "16*N"),
        ("a = Relu(x) y = Cast<to = 11>(a)", "32*N"),
        ("a = Relu(x) h = Cast<to = 10>(a) y = Concat<axis = 0>(h, h, h)", "24*N"),
        ("s = ReduceSum(x) y = Add(s, x)", "16*N+4"),
        ("unread = Concat<axis = 0>(x, x) y = Relu(x)", "24*N"),
        ("c = Constant<value = float[2] {1, 2}>() t = Mul(w, c) y = Add(x, t)", "16*N"),
        ("t = Transpose(x) a = MatMul(x, t) y = ReduceSum(a)", "16*N+4*N*N"),
        ("a = Concat<axis = 0>(x, x, x) s = ReduceSum(a) t = Transpose(x) y = MatMul(x, t)", "16*N+max(16*N+4,4*N*N)"),
    ],
)
def test_peak_by_hand(nodes, formula):
    assert peak(nodes) == sw.Dim(formula)


def test_an_output_is_not_overwritten():
    assert peak("a = Relu(x) y = Neg(a)", outputs="a, y") == sw.Dim("24*N")


def test_a_captured_tensor_lives_through_its_branch_and_the_body_adds_to_it():
    nodes = """a = Relu(x) b = Neg(a) y = If(flag) <
        then_branch = t () => (float[] p) { big = Concat<axis = 0>(a, a, a) p = ReduceSum(big) },
        else_branch = e () => (float[] q) { n = Neg(b) q = ReduceSum(n) }>"""
    assert peak(nodes, ", bool flag") == sw.Dim("8*N + 1 + 16*N + 24*N + 4")


def test_a_loop_counts_its_largest_turn():
    nodes = """y = Loop(twenty, go, x) <body = b (int64 i, bool c, float[] v) => (bool d, float[] u) {
        d = Identity(c) u = Concat<axis = 0>(v, x) }>"""
    assert peak(nodes) == sw.Dim("8*N + 21*8*N + (8 + 1 + 20*8*N + 21*8*N)")


def test_a_function_needs_what_its_nodes_would():
    body = "t = Concat<axis = 0>(x, x) y = Transpose(t)"
    function = f'<domain: "local", opset_import: ["": 21]> F (x) => (y) {{ {body} }}'
    assert peak("y = local.F(x)", after=function) == peak(body) == sw.Dim("40*N")


def test_a_tensor_of_unknown_size_makes_the_peak_a_lower_bound():
    figure = peak("a = Relu(x) y = local.Mystery(a)")
    assert figure != known_part(figure) == sw.Dim("16*N")


def test_each_node_has_its_live_bytes():
    analysis = sw.analyze(model("(float[N] x) => (y) { a = Concat<axis = 0>(x, x) b = Relu(a) y = ReduceSum(b) }"))
    assert [node.peak_memory for node in analysis.at(N=2).nodes] == [24, 24, 28]


def counted_peak(proto, analysis, run, dtypes):
    """Step by step from the recorded shapes. Only the choice of what runs in place is the analysis's own."""
    dtypes = {**{value.name: value.type.tensor_type.elem_type for value in proto.graph.input}, **dtypes}
    shapes = {**run["inputs"], **run["shapes"]}
    nbytes = {n: math.prod(s) * onnx.helper.tensor_dtype_to_np_dtype(dtypes[n]).itemsize for n, s in shapes.items()}
    nodes = proto.graph.node
    last_read = {name: at for at, node in enumerate(nodes) for name in node.input}
    last_read |= dict.fromkeys([*run["inputs"], *analysis.outputs], len(nodes))
    live, most = {name: name for name in run["inputs"]}, 0  # each tensor, and the one that owns its bytes
    for at, (node, reuse) in enumerate(zip(nodes, analysis.inner.derivation.lifetimes.reuses)):
        if any(name in live for name in node.input) or node.op_type.startswith("Random"):
            live |= {
                name: live[node.input[0]] if node.op_type in VIEWS and node.input[0] in live else name
                for name in node.output
                if name
            }
        in_place = node.output[0] if reuse and node.op_type not in VIEWS else None
        held = sum(nbytes[owner] for owner in set(live.values()) if owner != in_place)
        if node.op_type == "Attention":  # which makes a float for each pair of tokens in each head
            batch, length, _ = shapes[node.input[0]]
            held += 4 * batch * onnx.helper.get_node_attr_value(node, "num_heads") * length * length
        most = max(most, held)
        live = {name: owner for name, owner in live.items() if last_read.get(name, 0) > at}
    return most


@needs_shared
@pytest.mark.parametrize("name", [name for name in corpus_names() if name != "silero_vad"])  # its truth stops at the If
def test_the_formula_equals_a_count_from_the_recorded_shapes(name):
    proto, truth = corpus().load(name), corpus().truth(name)
    analysis = sw.analyze(proto)
    annotated, unknowns = analysis.annotated(), {unknown.name for unknown in analysis.unknowns}
    for run in truth["runs"]:
        sizes = corpus().input_sizes(annotated, run)
        for tensor, shape in run["shapes"].items() if unknowns else ():
            sizes |= {str(size): real for size, real in zip(analysis.shape(tensor), shape) if str(size) in unknowns}
        assert corpus().evaluate(str(analysis.peak_memory), sizes) == counted_peak(
            proto, analysis, run, truth["dtypes"]
        )


@pytest.mark.parametrize(
    ("node", "has_scores"),
    [
        ("y = Attention<q_num_heads = 2, kv_num_heads = 2>(x, x, x)", True),
        ("y = com.microsoft.MultiHeadAttention<num_heads = 2>(x, x, x)", False),
        ("y = com.microsoft.MultiHeadAttention<num_heads = 2, unidirectional = 1>(x, x, x)", True),
        ("y, k, v = com.microsoft.GroupQueryAttention<num_heads = 2, kv_num_heads = 2>(x, x, x, , , last, total)", False),
        ("y, k, v = com.microsoft.GroupQueryAttention<num_heads = 2, kv_num_heads = 2, causal = 0>(x, x, x, , , last, total)", True),
    ],
)  # fmt: skip
def test_the_scores_that_a_kernel_makes_are_counted(node, has_scores):
    text = f"(float[1,100,16] x) => (y) <int32[1] last = {{99}}, int32 total = {{100}}> {{ {node} }}"
    analysis, tensors = sw.analyze(model(text, 23)), 4 if "Group" in node else 2
    assert analysis.peak_memory == tensors * 100 * 16 * 4 + has_scores * 2 * 100 * 100 * 4
    assert ("y/scores" in analysis.plan().offsets) == has_scores == (analysis.memory().live[0].name == "y/scores")
