import pytest

from shapewise.units import amount, in_bytes

from support.cli import DECODER, run, run_json, saved

# Two layers of four 32x32 and two 32x64 products, a 32x256 head, and two attention products a layer.
MACS = "128*batch*past*seq+24576*batch*seq+128*batch*seq*seq"
SHORT_MACS = "B·S·(128·(P+S) + 24.6 k)"
WITH_A_GAP = "(float[n,4] x, float[4,4] w) => (y, z) { y = MatMul(x, w) [odd] z = local.Mystery(y) }"


def test_free_symbols_give_formulas_and_say_how_operators_are_ranked():
    status, out, err = result = run(DECODER)
    assert (status, err) == (0, "")
    assert {"input_ids int64[batch,seq]", "logits float[batch,seq,256]"} <= set(result.lines)
    assert f"MACs 23.1 M {SHORT_MACS}" in result.lines  # 256 * (128*512 + 24576)
    assert "where B = batch, S = seq, P = past" in result.lines
    assert "past+seq <= 512 /embed/positions/Gather" in result.lines
    assert "at load 32.0 KiB more, made from them once" in result.lines  # the tied 256x32 table, transposed
    assert "sample sizes batch=1, seq=256, past=256" in out


def test_sizes_give_numbers_beside_the_formulas():
    result = run(DECODER, "--at", "batch=1,seq=128,past=0", columns=120)
    assert f"MACs 5.24 M {SHORT_MACS}" in result.lines  # 24576*128 + 128*128*128
    assert "sample" not in result.out


def test_json_has_integers_or_whole_formulas():
    free, sized = run_json(DECODER), run_json(DECODER, "--at", "batch=2,seq=3,past=5")
    assert (free["symbols"], free["macs"]) == (["batch", "seq", "past"], MACS)
    assert free["outputs"][0] == {"name": "logits", "dtype": "float", "shape": ["batch", "seq", 256]}
    assert {"condition": "past+seq <= 512", "node": "/embed/positions/Gather", "branch": None} in free["requirements"]
    assert (sized["symbols"], sized["macs"]) == ([], 2 * 3 * (24576 + 128 * (5 + 3)))


@pytest.mark.parametrize("columns", [80, 100, 120])
@pytest.mark.parametrize("words", [(), ("cost", "--by", "module"), ("--at", "batch=1,seq=9,past=2")])
def test_lines_fit_the_terminal(words, columns):
    lines = run(*words, DECODER, columns=columns).out.splitlines()
    assert 0 < max(map(len, lines)) <= columns
    assert not any(line.endswith(" ") for line in lines)


def test_repeated_inputs_fold_into_one_line(tmp_path):
    cache = ", ".join(f'float[b,n] "v2.past.{n}.{part}"' for n in range(30) for part in ("key", "value"))
    path = saved(tmp_path, f"(float[b,n] x, {cache}) => (y) {{ y = Relu(x) }}")
    assert run(path).lines[3:5] == ["x float[b,n]", "v2.past.N.{key,value} (60) float[b,n]"]
    assert len(run_json(path)["inputs"]) == 61


def test_a_long_formula_keeps_its_heaviest_terms(tmp_path):
    inputs = ", ".join(f"float[number_{n},{n}] x{n}" for n in range(2, 30))
    nodes = " ".join(f"y{n} = Add(x{n}, x{n})" for n in range(2, 30))
    path = saved(tmp_path, f"({inputs}) => (y2) {{ {nodes} }}")
    assert {"FLOPs 434 29·B28 + ...", "where B28 = number_29 (axis 0 of x29)"} <= set(
        run(path).lines
    )  # 2 + 3 + ... + 29
    assert set(run_json(path)["flops"].split("+")) == {f"{n}*number_{n}" for n in range(2, 30)}


def test_a_gap_makes_each_figure_a_lower_bound(tmp_path):
    path = saved(tmp_path, WITH_A_GAP)
    assert "MACs at least 16 16·n" in run(path).lines
    assert "MACs at least 48 16·n" in run(path, "--at", "n=3").lines
    for result in run(path), run("cost", path):
        assert "Gaps 1 node not understood" in result.lines and "unknown_" not in result.out
    assert [(gap["node"], gap["op_type"]) for gap in run_json(path)["gaps"]] == [("odd", "Mystery")]


def test_findings_are_counted_and_the_first_few_shown(tmp_path):
    outputs = ", ".join(f"float[7] y{n}" for n in range(5))
    path = saved(tmp_path, f"(float[3] x) => ({outputs}) {{ {' '.join(f'y{n} = Relu(x)' for n in range(5))} }}")
    lines = run(path).lines
    assert lines[-5:-3] == ["Conflicts 5", "y0 is declared as float[7], but is float[3]"]
    assert lines[-1] == "and 2 more, which summary --all shows"


def test_sample_sizes_meet_the_requirements():
    assert "sample sizes batch=1, seq=112" in run(DECODER, "--at", "past=400").out  # past+seq <= 512


def test_a_model_without_nodes(tmp_path):
    path = saved(tmp_path, "(float[n] x) => (float[n] x) {}")
    assert "FLOPs 0" in run(path).lines
    assert run("cost", path, "--by", "module").lines[-1].startswith("Total 0")


@pytest.mark.parametrize(
    ("unit", "number", "text"),
    [
        (amount, 999, "999"),
        (amount, 4_089_184_256, "4.09 G"),
        (amount, 999_600, "1.00 M"),
        (amount, 99_960, "100 k"),
        (amount, 10**400, "1.00e+400"),
        (in_bytes, 1023, "1023 B"),
        (in_bytes, 3 << 29, "1.50 GiB"),
    ],
)
def test_units(unit, number, text):
    assert unit(number) == text


def test_an_axis_that_broadcasts_with_the_batch_is_tried_at_1(tmp_path):
    text = "(float[n, t] x, float[2, m, 1] state) => (y, z) { y = Add(x, state)  z = Relu(x) }"
    assert "at sample sizes n=1, t=256, m=1" in run(saved(tmp_path, text)).out
