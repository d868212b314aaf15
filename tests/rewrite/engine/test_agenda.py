"""The driver skips most tries, and must still find every rewrite that trying everything finds."""

import random
import subprocess
import sys
from collections import Counter
from contextlib import suppress
from pathlib import Path

import pytest

import shapewise as sw
from shapewise.rewrite.engine import driver

from support.graphs import graph_to_rewrite
from support.models import model
from support.rewrites import operators, rewritten

DECODER = Path(__file__).parents[3] / "examples" / "decoder.onnx"


def exhaustive(source):
    """A rule that is explained is tried at every node, in every sweep."""
    return sw.optimize(source, explain=[rule.name for rule in sw.list_rules("default")])


@pytest.fixture
def tries(monkeypatch):
    counts, real = Counter(), vars(driver.Driver)["_try"]
    monkeypatch.setattr(
        driver.Driver, "_try", lambda self, rule, *rest: counts.update([rule.name]) or real(self, rule, *rest)
    )
    return counts


def test_a_real_model_takes_half_of_the_tries(tries):
    quick, few = operators(sw.optimize(DECODER)), tries.total()
    assert quick == operators(exhaustive(DECODER))
    assert few < (tries.total() - few) / 2


def test_random_graphs_get_the_same_rewrites():
    compared = 0
    for seed in range(40):
        source = graph_to_rewrite(random.Random(seed)).model
        with suppress(sw.ShapeError):  # the oldest onnxruntime, which vets the graphs, runs a few invalid ones
            assert operators(sw.optimize(source)) == operators(exhaustive(source)), seed
            compared += 1
    assert compared >= 35


def test_a_pattern_is_not_tried_where_its_operators_are_absent(tries):
    sw.optimize(model("(float[n] x, float[n] z) => (y) { a = Mul(x, z) y = Add(a, z) }"))
    assert tries["Neutral"] > 0
    assert tries["LayerNormalization"] == tries["Gelu"] == 0


@pytest.mark.parametrize(
    ("text", "left"),
    [
        # The second Transpose's producer has one consumer only after a later node has gone.
        ("a = Transpose(x) b = Relu(a) y = Transpose(b) s = Shape(b) z = Size(s)", ["Relu", "Identity"]),
        # The Cast reads a copy that is made after the sweep has listed its nodes.
        ("z = Shape<start = 1>(x) c = Cast<to = 1>(z) y = Add(x, c)", ["Identity", "Add"]),
    ],
)
def test_a_miss_is_tried_again_after_a_change_nearby(text, left):
    assert sorted(operators(rewritten(f"(float[n, 3] x) => (y, z) {{ {text} }}"))) == sorted(left)


def test_sympy_is_imported_only_when_onnx_ir_needs_it():
    script = f"""
import sys, shapewise
shapewise.optimize({str(DECODER)!r})
assert "sympy" not in sys.modules
import onnx_ir
assert onnx_ir.SymbolicDim("max(n, 3) + n").evaluate({{"n": 2}}) == 5
import sympy
assert type(sympy) is type(sys) and sympy.Max(2, 3) == 3
"""
    subprocess.run([sys.executable, "-c", script], check=True)
