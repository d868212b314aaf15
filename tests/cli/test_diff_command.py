import json

import numpy as np
import onnx
import pytest

from support.cli import DECODER, refusal, run, run_json, saved
from support.models import model


def dense(columns, rows="n"):
    """rows*4*columns MACs."""
    weight = ", ".join(["1"] * 4 * columns)
    return f"(float[{rows}, 4] x) => (y) <float[4, {columns}] w = {{{weight}}}> {{ y = MatMul(x, w) }}"


def relu(inputs):
    return f"({inputs}) => (y) {{ y = Relu(x) }}"


SQUARE = "(float[n, 4] x) => (y) { t = Transpose(x)  y = MatMul(x, t) }"  # 4*n*n MACs
OPAQUE = "(float[n, 4] x) => (float[n, 4] y) { t = local.Mystery(x)  y = Relu(x) }"
SPARSE = "(float[n] x) => (y) { at = NonZero(x)  y = Neg(at) }"


@pytest.fixture
def diff(tmp_path):
    return lambda before, after: ("diff", saved(tmp_path, before, "a.onnx"), saved(tmp_path, after, "b.onnx"))


def test_a_model_does_not_differ_from_itself():
    result = run("diff", DECODER, DECODER, "--fail-above", "0%")
    assert result.status == 0
    assert {"Interface no change", "Requirements no change", "Operators no change", "Passed"} <= set(result.lines)


def test_figures_come_as_formulas_and_at_sizes(diff):
    words = (*diff(dense(20), dense(21)), "--at", "n=10")
    found = run_json(*words)
    assert [found[stage]["macs"] for stage in ("before", "after", "change")] == ["80*n", "84*n", "4*n"]
    assert [found["at"][stage]["peak_memory"] for stage in ("before", "after")] == [160 + 800, 160 + 840]
    assert {"MACs 800 840 +40 +5.0%", "Weights 320 B 336 B +16 B +5.0%", "change 4·n"} <= set(run(*words).lines)


def test_interface_requirements_and_operators(diff):
    before = "(float[n] x, float[m] old) => (y, z) { y = Relu(x)  z = Neg(x) }"
    after = "(double[n] x, double[k] new) => (z, y) { y = Sum(x, x)  z = MatMul(x, new) }"
    found = run_json(*diff(before, after))
    assert found["inputs"] == [
        {"name": "x", "before": "float[n]", "after": "double[n]"},
        {"name": "old", "before": "float[m]", "after": None},
        {"name": "new", "before": None, "after": "double[k]"},
    ]
    assert found["reordered"] == ["outputs"]
    assert found["requirements"]["removed"] == [] and found["requirements"]["added"] in (["k == n"], ["n == k"])
    assert {each["name"]: each["after"] - each["before"] for each in found["operators"]} == {
        "Relu": -1,
        "Neg": -1,
        "Sum": 1,
        "MatMul": 1,
    }
    assert run_json(*diff(dense(1), OPAQUE))["opsets"] == [{"name": "local", "before": None, "after": 1}]


@pytest.mark.parametrize("sizes", [("--at", "n=3"), ("--at", "rows=3"), ("--input", "x=3x4"), ("--at", "n=3,rows=3")])
def test_symbols_on_the_same_axes_are_matched(diff, sizes):
    words = (*diff(dense(2), dense(2, "rows")), *sizes)
    found = run_json(*words)
    assert (found["renamed"]["after"], found["inputs"], found["change"]["macs"]) == ({"rows": "n"}, [], 0)
    assert found["at"]["after"]["macs"] == 3 * 4 * 2
    assert "after rows is n on the same input axes" in run(*words).lines


def test_axes_count_for_more_than_names(diff):
    before, after = (f"(float[{axes}] x) => (y) {{ y = Transpose(x) }}" for axes in ("n, m", "m, n"))
    found = run_json(*diff(before, after), "--input", "x=[n,5]")
    assert found["renamed"]["after"] == {"m": "n", "n": "m"} and found["outputs"] == []
    assert found["sizes"] == {"before": {"m": 5}, "after": {"m": 5}}


def test_a_name_that_stands_for_another_axis_is_kept_apart(diff):
    after = "(float[k] x, float[n] z) => (y) { y = Relu(z) }"
    words = diff(relu("float[n] x"), after)
    assert run_json(*words)["after"]["flops"] == "n_after"
    assert run(*words, "--ignore-interface", "--fail-above", "flops=0").status == 2


def test_unnamed_axes_take_the_other_models_name(diff):
    before, after = (f"(float[{n}] x, float[{n}] z) => (y) {{ y = Add(x, z) }}" for n in "n?")
    assert run_json(*diff(before, after))["after"]["flops"] == "n"
    assert run_json(*diff(before, after), "--at", "n=0")["at"]["after"]["flops"] == 0


