"""Graphs on which formulas or searches could explode, each at one and ten times a size. scaling.py runs them."""

import contextlib
import io
import tempfile
import time
from pathlib import Path

import onnx
import onnx.compose
import onnx.parser
from common import print_header, print_row

from shapewise.cli import main

DENSENET = Path(onnx.__file__).parent / "backend/test/data/light/light_densenet121.onnx"


def parsed(text):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 18]> g {text}')


def concats(count):
    chain = " ".join(f"t{n + 1} = Concat<axis = 0>(t{n}, t0)" for n in range(count))
    return parsed(f"(float[n,4] t0) => (float[?,4] t{count}) {{ {chain} }}")


def adds(count):
    inputs = ", ".join(f"float[?,?] x{n}" for n in range(count))
    chain = " ".join(f"t{n + 1} = Add(t{n}, x{n})" for n in range(count))
    return parsed(f"(float[?,?] t0, {inputs}) => (float[?,?] t{count}) {{ {chain} }}")


def loops(depth):
    """Side by side past a depth of 14, since protobuf reads no more than about 30 levels."""

    def nested(x, y, level):
        if not level:
            return f"{y} = Relu({x})"
        i, go, x_in, more, y_out = (f"{y}_{name}" for name in "igxmy")
        inner = f"{more} = Identity({go}) {nested(x_in, y_out, level - 1)}"
        body = f"b (int64 {i}, bool {go}, float[n] {x_in}) => (bool {more}, float[n] {y_out}) {{ {inner} }}"
        return f"{y} = Loop<body = {body}>(turns, , {x})"

    nests = " ".join(nested(f"t{n}", f"t{n + 1}", 14) for n in range(depth // 14))
    return parsed(f"(float[n] t0) => (float[n] t{depth // 14}) <int64 turns = {{2}}> {{ {nests} }}")


def inputs(count):
    declared, outputs = (", ".join(f"float[n{n},4] {name}{n}" for n in range(count)) for name in "xy")
    return parsed(f"({declared}) => ({outputs}) {{ {' '.join(f'y{n} = Relu(x{n})' for n in range(count))} }}")


def densenets(count):
    """onnx's light_densenet121, so many times side by side."""
    model = onnx.load(DENSENET)
    for n in range(1, count):
        model.graph.MergeFrom(onnx.compose.add_prefix(onnx.load(DENSENET), f"copy{n}_").graph)
    return model


ROWS = [
    ("optimize", "chained `Concat(t, x)`", concats, 1000),
    ("summary", "chained Adds of inputs with unnamed dimensions", adds, 100),
    ("report", "chained Adds of inputs with unnamed dimensions", adds, 20),
    ("summary", "Loops, nested 14 deep", loops, 14),
    ("report", "inputs with a symbol each", inputs, 200),
    ("optimize", "light_densenet121", densenets, 1),
]


def seconds(command, model):
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        onnx.save(model, path := f"{folder}/model.onnx")
        output = {"optimize": ["-o", f"{folder}/out.onnx"], "report": ["-o", f"{folder}/out.html"]}.get(command, [])
        start = time.process_time()
        with contextlib.redirect_stderr(errors := io.StringIO()):
            status = main([command, path, *output])
        assert status == 0, errors.getvalue()
        return time.process_time() - start


def print_growth():
    for command in ("summary", "optimize", "report"):
        seconds(command, concats(2))  # the imports
    print_header("Command", "Graph", "Size", "Seconds", "At ten times the size", "Ratio")
    for command, title, make, size in ROWS:
        small, large = (seconds(command, make(count)) for count in (size, 10 * size))
        print_row(command, title, f"{size:,}", f"{small:.2f}", f"{large:.2f}", f"{large / small:.1f}")
