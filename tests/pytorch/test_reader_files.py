""".pt2 archives, and the commands on them."""

import json
import subprocess
import sys
import zipfile

import pytest

import shapewise as sw

from support.cli import run
from support.programs import export, torch
from support.shared import ROOT


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("programs") / "model.pt2"
    sizes = ({0: 2 * torch.export.Dim("half", max=32)},)
    program = export(lambda m, x: m.layer(x).relu(), (torch.ones(4, 3),), sizes, layer=torch.nn.Linear(3, 5))
    torch.export.save(program, path)
    return path


def rewritten(saved, path, change):
    """A copy in which `change` maps each member's name and bytes to new bytes, or to None."""
    with zipfile.ZipFile(saved) as old, zipfile.ZipFile(path, "w") as new:
        for name in old.namelist():
            if (data := change(name, old.read(name))) is not None:
                new.writestr(name, data)
    return path


def test_an_archive_names_its_symbols_by_input_and_axis(saved):
    for a in map(sw.analyze, (saved, str(saved), saved.read_bytes())):
        assert {each.condition for each in a.requirements} == {"xs_0_0 % 2 == 0", "xs_0_0 <= 64"}
        assert (a.at(xs_0_0=6).macs, a.parameters) == (6 * 15, 20)


def test_only_the_json_is_read(saved, tmp_path):
    bare = rewritten(saved, tmp_path / "bare.pt2", lambda name, data: data if name.endswith(".json") else None)
    assert sw.analyze(bare).at(xs_0_0=6).macs == 6 * 15


def test_torch_is_not_imported_for_any_file(saved):
    code = (
        "import sys, shapewise; [shapewise.analyze(path).flops for path in sys.argv[1:]]; exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, saved, ROOT / "examples" / "decoder.onnx"], check=True)


def test_an_expression_is_never_evaluated(saved, tmp_path):
    mark = tmp_path / "mark"

    def with_code(name, data):
        if not name.endswith("models/model.json"):
            return data
        program, code = json.loads(data), f"open({str(mark)!r}, 'w')"
        program["guards_code"] = [code]
        program["graph_module"]["graph"]["tensor_values"]["relu"]["sizes"][0]["as_expr"]["expr_str"] = code
        return json.dumps(program)

    a = sw.analyze(rewritten(saved, tmp_path / "code.pt2", with_code))
    assert (len(a.unknowns), len(a.assumptions), mark.exists()) == (1, 1, False)


@pytest.mark.parametrize(
    ("replacement", "message"),
    [
        (b"{", "damaged"),
        (b"[]", "damaged"),
        (b'{"schema_version": {"major": 8}}', "damaged"),
        (b'{"schema_version": {"major": 99}}', "version 99"),
        (None, "no exported program"),
    ],
)
def test_a_bad_description_is_refused(saved, tmp_path, replacement, message):
    path = rewritten(saved, tmp_path / "m.pt2", lambda name, data: replacement if "/models/" in name else data)
    with pytest.raises(sw.ModelError, match=message):
        sw.analyze(path)


def test_other_files_are_named_for_what_they_are(saved, tmp_path):
    (tmp_path / "cut.pt2").write_bytes(saved.read_bytes()[:2000])
    torch.save({"weight": torch.ones(2)}, tmp_path / "state.pt2")
    with zipfile.ZipFile(tmp_path / "compiled.pt2", "w") as archive:
        archive.writestr("compiled/data/aotinductor/model/kernel.so", "")
    for name, message in {"cut": "incomplete", "state": "checkpoint", "compiled": "AOTInductor"}.items():
        with pytest.raises(sw.ModelError, match=message):
            sw.analyze(tmp_path / f"{name}.pt2")


@pytest.mark.parametrize(
    ("words", "shown"),
    [
        (["show", "--attributes", "--tags"], "aten.linear(xs_0, p_layer_weight, p_layer_bias)"),
        (["show", "--at", "xs_0_0=6", "--reuse"], "relu: float[6,5]"),
        (["cost", "--by", "module"], "layer"),
        (["memory", "--at", "xs_0_0=6", "--json"], f'"peak_memory": {6 * (3 + 5) * 4}'),
    ],
)
def test_commands(saved, words, shown):
    assert shown in run(words[0], str(saved), *words[1:]).out


def test_what_needs_onnx_is_refused(saved, tmp_path):
    a, target = sw.analyze(saved), tmp_path / "out.onnx"
    for action in (a.annotated, lambda: a.save(target), lambda: sw.optimize(saved)):
        with pytest.raises(sw.UsageError, match="needs an ONNX model"):
            action()
    for command, *options in (["annotate", "-o", str(target)], ["optimize", "-o", str(target)], ["check"]):
        assert "needs an ONNX model" in run(command, str(saved), *options).err
    assert not target.exists()
