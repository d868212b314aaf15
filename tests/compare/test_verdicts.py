"""Whether `compare` passes two models, and what it makes of their inputs and outputs."""

import json
import pickle

import numpy as np
import pytest

import shapewise as sw
from shapewise.results.compare.sides import OnnxSide
from shapewise.runtime import session

from support.cli import DECODER, refusal, run, run_json, saved
from support.models import model
from support.shared import ROOT

SINE = "(float[n,4] x) => (y) { a = Sin(x) y = Exp(a) }"
NEAR = "(float[n,4] x) => (y) <float k = {1.001}> { s = Sin(x) a = Mul(s, k) y = Exp(a) }"
TWO = "(float[n,4] x, int64[n] i) => (y, z) { y = Gather(x, i) z = Cos(x) }"


def compared(a, b, **options):
    return sw.compare(model(a), model(b), **options)


def test_a_decoder_equals_its_optimised_forms():
    masked = ROOT / "examples" / "masked_decoder.onnx"
    result = sw.compare(masked, sw.optimize(masked, target="onnxruntime", shared_cache=True))
    assert result.passed and result.first_difference is None and len(result.runs) > 3


def test_the_tolerance_is_the_types_or_the_users():
    assert not compared(SINE, NEAR).passed and compared(SINE, NEAR, tolerance=1e-2).passed
    half = SINE.replace("float", "float16")
    assert compared(SINE, half).passed and compared(half, SINE).passed
    assert compared(SINE, half, tolerance=1e-6).first_difference.tensor == "a"
    assert compared(SINE, half.replace("Exp", "Abs")).first_difference.tensor == "y"


def test_renamed_inputs_and_outputs_are_paired():
    other = "(int32[k] j, float[k,4] u) => (c, g) { g = Gather(u, j) c = Cos(u) }"
    result = compared(TWO, other, inputs={"u": np.eye(4), "i": np.arange(4)})
    assert result.passed and [(each.a, each.b) for each in result.outputs] == [("y", "g"), ("z", "c")]
    assert result.made_up == [] and "x is u, i is j" in result.notes[0]
    assert compared(TWO, other.replace("Cos", "Sin")).first_difference.tensor == "z"


def test_an_output_may_be_added_but_not_lost():
    fewer = TWO.replace("(y, z)", "(y)")
    assert compared(fewer, TWO).passed
    found = compared(TWO, fewer).first_difference
    assert (found.tensor, found.b, found.difference) == ("z", None, "is only in A")


def test_an_output_of_another_shape_differs():
    found = compared(SINE, SINE.replace("y = Exp(a)", "e = Exp(a) y = Flatten<axis = 0>(e)"), at={"n": 2})
    assert found.first_difference.difference == "is float32[1, 8] instead of float32[2, 4]"


def test_an_input_that_only_one_model_has_gets_its_usual_value():
    stored = "<float[3,2] table = {1, 2, 3, 4, 5, 6}, int64 zero = {0}>"
    plain = f"(float[b,s,2] x) => (y) {stored} {{ e = Gather(table, zero) y = Add(x, e) }}"
    typed = plain.replace("x) =>", "x, int64[b,s] token_type_ids) =>").replace("table, zero", "table, token_type_ids")
    assert compared(plain, typed).passed and compared(typed, plain).notes == ["Only A takes token_type_ids."]
    assert not compared(plain, typed, inputs={"x": np.ones((1, 1, 2)), "token_type_ids": np.array([[2]])}).passed


def test_each_model_gets_the_values_in_its_own_type():
    whole = "(int64[n,4] x) => (y) { f = Cast<to = 1>(x) a = Sin(f) y = Exp(a) }"
    assert compared(SINE, whole).passed and compared(whole, SINE).passed
    scaled = "(float[n] x, float[1] w) => (y) <float[1] w = {%s}> { y = Mul(x, w) }"
    assert not compared(scaled % 2, scaled % 3).passed
    assert compared(scaled % 2, scaled % 3, inputs={"w": np.ones(1)}).passed


