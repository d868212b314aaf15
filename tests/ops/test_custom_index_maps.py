"""A user's operator with an index map. onnxruntime has a kernel for UnfoldTensor, and we have no rule for it."""

import numpy as np
import onnx
import pytest

import shapewise as sw
from shapewise.opkit import registry
from shapewise.opkit.node_map import NodeMap

from support.models import model
from support.rewrites import assert_same, operators, outputs_of

BUDGET = {"memory": 64 * 1024, "at": {"n": 200}, "weights": False, "runtime": "arena"}


@pytest.fixture(autouse=True)
def rules_are_forgotten(monkeypatch):
    monkeypatch.setattr(registry, "_operators", dict(registry.registered()))


def add_unfold(has_map):
    @sw.operator("UnfoldTensor", domain="com.microsoft", flops=0)
    def unfold(op, x, *, size, dim=-1, step=1):
        dim = op.axis(dim, x.rank)
        shape = [*x.shape, size]
        shape[dim] = (shape[dim] - size) // step + 1
        for axis in range(x.rank) if has_map else ():
            if axis != dim:
                op.link(axis, {0: axis})
        return x.with_shape(shape)


def unfolding(rows):
    """The custom operator makes the one large tensor, of 3,584 bytes a row."""
    text = f"""(float[{rows},4] x) => (float[{rows},2] y) <int64[1] middle = {{1}}> {{
        h = MatMul(x, up)
        windows = com.microsoft.UnfoldTensor<size=28>(h)
        scores = MatMul(windows, down)
        y = ReduceMax<keepdims=0>(scores, middle) }}"""
    proto, rng = model(text), np.random.default_rng(0)
    for name, shape in {"up": (4, 59), "down": (28, 2)}.items():
        proto.graph.initializer.append(onnx.numpy_helper.from_array(rng.standard_normal(shape, "f"), name))
    return proto


def rows_of(count):
    return np.random.default_rng(count).standard_normal((count, 4), "f")


def test_it_is_tiled_to_a_budget():
    add_unfold(has_map=True)
    result = sw.optimize(unfolding("n"), **BUDGET)
    assert result.after.at(n=200).peak_memory <= BUDGET["memory"] < 200 * 3584
    before, after = outputs_of(unfolding("n")), outputs_of(result.model)
    for count in 1, 7, 200:
        assert_same(before({"x": rows_of(count)}), after({"x": rows_of(count)}), tolerance=1e-4)


def test_without_a_map_it_is_not_tiled():
    add_unfold(has_map=False)
    with pytest.raises(sw.ShapewiseError, match=r"cannot fit.*'windows' 700 KiB"):
        sw.optimize(unfolding("n"), **BUDGET)


@pytest.mark.parametrize("has_map", [True, False])
def test_it_takes_a_batch_and_needs_a_loop_only_without_a_map(has_map):
    add_unfold(has_map)
    result = sw.reshape(unfolding(1), {"x": ["batch", 4]})
    assert ("Loop" in operators(result)) is not has_map
    one_row, x = outputs_of(unfolding(1)), rows_of(3)
    expected = np.concatenate([one_row({"x": row[None]})[0] for row in x])
    assert_same([expected], outputs_of(result.model)({"x": x}), tolerance=1e-4)


def analysed(rule, **options):
    sw.operator("Mine", domain="local", **options)(rule)
    text = "(float[2,3,8] x, float[3,1] w) => (y) { y, z = local.Mine(x, w) }"
    return sw.analyze(model(text)).inner.trace.steps[0]


def stating(statement):
    def rule(op, x, w):
        statement(op)
        return x.blank(), x.blank()

    return rule


@pytest.mark.parametrize(
    ("kind", "links"),
    [
        ("elementwise", [{0: 0}, {0: 1, 1: 0}, {0: 2, 1: 1}]),
        ("rowwise", [{0: 0}, {0: 1}]),
        ("batch", [{0: 0}]),
        ("whole", []),
    ],
)
def test_the_common_maps(kind, links):
    step = analysed(lambda op, x, w: [x.blank()] * 2, index_map=kind)
    assert [link.inputs for link in step.index_map.links] == links


def test_a_window():
    step = analysed(stating(lambda op: op.slide(-1, 3, pads=(2, 0))))
    assert NodeMap.of(step).needed({2: (4, 6)}) == [{2: (2, 6)}, {}]


def test_a_rule_that_states_nothing_is_opaque():
    assert analysed(stating(lambda op: None)).is_opaque


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        (lambda op: op.link(3, {0: 0}), "it names axis 3 of output 0, which has rank 3"),
        (lambda op: op.link(2, {1: 2}), "it names axis 2 of input 1, which has rank 2"),
        (lambda op: op.link(0, {0: 1}), "it links axis 1 of input 0, of size 3, to axis 0 of output 0, of size 2"),
        (lambda op: op.link(2, {1: 1}), "it links axis 2 of output 0, of size 8, to no input of that size"),
        (lambda op: op.link(0, {5: 0}), "to no input of that size"),
        (lambda op: op.link({0: 0}, {0: 0}), "a link leaves out output 1"),
        (lambda op: op.link(0, [0]), "'list' object"),
        (lambda op: op.link_all_but(-4), "it names axis -4 of the output"),
        (lambda op: op.link_all_but(-1, inputs=[1]), "it lines up inputs of rank 2 with an output of rank 3"),
        (lambda op: op.slide(3, 1), "it names axis 3 of input 0"),
        (lambda op: op.slide(2, 3), "its window has 6 positions, but axis 2 of output 0 has size 8"),
        (lambda op: op.slide(2, 3, stride=0), "must be at least 1"),
    ],
)
def test_a_malformed_map(statement, message):
    with pytest.raises(sw.ShapewiseError, match=f"the index map of Mine does not fit node 'y': .*{message}"):
        analysed(stating(statement))


def test_a_map_is_given_one_way_and_by_a_known_name():
    with pytest.raises(sw.ShapewiseError, match='both "batch" and stated in the body'):
        analysed(stating(lambda op: op.link(0, {0: 0})), index_map="batch")
    with pytest.raises(sw.UsageError, match="one of elementwise, rowwise, batch, whole, not 'rows'"):
        sw.operator("Mine", index_map="rows")
