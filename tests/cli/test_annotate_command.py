import onnx

from support.cli import DECODER, refusal, run, run_json


def shape_of(path, name):
    (value,) = (value for value in onnx.load(path, load_external_data=False).graph.value_info if value.name == name)
    return [dim.dim_param or dim.dim_value for dim in value.type.tensor_type.shape.dim]


def test_shapes_are_written_and_weights_kept(tmp_path):
    out = tmp_path / "out.onnx"
    assert run("annotate", DECODER, "-o", out, "--at", "batch=2") == (0, "", f"shapewise: wrote {out}\n")
    assert shape_of(out, "scores_0") == [2, 4, "seq", "past+seq"]
    assert onnx.load(out).graph.initializer == onnx.load(DECODER).graph.initializer


def test_a_missing_weights_file_is_named(tmp_path):
    bare, out = tmp_path / "bare.onnx", tmp_path / "out.onnx"
    onnx.save(onnx.load(DECODER), bare, save_as_external_data=True, location="weights.bin")
    (tmp_path / "weights.bin").unlink()
    assert "missing (weights.bin)" in run("annotate", bare, "-o", out).err
    assert run_json("annotate", bare, "-o", out)["missing_files"] == ["weights.bin"]
    assert shape_of(out, "wide_1") == ["batch", "seq", 64]


def test_a_refusal_writes_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "-o" in refusal("annotate", DECODER)
    assert "name of a file" in refusal("annotate", DECODER, "-o", "-")
    assert "does not exist" in refusal("annotate", DECODER, "-o", "no/out.onnx")
    assert "512" in refusal("annotate", DECODER, "-o", "out.onnx", "--at", "seq=999", status=1)
    assert not list(tmp_path.iterdir())


def test_flags_add_metadata(tmp_path):
    out = tmp_path / "out.onnx"
    for flag, key in (("--tags", "onnx_light.node_tag"), ("--reuse", "release_after"), ("--cost", "shapewise.macs")):
        assert run("annotate", DECODER, "-o", out, flag).status == 0
        assert key in str(onnx.load(out).graph.node)
        assert "name a .onnx file" in refusal("annotate", DECODER, "-o", tmp_path / "out.onnxtxt", flag)
    assert "onnx_light" not in str(onnx.load(out).graph.node)
