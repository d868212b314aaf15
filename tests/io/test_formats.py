import onnx
import pytest

import shapewise as sw

from support.files import adder


@pytest.mark.parametrize("suffix", [".json", ".onnxjson", ".textproto", ".txtpb", ".pbtxt"])
def test_onnx_reads_what_we_write_and_we_read_what_it_writes(tmp_path, suffix):
    onnx.save(adder(), given := tmp_path / f"given{suffix}")
    sw.optimize(given).save(written := tmp_path / f"written{suffix}")
    assert onnx.load(written).graph == adder().graph


def test_a_byte_order_mark_changes_nothing(tmp_path):
    onnx.save(adder(), path := tmp_path / "m.json")
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert sw.analyze(path).shape("y") == (6,)


def test_other_json_is_refused(tmp_path):
    (path := tmp_path / "settings.json").write_text('{"hidden_size": 8}')
    with pytest.raises(sw.ModelError, match="not an ONNX model in JSON"):
        sw.analyze(path)


@pytest.mark.parametrize("name", ["m.ort", "m.onnx.gz"])
def test_a_name_that_promises_another_format_is_refused(tmp_path, name):
    with pytest.raises(sw.UsageError, match="that name stands for"):
        sw.analyze(adder()).save(tmp_path / name)
    assert not list(tmp_path.iterdir())