def test_padding_that_a_model_says_it_skips_is_not_compared():
    text = "(float[b,s,2] x, int64[b,s] attention_mask) => (y) <int64[1] last = {2}> { %s }"
    real = "f = Cast<to = 1>(attention_mask) m = Unsqueeze(f, last)"
    a = model(text % f"{real} k = Mul(x, m) y = Cos(k)")
    b, wrong = (model(text % f"{real} k = {op}(x) y = Mul(k, m)") for op in ("Cos", "Sin"))
    assert not sw.compare(a, b).passed
    for each in b, wrong:
        each.metadata_props.add(key="shapewise.skip_padding", value="y")
    assert sw.compare(a, b).passed and not sw.compare(a, wrong).passed


def test_a_difference_that_onnxruntimes_optimisations_make_counts(monkeypatch):
    def run_badly(self, feeds):
        return {name: x + (self.letter == letter) for name, x in run_well(self, feeds).items()}

    run_well = OnnxSide.run
    monkeypatch.setattr(OnnxSide, "run", run_badly)
    for letter in "AB":  # noqa: B007
        result = compared(SINE, SINE)
        assert result.first_difference.tensor == "y" and "optimisations off" in result.notes[0]


def test_a_size_that_one_model_fixes_holds_for_both():
    fixed = SINE.replace("[n,", "[9,")
    assert {each["n"] for each in compared(SINE, fixed).runs} == {9} and compared(fixed, SINE).passed
    assert compared(SINE, SINE.replace("[n,", "[m,"), at={"m": 5}).runs[0] == {"n": 5}
    assert compared(SINE, fixed, inputs={"x": np.ones((2, 4))}).refusal.model == "B"
    assert compared(fixed, SINE, inputs={"x": np.ones((2, 4))}).refusal.model == "A"


def test_sequences_and_strings_can_be_given():
    joined = "(seq(float[2]) s) => (y) { j = ConcatFromSequence<axis = 0>(s) y = Sin(j) }"
    inputs = {"s": [np.ones(2, np.float32), np.zeros(2, np.float32)]}
    assert compared(joined, joined, inputs=inputs).passed
    assert compared(joined, joined.replace("Sin", "Cos"), inputs=inputs).first_difference.tensor == "y"
    text = "(string[n] s, string[n] t) => (y) { a = StringConcat(s, t) y = StringConcat(a, s) }"
    inputs = {"s": np.array(["a", "b"]), "t": np.array(["c", "d"])}
    assert compared(text, text.replace("(s, t)", "(t, s)"), inputs=inputs).first_difference.tensor == "a"


def test_both_models_get_the_same_random_draws(monkeypatch):
    monkeypatch.setattr(session, "_FRAGILE", frozenset())  # a child for each session would take seconds
    noisy = "(float[n,4] x) => (y) { r = RandomNormalLike(x) a = Add(x, r) y = Tanh(a) }"
    assert compared(noisy, noisy).passed
    assert compared(noisy, noisy.replace("Add", "Sub")).first_difference.tensor == "a"


def test_outputs_that_say_nothing_are_no_pass():
    nans = "(float[n] x) => (y) { z = Sub(x, x) y = Div(z, z) }"
    with pytest.raises(sw.UsageError, match="no output holds a finite number"):
        compared(nans, nans)
    dropped = "(float[99] x) => (y) <float p = {0.5}, bool on = {1}> { y = Dropout(x, p, on) }"
    with pytest.raises(sw.UsageError, match="draws y at random"):
        compared(dropped, dropped)


@pytest.mark.parametrize(
    ("b", "options", "message"),
    [
        (TWO, {"inputs": {"xx": np.ones((1, 4))}}, "unknown input 'xx'"),
        (TWO, {"inputs": [np.ones((1, 4))]}, "mappings"),
        (TWO, {"at": {"m": 1}}, "unknown symbol 'm'"),
        (TWO, {"at": {"n": "1..9"}}, "one size"),
        (TWO, {"tolerance": -1}, "tolerance"),
        (TWO, {"inputs": {"x": np.ones((1, 4)), "i": np.array([7])}}, "neither model runs"),
        ("(string[n] x) => (y) { y = Identity(x) }", {}, "in A, and string"),
        ("(float[n,4] x) => (y) { y = Cast<to = 16>(x) }", {}, "output 'y' is bfloat16"),
        ("(string[n] s) => (y) { y = Identity(s) }", {}, "no input in common"),
    ],
)
def test_bad_usage(b, options, message):
    with pytest.raises(sw.UsageError, match=message):
        compared(TWO, b, **options)


