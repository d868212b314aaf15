"""Drawings, CSV and the notebook's table."""

import csv
import re
import shutil
import subprocess
from xml.etree import ElementTree

import onnx
import pytest

import shapewise as sw

from support.cli import DECODER, refusal, run, saved
from support.models import model

BRANCH = """(float[n, 2] x, bool c) => (y) <float[2] w = {1, 2}> {
    sum = Add(x, w)
    y = If(c) <then_branch = a () => (t) { t = Relu(sum) }, else_branch = b () => (e) { e = Neg(x) }> }"""
ODD = '"]; <img src=x> \\N &amp; `$$a$$` *b* #35; %% |\\'


def named(folder, *names):
    """A chain of Relu nodes with these names."""
    nodes = " ".join(f"t{at + 1} = Relu(t{at})" for at in range(len(names)))
    chain = model(f"(float[3] t0) => (t{len(names)}) {{ {nodes} }}")
    for node, name in zip(chain.graph.node, names):
        node.name = name
    onnx.save(chain, folder / "named.onnx")
    return folder / "named.onnx"


@pytest.mark.parametrize(
    ("language", "box", "arrow"),
    [
        ("dot", r'(n\d+) \[label="(\w+)', r'(n\d+) -> (n\d+) \[label=" ?(.*?)"'),
        ("mermaid", r'(n\d+)\(?\["(\w+)', r'(n\d+) -\.?->(?=(?:\|".*"\|)? (n\d+))(?:\|"(.*)"\|)?'),
    ],
)
def test_arrows_carry_shapes_into_subgraphs(tmp_path, language, box, arrow):
    text = run("show", saved(tmp_path, BRANCH), "--format", language, "--at", "n=5").out
    titles = dict(re.findall(box, text))
    shaped = ["x Add", "Add Relu", "x Neg", "Relu t", "Neg e", "If y"]
    assert {f"{titles[source]} {titles[target]}": label for source, target, label in re.findall(arrow, text)} == {
        **dict.fromkeys(shaped, "float[5,2]"),
        "c If": "bool",
        "t If": "",
        "e If": "",
    }
    assert text.count("subgraph ") == 2 and "float[2]" in text


def test_graphviz_shows_names_as_they_are(tmp_path):
    text = run("show", named(tmp_path, ODD), "--format", "dot").out
    assert r'"Relu\n\"]; <img src=x> \\N &amp;amp; `$$a$$` *b* #35; %% |\\"' in text
    if not shutil.which("dot"):
        pytest.skip("Graphviz is not installed")
    svg = subprocess.run(["dot", "-Tsvg"], input=text, capture_output=True, text=True, check=True).stdout
    assert ODD in [each.text for each in ElementTree.fromstring(svg).findall(".//{*}text")]


def test_mermaid_gets_signs_as_character_codes(tmp_path):
    label = re.search(r'\["Relu<br>(.*)"\]\n', run("show", named(tmp_path, ODD), "--format", "mermaid").out)[1]
    assert not set(re.sub(r"#\d+;", "", label)) & set('"<>\\&`$*#%|;')
    assert re.sub(r"#(\d+);", lambda code: chr(int(code[1])), label) == ODD.replace("$$", "$\u2060$")


def test_a_broken_graph_can_be_drawn(tmp_path):
    path = saved(tmp_path, "(float[2] x) => (y) { y = Add(x, lost) }")
    result = run("show", path, "--format", "dot")
    assert result.status == 0 and r"lost\n(not defined)" in result.out and "warning" in result.err
    assert "lost" in refusal("show", path, "--format", "dot", "--shapes")


@pytest.mark.parametrize("words", [("show", "--format", "dot"), ("cost", "--csv")])
def test_there_is_one_format_at_a_time(words):
    assert "--json" in refusal(*words, DECODER, "--json")


def test_no_cell_is_a_formula(tmp_path):
    names = ["=1+1", "+1", "-1", "@SUM(A1)", " =1", "\uff1d1", "\t=1", "\r=1", 'a,"b";=1\n=2', "plain"]
    text = run("cost", named(tmp_path, *names), "--by", "node", "--csv").out
    header, *rows = csv.reader(text.splitlines(), quoting=csv.QUOTE_NONNUMERIC)
    assert header == ["name", "op_type", "module", "count", "macs", "flops", "traffic", "parameters", "weight_bytes"]
    assert [row[0] for row in rows] == [*(f"'{n}" for n in names[:6]), r"\t=1", r"\r=1", r'a,"b";=1\n=2', "plain"]
    assert rows[-1][3:] == [1, 0, 3, 24, 0, 0]


def test_csv_has_every_row_and_whole_formulas(tmp_path):
    assert len(run("cost", DECODER, "--by", "node", "--csv").lines) == 1 + 69
    path = saved(tmp_path, "(float[n] x) => (y) { y = Relu(x) }")
    assert run("cost", path, "--csv").lines[1] == '"Relu",1,0,"n","8*n",0,0'


def test_a_notebook_gets_an_escaped_table():
    odd = model("(float[n] x) => (y) { t = Relu(x)  y = local.Mystery(t) }")
    odd.graph.name = odd.graph.node[1].name = odd.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "<img>&"
    table = ElementTree.fromstring(sw.analyze(odd).at({"<img>&": 1000})._repr_html_())
    rows = [["".join(cell.itertext()) for cell in row] for row in table.iter("tr")]
    assert table.find("caption").text == "<img>&" and table.find(".//img") is None
    assert ["inputs", "x", "float[1000]"] in rows and ["FLOPs", "at least 1.00 k"] in rows
    assert any(row[0] == "gaps" and row[1].startswith("<img>& (Mystery)") for row in rows)
