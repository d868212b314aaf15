import onnx
import pytest

from shapewise.rewrite.engine import registry

from support.cli import DECODER, refusal, run, run_json, saved

SCALED = """(float[batch,seq,d_head] q, float[batch,d_head,seq] k) => (float[batch,seq,seq] y)
<float[1] a = {0.125}, float[1] b = {3}> { l = Mul(q, a) r = Mul(k, b) y = MatMul(l, r) }"""
PLUGIN = """
import shapewise as sw

@sw.rewrite_rule("NoRelu", "Relu")
def no_relu(edit, node):
    "Drop a Relu."
    return node.inputs[0]
"""


@pytest.fixture
def scaled(tmp_path):
    return saved(tmp_path, SCALED)


@pytest.fixture
def plugin(tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "REGISTERED", {rule.name: rule for rule in registry.all_rules()})
    (path := tmp_path / "rules.py").write_text(PLUGIN)
    return path


def test_the_report_has_formulas_and_numbers(scaled, tmp_path):
    words = ("optimize", scaled, "-o", tmp_path / "out.onnx", "--rules=MulMulMatMul", "--at", "batch=2 seq=8,d_head=64")
    report = run_json(*words)
    assert report["applied"] == {"MulMulMatMul": 1}
    assert (report["saved"]["flops"], report["saved"]["nodes"]) == ("2*batch*d_head*seq-batch*seq*seq", 1)
    assert report["at"]["saved"]["flops"] == 2 * 2 * 64 * 8 - 2 * 8 * 8
    (flops,) = (line for line in run(*words).lines if line.startswith("FLOPs"))
    assert flops.endswith("1.92 k B·S·(2·D-S)")
    assert any(line.endswith("1.92 k 2*batch*d_head*seq-batch*seq*seq") for line in run(*words, "--all").lines)
    assert onnx.load(tmp_path / "out.onnx").graph.input == onnx.load(scaled).graph.input


def test_a_skipped_rule_is_reported_with_its_reason(scaled):
    result = run("optimize", scaled, "--rules", "default-MatMulScales")
    assert "MulMulMatMul it costs more at some sizes" in result.lines
    assert "wrote nothing" in result.err


@pytest.mark.parametrize("words", [["--fix", "batch=2", "seq", "=", "1_024"], ["--fix=seq=1024", "--fix", "batch=2"]])
def test_fix_freezes_and_before_is_at_those_sizes(scaled, words):
    report = run_json("optimize", *words, scaled, "-o", scaled, "--at", "batch=2,d_head=1")
    assert (report["symbols"], report["sizes"]) == (["d_head"], {"d_head": 1})
    assert report["before"]["flops"] == f"{2 * 2 * 1024 + 2 * 2 * 1024 * 1024}*d_head"
    assert run_json(scaled)["outputs"][0]["shape"] == [2, 1024, 1024]


def test_a_difference_writes_nothing(tmp_path, plugin):
    (out := tmp_path / "out.onnx").write_text("precious")
    words = ("optimize", DECODER, "-o", out, "--plugin", plugin, "--rules", "default+NoRelu", "--verify")
    assert "output 'logits' differs" in refusal(*words, status=1)
    assert out.read_text() == "precious"


def test_values_reach_the_verification(tmp_path):
    path = saved(tmp_path, "(float[6] x, int64[2] s) => (y) { i = Identity(x) y = Reshape(i, s) }")
    assert "cannot verify" in refusal("optimize", path, "--verify")
    assert run_json("optimize", path, "--verify", "--value", "s=2,3")["verification"]["runs"] == [{}]


def test_the_rules_are_listed(plugin):
    assert "NoRelu Drop a Relu. Only when named." in run("optimize", "--list", "--plugin", plugin).lines
    assert [rule["name"] for rule in run_json("optimize", "--list", "--rules", "Cast")["rules"]] == ["Cast"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--rules", "Casst"], "did you mean 'Cast'"),
        (["--opset", "9"], "not lowered"),
        (["--fix", "bach=1"], "unknown symbol 'bach'"),
        (["--fix", "batch"], "expected --fix SYMBOL=SIZE"),
        (["--fix", "batch=1", "--at", "batch=2"], "fixed to 1"),
        (["-o", ""], "name of a file"),
    ],
)
def test_bad_usage_is_refused(scaled, words, message):
    assert message in refusal("optimize", scaled, *words)


def test_a_model_is_needed():
    assert "MODEL" in refusal("optimize")
