"""A file that is no model gets one error that says what it is."""

import gzip
import io
import lzma
import pickle
import random
import zipfile

import onnx
import pytest
from onnx import numpy_helper

from shapewise.errors import LimitError, ModelError
from shapewise.io.source import load
from shapewise.io.wire import header

from support.files import BIG, TEXT, WEIGHT, adder, everywhere


def zipped(name):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr(zipfile.ZipInfo(name), "x")
    return buffer.getvalue()


OTHER_FORMATS = {
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n",
    "HTML page": b"\n<!DOCTYPE html>\n<html></html>",
    "zip archive": zipped("model.onnx"),
    "is a PyTorch checkpoint": zipped("archive/data.pkl"),
    "a PyTorch checkpoint, not": pickle.dumps(0x1950A86A20F9469CFC6C, protocol=2),
    "Python pickle": pickle.dumps({"a": 1}),
    "safetensors": (8).to_bytes(8, "little") + b'{"a":{}}',
    "GGUF": b"GGUF\x03\0\0\0",
    "TFLite": b"\x1c\0\0\0TFL3",
    "ORT format": b"\x14\0\0\0ORTM",
    "gzip": gzip.compress(b"x", mtime=0),
    "xz": lzma.compress(b"x"),
    "JSON": b'{\n "error": "not found"}',
}


@pytest.mark.parametrize("name", ["m.onnx", "m.onnxtxt"])
@pytest.mark.parametrize("padding", [0, 2 << 20])
@pytest.mark.parametrize("what", OTHER_FORMATS)
def test_other_formats(tmp_path, what, padding, name):
    (tmp_path / name).write_bytes(OTHER_FORMATS[what] + bytes(padding))
    with pytest.raises(ModelError, match=what):
        load(tmp_path / name)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (b"", "is empty"),
        (b"Entry not found", "is not an ONNX model"),
        (numpy_helper.from_array(WEIGHT).SerializeToString(), "no graph"),
        (onnx.ModelProto(), "no graph"),
        (onnx.GraphProto(), "not GraphProto"),
        (None, "not NoneType"),
        ("no/such.onnx", "does not exist"),
        (".", "is a directory"),
        ("a\0", "cannot read"),
        (TEXT.replace("Relu(x)", "Relu(x").encode(), "syntax error in its ONNX text at line 5"),
        (TEXT.replace("[N]", f"[{10**30}]").encode(), "syntax error"),
        (TEXT.encode() + b"\xff", "not valid Unicode"),
    ],
    ids=lambda value: value if isinstance(value, str) and value.isprintable() else "",
)
def test_what_is_no_model(model, message):
    with pytest.raises(ModelError, match=message):
        load(model)


def test_a_cut_is_noticed_at_every_byte(tmp_path):
    data = adder().SerializeToString()
    for length in range(1, len(data)):
        with pytest.raises(ModelError, match="cut"):
            load(data[:length])
    (tmp_path / "m.onnx").write_bytes(adder(BIG).SerializeToString()[:-999])
    with pytest.raises(ModelError, match="is cut short"):
        load(tmp_path / "m.onnx")


def test_a_model_may_contain_a_signature():
    model = adder()
    model.producer_name = "ORTM"
    assert load(model.SerializeToString()).proto == model


def test_damage_gives_protobufs_own_reading_or_an_error(tmp_path):
    rng, data, read = random.Random(0), everywhere().SerializeToString(), 0
    for _ in range(60):
        damaged = bytearray(data)
        damaged[rng.randrange(150)] = rng.randrange(256)
        (tmp_path / "m.onnx").write_bytes(damaged)
        try:
            source = load(tmp_path / "m.onnx")
        except ModelError:
            continue
        read += 1
        assert source.with_weights(source.proto) == onnx.ModelProto.FromString(bytes(damaged))
    assert read > 10


def nested_binary(levels, weight):
    body = adder(weight).graph.SerializeToString()
    for number in (6, 5, 1) * levels:  # attribute.g, node.attribute, graph.node
        body = header(number, len(body)) + body
    return b"\x08\x09" + header(7, len(body)) + body + b"\x42\x02\x10\x11"


def nested_text(levels):
    return TEXT.replace("y = Relu(x)", "y = If <then_branch = g () => () {" * levels + "}> (x)" * levels).encode()


@pytest.mark.parametrize(
    "make",
    [lambda levels: nested_binary(levels, WEIGHT), lambda levels: nested_binary(levels, BIG), nested_text],
    ids=["small", "large", "text"],
)
def test_nesting(tmp_path, make):
    path = tmp_path / "m.onnx"
    path.write_bytes(make(30))
    assert len(load(path).proto.graph.node) == 1
    for levels in (40, 400):
        path.write_bytes(make(levels))
        with pytest.raises(LimitError, match="nests too deeply"):
            load(path)


def test_text_that_would_overflow_the_parsers_stack():
    for text in (nested_text(100_000), TEXT.replace("float", "seq(" * 100_000).encode()):
        with pytest.raises(LimitError, match="nests too deeply"):
            load(text)


def test_brackets_in_strings_and_comments_do_not_count():
    text = TEXT.replace("Relu(x)", f'Relu <a = "\\"{"(" * 200}"> (x) # {"{" * 200}')
    assert load(text.encode()).proto.graph.node[0].attribute[0].s == b'"' + b"(" * 200
