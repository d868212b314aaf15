"""Saving keeps the weights, harms no other file, and leaves nothing behind when it fails."""

import errno
import os
import tracemalloc

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper

from shapewise.errors import ModelError, UsageError
from shapewise.io.save import save, write_atomically
from shapewise.io.source import load
from shapewise.io.tensors import all_tensors, location_of

from support.files import BIG, WEIGHT, adder, everywhere, with_external_data, write


def resave(model, target, **options):
    source = load(model)
    before = source.proto.SerializeToString()
    save(source.proto, source, target, **options)
    assert source.proto.SerializeToString() == before
    return target


def names(folder):
    return sorted(os.listdir(folder))


def assert_adds(path, weight):
    (result,) = onnxruntime.InferenceSession(path).run(None, {"x": np.ones(1, np.float32)})
    np.testing.assert_array_equal(result, weight + 1)


@pytest.mark.parametrize("name", ["m.onnx", "out.onnx"])
def test_inline_weights_are_streamed_back(tmp_path, name):
    out = resave(write(everywhere(), tmp_path / "m.onnx"), tmp_path / name)
    assert onnx.load(out) == everywhere()
    assert names(tmp_path) == sorted({"m.onnx", name})


@pytest.mark.parametrize("options", [{}, {"spill_above": 10_000}])
def test_memory_is_bounded(tmp_path, options):
    path = write(adder(np.zeros(4 << 20, np.float32)), tmp_path / "m.onnx")
    tracemalloc.start()
    try:
        resave(path, tmp_path / "out.onnx", **options)
        assert tracemalloc.get_traced_memory()[1] < 4 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", ["m.onnx", "out.onnx"])
def test_a_result_in_the_same_folder_owns_its_weights(tmp_path, name):
    out = resave(with_external_data(tmp_path), tmp_path / name)
    assert names(tmp_path) == sorted({"m.onnx", name, f"{name}.data", "w.bin"})
    (tmp_path / "w.bin").write_bytes((WEIGHT * 2).tobytes())
    assert_adds(out, WEIGHT)


@pytest.mark.parametrize("name", ["m.onnx", "out.onnx"])
def test_the_sources_data_file_is_not_shared_though_its_name_and_bytes_fit(tmp_path, name):
    onnx.save(adder(), tmp_path / "m.onnx", save_as_external_data=True, location=f"{name}.data", size_threshold=0)
    out = resave(tmp_path / "m.onnx", tmp_path / name)
    assert (tmp_path / f"{name}.data").read_bytes() == WEIGHT.tobytes()
    (tmp_path / f"{name}.data").unlink()
    assert_adds(out, WEIGHT)


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_a_link_is_not_shared_as_a_data_file(tmp_path, link):
    (tmp_path / "other").write_bytes(WEIGHT.tobytes())
    link(tmp_path / "other", tmp_path / "out.onnx.data")
    out = resave(with_external_data(tmp_path), tmp_path / "out.onnx")
    (tmp_path / "other").write_bytes((WEIGHT * 2).tobytes())
    assert_adds(out, WEIGHT)


def test_a_data_file_that_changed_after_reading_is_refused(tmp_path):
    source = load(with_external_data(tmp_path))
    (tmp_path / "w.bin").write_bytes(BIG.tobytes())
    with pytest.raises(ModelError, match="has changed"):
        save(source.proto, source, tmp_path / "m.onnx")
    assert names(tmp_path) == ["m.onnx", "w.bin"]


