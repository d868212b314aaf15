import onnx
import pytest

from shapewise.dims import parse

from support.cli import DECODER, refusal, run, run_json, saved

AT = ("--at", "batch=1,seq=10,past=0")


@pytest.mark.parametrize("by", ["op", "module", "node"])
@pytest.mark.parametrize("words", [(), AT, ("--top", "2")])
def test_rows_add_up_to_the_total(by, words):
    cost = run_json("cost", DECODER, "--by", by, *words)
    for key in ("macs", "flops", "traffic", "parameters", "weight_bytes"):
        assert sum(parse(str(row[key])) for row in cost["rows"]) == parse(str(cost[key]))


def test_weights_that_no_node_reads_still_add_up(tmp_path):
    path = saved(tmp_path, "(float[n] x) => (y, w) <float[3] w = {1, 2, 3}> { y = Relu(x) }")
    cost = run_json("cost", path)
    assert sum(row["weight_bytes"] for row in cost["rows"]) == cost["weight_bytes"] == 12


def test_modules_open_until_none_dominates():
    def macs(*words):
        return {row["name"]: row["macs"] for row in run_json("cost", DECODER, "--by", "module", *AT, *words)["rows"]}

    attention, mlp = 10 * (4 * 32 * 32 + 2 * 32 * 10), 10 * 2 * 32 * 64
    assert macs()["layers.0"] == attention + mlp
    assert macs("--depth", "1")["layers"] == 2 * (attention + mlp)
    assert macs("--depth", "3")["layers.1.mlp"] == mlp


def test_nodes_are_ranked_and_the_rest_share_a_row():
    lines = run("cost", DECODER, "--by", "node", *AT).lines
    assert lines[4].startswith("/head/MatMul MatMul") and "81.9 k" in lines[4]  # 10*32*256
    assert lines[-3].startswith("(49 others)") and lines[-1] == "--all shows all 69 rows"
    everything = run("cost", DECODER, "--by", "node", "--all").lines
    assert {node.name for node in onnx.load(DECODER).graph.node} <= {line.split(" ")[0] for line in everything}


def test_another_figure_can_rank():
    first = run_json("cost", DECODER, "--by", "node", "--sort", "parameters")["rows"][0]
    assert (first["op_type"], first["module"], first["parameters"]) == ("Gather", "embed.positions", 512 * 32)


@pytest.mark.parametrize(
    ("words", "message"),
    [("--top 0", "at least 1"), ("--by layer", "module"), ("--depth 2", "--by module"), ("--top 2 --all", "--top")],
)
def test_bad_options(words, message):
    assert message in refusal("cost", DECODER, *words.split())
