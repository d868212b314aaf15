"""Every form of model is read, and large weights stay in their files."""

import os
import pickle
import subprocess
import sys

import numpy as np
import onnx
import onnx_ir
import pytest
from onnx import TensorProto, helper, numpy_helper

from shapewise.errors import ModelError
from shapewise.io.source import load
from shapewise.io.tensors import all_tensors, is_external, location_of, point_to

from support.files import BIG, TEXT, WEIGHT, adder, everywhere, with_external_data, write


@pytest.mark.parametrize("form", [str, lambda path: path, bytes, bytearray, memoryview])
def test_paths_and_bytes(tmp_path, form):
    path = write(adder(), tmp_path / "m.onnx")
    in_memory = form in (bytes, bytearray, memoryview)
    source = load(form(path.read_bytes() if in_memory else path))
    assert source.proto == adder()
    assert (source.path, source.name) == ((None, "adder") if in_memory else (path, "m.onnx"))


def test_a_proto_is_used_as_it_is():
    model = adder()
    source = load(model)
    assert source.proto is model
    assert source.with_weights(model) is model


@pytest.mark.parametrize("name", ["m.onnxtxt", "m.onnx"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_text(tmp_path, name, encoding, newline):
    (tmp_path / name).write_bytes(TEXT.replace("\n", newline).encode(encoding))
    assert load(tmp_path / name).proto == onnx.parser.parse_model(TEXT)


def test_text_in_utf16(tmp_path):
    (tmp_path / "m.onnxtxt").write_text(TEXT, encoding="utf-16")
    assert load(tmp_path / "m.onnxtxt").proto == onnx.parser.parse_model(TEXT)


def test_large_tensors_are_skipped_wherever_they_are(tmp_path):
    model = everywhere()
    source = load(write(model, tmp_path / "m.onnx"))
    assert source.proto.ByteSize() < 3000
    pairs = list(zip(all_tensors(source.proto), all_tensors(model), strict=True))
    assert len(pairs) == 12
    for skipped, original in pairs:
        np.testing.assert_array_equal(source.array(skipped), numpy_helper.to_array(original), strict=True)
    assert source.missing_files() == []
    assert source.with_weights(source.proto) == model


def test_four_kibibytes_stay_inline(tmp_path):
    model = adder(BIG)
    model.graph.initializer.extend(numpy_helper.from_array(np.ones(n, np.uint8), f"u{n}") for n in (4096, 4097))
    tensors = load(write(model, tmp_path / "m.onnx")).proto.graph.initializer
    assert [is_external(tensor) for tensor in tensors] == [True, False, True]


def test_references_survive_renaming_onnx_ir_pickling_and_chdir(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = load(write(adder(BIG), tmp_path / "m.onnx").name)
    monkeypatch.chdir(tmp_path.parent)
    changed = onnx_ir.to_proto(onnx_ir.from_proto(source.proto))
    changed.graph.initializer[0].name = "renamed"
    filled = pickle.loads(pickle.dumps(source)).with_weights(changed)
    assert filled.graph.initializer[0] == numpy_helper.from_array(BIG, "renamed")


def test_a_reference_works_only_in_the_reading_that_made_it(tmp_path):
    forged = load(write(adder(BIG), tmp_path / "m.onnx")).proto
    forged.graph.initializer.append(numpy_helper.from_array(BIG, "other"))
    source = load(write(forged, tmp_path / "m.onnx"))
    assert source.array(source.proto.graph.initializer[0]) is None


def test_a_changed_file_is_noticed(tmp_path):
    source = load(write(adder(BIG), tmp_path / "m.onnx"))
    write(adder(BIG + 1), tmp_path / "m.onnx")
    os.utime(source.path, (1, 1))
    with pytest.raises(ModelError, match="has changed since"):
        source.with_weights(source.proto)


@pytest.mark.parametrize(
    "fields",
    [
        {"data_type": 1, "dims": [3], "raw_data": bytes(8)},
        {"data_type": 1, "dims": [-1], "raw_data": bytes(8)},
        {"data_type": 7, "dims": [3], "int64_data": [1]},
        {"data_type": 22, "dims": [9], "raw_data": bytes(1)},
        {"data_type": 0, "dims": [1]},
        {"data_type": 999, "dims": [1]},
    ],
)
def test_corrupt_data(fields):
    with pytest.raises(ModelError, match="'t' is corrupt"):
        load(adder()).array(TensorProto(name="t", **fields))


def weight_of(source):
    return source.array(source.proto.graph.initializer[0])


def test_external_data(tmp_path):
    path = with_external_data(tmp_path)
    np.testing.assert_array_equal(weight_of(load(path)), WEIGHT)
    assert weight_of(load(path.read_bytes())) is None
    (tmp_path / "w.bin").write_bytes(bytes(8))
    with pytest.raises(ModelError, match=r"'w\.bin' is cut short"):
        weight_of(load(path))
    (tmp_path / "w.bin").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert (weight_of(load(path)), load(path).missing_files()) == (None, ["w.bin"])
    (tmp_path / "w.bin").unlink()
    assert (weight_of(load(path)), load(path).missing_files()) == (None, ["w.bin"])


def test_a_missing_length_follows_from_the_shape(tmp_path):
    (tmp_path / "w.bin").write_bytes(b"\x21\x03\xff\xff")
    tensor = TensorProto(data_type=TensorProto.UINT4, dims=[3], data_location=TensorProto.EXTERNAL)
    tensor.external_data.add(key="location", value="w.bin")
    source = load(write(adder(), tmp_path / "m.onnx"))
    assert source.array(tensor).astype(int).tolist() == [1, 2, 3]
    tensor.external_data.add(key="offset", value="-1")
    with pytest.raises(ModelError, match="malformed reference"):
        source.array(tensor)


@pytest.mark.parametrize("location", ["../w.bin", "{outside}/w.bin", "link", "up/w.bin", "loop", "", "a\0"])
def test_nothing_outside_the_folder_is_opened(tmp_path, location):
    (tmp_path / "w.bin").write_bytes(WEIGHT.tobytes())
    inside = tmp_path / "inside"
    inside.mkdir()
    for name, target in {"link": "../w.bin", "up": "..", "loop": "loop"}.items():
        (inside / name).symlink_to(target)
    model = adder()
    point_to(model.graph.initializer[0], location.format(outside=tmp_path), 0, WEIGHT.nbytes)
    source = load(write(model, inside / "m.onnx"))
    assert weight_of(source) is None
    assert source.missing_files() == [location_of(model.graph.initializer[0])]


def test_a_hugging_face_snapshot(tmp_path):
    with_external_data(tmp_path / "blobs")
    (tmp_path / "snapshot").mkdir()
    for name in ("m.onnx", "w.bin"):
        (tmp_path / "blobs" / name).rename(tmp_path / "blobs" / f"hash-{name}")
        (tmp_path / "snapshot" / name).symlink_to(f"../blobs/hash-{name}")
    np.testing.assert_array_equal(weight_of(load(tmp_path / "snapshot/m.onnx")), WEIGHT)


@pytest.mark.parametrize("folder", ["", "sub"])
def test_an_onnx_ir_model_keeps_its_folder(tmp_path, monkeypatch, folder):
    monkeypatch.chdir(tmp_path)
    source = load(onnx_ir.load(with_external_data(tmp_path / folder).relative_to(tmp_path)))
    assert is_external(source.proto.graph.initializer[0])
    np.testing.assert_array_equal(weight_of(source), WEIGHT)


def test_onnx_ir_is_not_imported():
    code = "import sys, shapewise.io.save; sys.exit('onnx_ir' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_strings_and_attribute_lists_are_left_alone(tmp_path):
    model = adder(BIG)
    model.graph.initializer.append(helper.make_tensor("s", TensorProto.STRING, [2], [b"a" * 5000, b"b"]))
    model.graph.node.append(helper.make_node("Constant", [], ["c"], value_floats=[1.0] * 5000))
    source = load(write(model, tmp_path / "m.onnx"))
    assert source.array(source.proto.graph.initializer[1]).tolist() == ["a" * 5000, "b"]
    assert source.with_weights(source.proto) == model
