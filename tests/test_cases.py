"""Small models, one kind of fault each, against the output shapes that onnxruntime gave. They are model-written."""

import json
from pathlib import Path

import pytest

import shapewise as sw

from support.runtime import evaluate

CASES = sorted((Path(__file__).parent / "cases").glob("*.onnxtxt"))


@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_case(path):
    truth = json.loads(path.with_suffix(".truth.json").read_text(encoding="utf-8"))
    analysis = sw.analyze(path)
    decidable = [name for name in truth["dtypes"] if name not in truth["undecidable"]]
    for run in truth["runs"]:
        sized = analysis.with_inputs({name: tuple(shape) for name, shape in run["inputs"].items()})
        sizes = sized.inner.given.sizes
        for name in decidable:
            assert sized.shape(name) == tuple(run["shapes"][name])
            assert analysis.dtype(name) == truth["dtypes"][name]
            if all(sizes.values()):
                assert [evaluate(size, sizes) for size in analysis.shape(name)] == run["shapes"][name]
        for name in truth["undecidable"]:
            for ours, real in zip(sized.shape(name), run["shapes"][name], strict=True):
                assert ours == real or isinstance(ours, sw.Dim)