def test_a_size_applies_to_the_model_that_has_it(diff):
    words = diff(relu("float[n] x"), "(float[n] z, float[k] extra) => (y) { y = Concat<axis = 0>(z, extra) }")
    assert run_json(*words, "--input", "x=3", "--at", "k=2")["sizes"] == {"before": {"n": 3}, "after": {"n": 3, "k": 2}}
    assert run_json(*words, "--at", "k=2*n")["at"]["after"]["peak_memory"] == "24*n"
    assert "unknown symbol 'q': the symbols are n, k" in refusal(*words, "--at", "q=1")
    assert "unknown input 'q': the inputs are x, z, extra" in refusal(*words, "--input", "q=1")
    assert "only the other model has" in refusal(*words, "--at", "n=k")


def test_refusals_name_their_cause(diff):
    assert "given twice" in refusal(*diff(dense(2), dense(2, "rows")), "--at", "n=1,rows=2")
    assert "b.onnx (after)" in refusal(*diff(dense(2), dense(2, 8)), "--input", "x=3x4", status=1)


@pytest.mark.parametrize(
    ("limit", "status"),
    [
        (["5%"], 0),
        (["5"], 0),
        (["5", "%"], 0),
        (["5 %"], 0),
        (["4.999%"], 1),
        (["0.5%"], 1),
        (["peak_memory=4.2%"], 0),  # 100/96
        (["peak_memory=4.1%"], 1),
        (["5%,weights=1%"], 1),
        (["nodes=0"], 0),
    ],
)
@pytest.mark.parametrize("sizes", [(), ("--at", "n=7")])
def test_the_limit_is_exact(diff, limit, status, sizes):
    command, *models = diff(dense(20), dense(21))
    assert run(command, *sizes, "--ignore-interface", "--fail-above", *limit, *models).status == status


@pytest.mark.parametrize("limit", ["", "five", "nan", "=5", "flops=", "5%%", "1,5", "speed=5", "flops=-1"])
def test_a_senseless_limit_is_refused(limit):
    assert "does not exist" not in refusal("diff", "none.onnx", "none.onnx", f"--fail-above={limit}")


def test_growth_that_depends_on_the_sizes_asks_for_them(diff):
    words = (*diff(dense(20), SQUARE), "--ignore-interface", "--fail-above", "macs=5%")
    result = run(*words, "--json")
    assert (result.status, json.loads(result.out)["passed"]) == (2, None) and "give n with --at" in result.err
    assert [run(*words, "--at", f"n={n}").status for n in (21, 22)] == [0, 1]


def test_growth_from_nothing_fails(diff):
    assert run(*diff(relu("float[n, 4] x"), dense(1)), "--ignore-interface", "--fail-above", "macs=1000").status == 1


@pytest.mark.parametrize("models", [(OPAQUE, OPAQUE.replace("Relu", "Neg")), (dense(20), OPAQUE), (OPAQUE, dense(20))])
def test_an_unknown_cost_never_passes(diff, models):
    result = run(*diff(*models), "--ignore-interface", "--at", "n=2", "--fail-above", "flops=5")
    assert result.status == 2 and "is not known" in result.err


def test_the_known_part_of_a_cost_can_fail(diff):
    assert run(*diff("(float[n, 4] x) => (y) { y = Identity(x) }", OPAQUE), "--fail-above", "flops=5").status == 1


def test_sizes_from_the_data_are_not_taken_to_be_equal(diff):
    words = (*diff(SPARSE, SPARSE.replace("Neg", "Abs")), "--fail-above", "peak_memory=5", "--at", "n=100")
    (unknown,) = json.loads(run(*words, "--json").out)["limits"][0]["needs"]
    assert run(*words).status == 2
    assert run(*words, "--at", f"{unknown}=10").status == 0


@pytest.mark.parametrize("text", [OPAQUE, SPARSE])
def test_an_unchanged_model_passes_whatever_is_unknown(diff, text):
    assert run_json(*diff(text, text), "--fail-above", "0%")["passed"] is True


def test_other_weights_make_another_model(tmp_path):
    def written(folder, threshold):
        proto = model("(float[n] x) => (y) { above = Greater(x, w)  y = NonZero(above) }")
        proto.graph.initializer.append(onnx.numpy_helper.from_array(np.float32([threshold]), "w"))
        (tmp_path / folder).mkdir()
        onnx.save(
            proto, path := tmp_path / folder / "m.onnx", save_as_external_data=True, location="w", size_threshold=0
        )
        return path

    first, same, other = written("a", 1), written("b", 1), written("c", 2)
    assert [run("diff", first, each, "--fail-above", "5%").status for each in (same, other)] == [0, 2]


@pytest.mark.parametrize("limit", ["5,5%", "flops=0,5%"])
def test_a_decimal_comma_is_not_read_as_two_limits(limit):
    assert "decimal point" in refusal("diff", DECODER, DECODER, "--fail-above", limit)


@pytest.mark.parametrize("text", ["flops=5%;macs=3%", "flops=5% macs=3%", "flops=5, macs=3"])
def test_limits_as_people_list_them(diff, text):
    limits = run_json(*diff(SQUARE, SQUARE), "--fail-above", text)["limits"]
    assert [(each["figure"], each["limit"]) for each in limits] == [("flops", 5), ("macs", 3)]
