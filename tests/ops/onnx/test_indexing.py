import pytest

import shapewise as sw

from support.models import model
from support.runtime import agrees

SHAPE = "s = Shape(x)"


def ints(name, dims, *values):
    return f"{name} = Constant<value = int64{dims} {{{', '.join(map(str, values))}}}>()"


@pytest.mark.parametrize(
    "text",
    [
        "(float[A,B] x, int64[C,D] i) => (y) { y = GatherElements<axis=-1>(x, i) }",
        f"(float[A,2] x) => (y) {{ {ints('i', [1, 2], 2, -5)} y = GatherElements(x, i) }}",
        "(float[A,B,C] x, int64[D,2] i) => (y) { y = GatherND(x, i) }",
        "(float[A,B,C] x, int64[A,D,1] i) => (y) { y = GatherND<batch_dims=1>(x, i) }",
        "(float[A,B] x, int64[C,1] i) => (y) { y = GatherND<batch_dims=1>(x, i) }",
        f"(float[A,B] x) => (y) {{ {ints('i', [2, 2], 0, 4, -2, 1)} y = GatherND(x, i) }}",
        "(float[A,B,C] x, int32[D,2] i) => (y) { y = com.microsoft.GatherND(x, i) }",
        "(float[A,B] x, int64[C,D] i, float[C,E] u) => (y) { y = ScatterElements<axis=1>(x, i, u) }",
        "(float[A,B] x, int64[C,1] i, float[D,E] u) => (y) { y = ScatterND(x, i, u) }",
        f"(float[A,B] x, float[1] u) => (y) {{ {ints('i', [1, 2], 2, -2)} y = ScatterND(x, i, u) }}",
        "(float[A,B,2] x, int64[C] n) => (y) { y = ReverseSequence(x, n) }",
        f"(float[A,B] x) => (y) {{ {ints('n', [2], 3, 1)} y = ReverseSequence<batch_axis=0, time_axis=1>(x, n) }}",
    ],
)
def test_shapes_and_refusals(text):
    agrees(text)


@pytest.mark.parametrize("call", ["GatherElements(x, i)", "GatherND(x, i)", "ScatterElements(x, i, u)"])
def test_an_empty_axis_has_no_index(call):
    sizes = [{"A": length, "N": count} for length in (0, 2) for count in (0, 3)]
    agrees(f"(float[A,1] x, int64[N,1] i, float[N,1] u) => (y) {{ y = {call} }}", sizes)


def test_empty_slices_need_no_valid_index():
    agrees("(float[A,B] x, int64[3,1] i) => (y) { y = GatherND(x, i) }", [{"A": 0, "B": 0}])


def test_scatter_before_opset_11():
    agrees("(float[A,B] x, int64[C,D] i, float[C,D] u) => (y) { y = Scatter(x, i, u) }", opset=9)


@pytest.mark.parametrize("mode", ["linear", "circular"])
def test_a_cache_update_must_fit(mode):
    update = f'y = TensorScatter<mode="{mode}">(x, u, at)'
    agrees(f"(float[2,T,C] x, float[2,S,C] u) => (y) {{ {ints('at', [2], 0, 2)} {update} }}", opset=24)


@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        (f"{ints('i', [2], -1, 0)} t = GatherElements(s, i)", "C A"),
        (f"{ints('i', [2, 1], 1, 1)} t = GatherND(s, i)", "B B"),
        (f"{ints('i', [1], -2)} {ints('u', [1], 7)} t = ScatterElements(s, i, u)", "A 7 C"),
        (f'{ints("i", [2], 0, 0)} {ints("u", [2], 2, 3)} t = ScatterElements<reduction="mul">(s, i, u)', "6*A B C"),
        (f"{ints('i', [1, 1], 2)} {ints('u', [1], 4)} t = ScatterND(s, i, u)", "A B 4"),
        (f'{ints("i", [1, 1], 0)} {ints("u", [1], 4)} t = ScatterND<reduction="add">(s, i, u)', "A+4 B C"),
    ],
)
def test_shapes_can_be_edited(edit, expected):
    analysis = agrees(f"(float[A,B,C] x) => (y) {{ {SHAPE} {edit} y = ConstantOfShape(t) }}")
    assert list(map(str, analysis.shape("y"))) == expected.split()


def test_values_follow_batches_and_slices():
    data, indices = ints("d", [2, 2, 2], *range(8)), ints("i", [2, 1], 1, 0)
    analysis = agrees(f"(float[N] x) => (y) {{ {data} {indices} y = GatherND<batch_dims=1>(d, i) }}")
    assert analysis.inner.fact("y").values == (2, 3, 4, 5)


def test_a_mean_does_not_pass_for_a_plain_write():
    constants = f"{ints('d', [2], 1, 9)} {ints('i', [1], 0)} {ints('u', [1], 5)}"
    text = f'(float[N] x) => (y) {{ {constants} y = ScatterElements<reduction="mean">(d, i, u) }}'
    assert sw.analyze(model(text, 29)).inner.fact("y").values == (None, 9)


def test_a_gather_reads_only_what_it_takes():
    analysis = sw.analyze(model("(float[1000,8] x, int64[5,1] i) => (y) { y = GatherND(x, i) }"))
    assert (analysis.flops, analysis.traffic) == (0, 5 * 8 + 2 * 5 * 8 * 4)


@pytest.mark.parametrize(("reduction", "flops"), [("none", 0), ("add", 5 * 8)])
def test_only_a_reducing_scatter_is_arithmetic(reduction, flops):
    text = f'(float[9,8] x, int64[5,1] i, float[5,8] u) => (y) {{ y = ScatterND<reduction="{reduction}">(x, i, u) }}'
    assert sw.analyze(model(text)).flops == flops


def test_torch_embedding():
    analysis = sw.analyze(model("(float[9,4] w, int64[2,3] i) => (y) { y = com.microsoft.TorchEmbedding(w, i) }"))
    assert analysis.shape("y") == (2, 3, 4)