def test_the_command(tmp_path):
    a, b = saved(tmp_path, SINE, "a.onnx"), saved(tmp_path, NEAR, "b.onnx")
    np.save(tmp_path / "zeros.npy", np.zeros((2, 4)))
    np.savez(tmp_path / "ones.npz", x=np.ones((3, 4)))
    assert run_json("compare", a, b, "--inputs", tmp_path / "zeros.npy")["runs"] == [{"n": 2}]
    assert run("compare", a, b, "--tolerance", "0.01").lines[-1] == "Passed the outputs agree"
    failed = run("compare", a, b, "--at", "n=7")
    assert (failed.status, failed.lines[0]) == (1, "Compared on made-up inputs at n=7")
    assert failed.lines[-1] == "Failed the models part at a"
    printed = run("compare", a, b, "--inputs", tmp_path / "ones.npz", "--json")
    found = json.loads(printed.out)
    assert (printed.status, found["passed"], found["first_difference"]["tensor"]) == (1, False, "a")
    assert found["first_difference"]["error"] == pytest.approx(0.001 / 2, rel=0.01)


def test_what_the_command_refuses(tmp_path):
    (tmp_path / "inputs.npy").write_bytes(pickle.dumps(np.ones(3)))
    assert "pickles are never read" in refusal("compare", DECODER, DECODER, "--inputs", tmp_path / "inputs.npy")
    assert "does not exist" in refusal("compare", DECODER, tmp_path / "none.onnx")
    assert "required: B" in refusal("compare", DECODER)
    unknown = saved(tmp_path, "(float[n,4] x) => (y) { y = local.Strange(x) }", "b.onnx")
    assert "b.onnx (B): onnxruntime cannot load" in refusal("compare", saved(tmp_path, SINE), unknown)


def test_names_from_a_model_stay_text(tmp_path):
    a, b = model(SINE), model(SINE.replace("Sin", "Cos"))
    for name, each in {"a.onnx": a, "b.onnx": b}.items():
        each.graph.node[0].output[0] = each.graph.node[1].input[0] = "\x1b[2Jgone"
        (tmp_path / name).write_bytes(each.SerializeToString())
    printed = run("compare", tmp_path / "a.onnx", tmp_path / "b.onnx").out
    assert "gone" in printed and "\x1b" not in printed


def test_noise_that_would_hide_a_fault_is_no_pass():
    noisy = "(float[n,64] x) => (y, z) <float k = {%.1f}> { p = Mul(x, k) s = Sin(p) y = Add(s, x) z = Neg(x) }"
    with pytest.raises(sw.UsageError, match="cannot compare: y differs, but this may be rounding"):
        compared(noisy % 1e7, (noisy % 1e7).replace("Sin", "Cos"))
    near = compared(noisy % 5e4, (noisy % 5e4).replace("k = {50000.0}", "k = {50000.004}"))
    assert near.passed and "so noisy" in near.notes[0]


def test_a_coarser_quantiser_is_a_difference():
    text = """(float[n,64] x) => (y) <float s = {0.1}, int8 z = {0}>
    { q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z) }"""
    assert not compared(text, text.replace("0.1", "0.2")).passed


def test_what_a_pass_does_not_show_is_noted():
    text = "(float[n] x) => (y, z) <float k = {50}> { far = Sub(x, k) y = Sqrt(far) z = Cos(x) }"
    assert "y is empty, next to 0 or not finite" in compared(text, text.replace("Sqrt", "Log")).notes[0]
    swapped = "(float[n] x) => (b, a) { a = Sin(x) b = Cos(x) }"
    assert "another order" in compared("(float[n] x) => (y, z) { y = Sin(x) z = Cos(x) }", swapped).notes[0]


def test_an_input_is_not_blamed_for_a_node_that_only_b_has():
    first = compared(
        "(float[n] x) => (y) { y = Relu(x) }", "(float[n] x) => (y) { s = Sin(x) m = Add(x, s) y = Relu(m) }"
    )
    assert first.first_difference.op_type == "Add"