def test_a_failure_in_place_loses_nothing(tmp_path, monkeypatch):
    def full_disk(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    path = with_external_data(tmp_path)
    monkeypatch.setattr("shapewise.io.atomic.flush_to_disk", full_disk)  # by then the data file is written
    with pytest.raises(UsageError, match="No space"):
        resave(path, path)
    assert names(tmp_path) == ["m.onnx", "w.bin"]
    assert_adds(path, WEIGHT)


def test_another_folder_gets_a_data_file_and_none_is_overwritten(tmp_path):
    first, second = with_external_data(tmp_path / "a"), with_external_data(tmp_path / "b", WEIGHT * 2)
    out = tmp_path / "out.onnx"
    resave(first, out)
    resave(first, out)
    assert names(tmp_path) == ["a", "b", "out.onnx", "out.onnx.data"]
    resave(out, tmp_path / "sibling.onnx")
    assert_adds(resave(second, out), WEIGHT * 2)
    assert_adds(tmp_path / "sibling.onnx", WEIGHT)


def test_a_missing_data_file_keeps_its_references(tmp_path):
    path = with_external_data(tmp_path / "a")
    (tmp_path / "a/w.bin").unlink()
    assert resave(path, tmp_path / "out.onnx").read_bytes() == path.read_bytes()


@pytest.mark.parametrize("in_memory", [False, True])
def test_a_model_over_the_limit_spills(tmp_path, in_memory):
    model = everywhere()
    given = model if in_memory else write(model, tmp_path / "m.onnx")
    source = load(resave(given, tmp_path / "out.onnx", spill_above=10_000))
    for spilled, original in zip(all_tensors(source.proto), all_tensors(model), strict=True):
        assert location_of(spilled) == "out.onnx.data"
        np.testing.assert_array_equal(source.array(spilled), numpy_helper.to_array(original), strict=True)


def test_a_spilled_model_runs(tmp_path):
    path = write(adder(BIG), tmp_path / "m.onnx")
    assert_adds(resave(path, path, spill_above=10_000), BIG)
    assert path.stat().st_size < 1000


def test_the_data_file_is_refused_as_the_output(tmp_path):
    path = with_external_data(tmp_path)
    with pytest.raises(UsageError, match="own data file"):
        resave(path, tmp_path / "w.bin")
    assert_adds(path, WEIGHT)


def test_weights_of_another_reading_are_not_dropped(tmp_path):
    with pytest.raises(ModelError, match="another reading"):
        resave(load(write(adder(BIG), tmp_path / "m.onnx")).proto, tmp_path / "out.onnx")


@pytest.mark.parametrize("options", [{}, {"spill_above": 10_000}])
def test_a_failure_leaves_the_old_output(tmp_path, options):
    source = load(write(adder(BIG), tmp_path / "m.onnx"))
    source.path.write_bytes(b"changed")
    (tmp_path / "out.onnx").write_bytes(b"old")
    with pytest.raises(ModelError, match="has changed"):
        save(source.proto, source, tmp_path / "out.onnx", **options)
    assert names(tmp_path) == ["m.onnx", "out.onnx"]
    assert (tmp_path / "out.onnx").read_bytes() == b"old"


def test_text_output(tmp_path):
    model = adder(BIG / 3)
    model.graph.node.append(helper.make_node("Constant", [], ["c"], value=numpy_helper.from_array(WEIGHT, "a.b")))
    out = resave(write(model, tmp_path / "m.onnx"), tmp_path / "out.onnxtxt")
    reread = onnx.parser.parse_model(out.read_text())
    np.testing.assert_array_equal(numpy_helper.to_array(reread.graph.initializer[0]), BIG / 3)


def test_text_output_finds_its_external_data(tmp_path):
    source = load(resave(with_external_data(tmp_path / "a"), tmp_path / "out.onnxtxt"))
    np.testing.assert_array_equal(source.array(source.proto.graph.initializer[0]), WEIGHT)


def test_text_that_would_lose_weights_is_refused(tmp_path):
    model = onnx.load(with_external_data(tmp_path / "a"), load_external_data=False)
    model.graph.sparse_initializer.extend(everywhere().graph.sparse_initializer)
    model.graph.initializer.append(helper.make_tensor("c", TensorProto.COMPLEX64, [1], [1j]))
    with pytest.raises(UsageError, match="cannot hold this model"):
        resave(write(model, tmp_path / "a/m.onnx"), tmp_path / "out.onnxtxt")
    assert names(tmp_path) == ["a"]


def put(path):
    with write_atomically(path) as stream:
        stream.write(b"new")


@pytest.mark.parametrize(
    ("name", "message"),
    [("no/out", "does not exist"), (".", "directory"), ("new/", "directory"), ("n" * 300, "long")],
)
def test_bad_targets(tmp_path, name, message):
    with pytest.raises(UsageError, match=message):
        put(f"{tmp_path}/{name}")
    assert names(tmp_path) == []


@pytest.mark.skipif(os.geteuid() == 0, reason="root may write anywhere")
def test_no_permission(tmp_path):
    (tmp_path / "locked").mkdir(mode=0o500)
    (tmp_path / "kept").touch(mode=0o400)
    for name in ("locked/out", "kept"):
        with pytest.raises(UsageError, match="Permission denied"):
            put(tmp_path / name)


def test_permissions(tmp_path):
    (tmp_path / "plain").touch()
    (tmp_path / "private").touch(mode=0o600)
    put(tmp_path / "new")
    put(tmp_path / "private")
    assert (tmp_path / "new").stat().st_mode == (tmp_path / "plain").stat().st_mode
    assert (tmp_path / "private").stat().st_mode & 0o777 == 0o600


def test_a_link_is_replaced_and_not_followed(tmp_path):
    (tmp_path / "blob").write_bytes(b"old")
    (tmp_path / "link").symlink_to("blob")
    put(tmp_path / "link")
    assert [(tmp_path / name).read_bytes() for name in ("blob", "link")] == [b"old", b"new"]


def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with open(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        put(tmp_path / "pipe")
        assert reader.read() == b"new"
