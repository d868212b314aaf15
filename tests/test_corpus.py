"""Real models, against what onnxruntime and torch recorded for them."""

from functools import cache

import numpy as np
import pytest

import shapewise as sw

from support.shared import corpus, corpus_names, needs_shared

pytestmark = [needs_shared, pytest.mark.parametrize("name", corpus_names())]


@cache
def analysed(name):
    return sw.analyze(corpus().load(name))


def given(analysis, run):
    values = {name: np.reshape(value, run["inputs"][name]) for name, value in run.get("values", {}).items()}
    return analysis.with_inputs({**{name: tuple(shape) for name, shape in run["inputs"].items()}, **values})


@pytest.mark.parametrize("declared", [True, False])
def test_every_tensor_is_solved(name, declared):
    model, truth = corpus().load(name), corpus().truth(name)
    if not declared:
        corpus().undeclare(model.graph)
    analysis = sw.analyze(model)
    score = corpus().score(analysis.annotated(), truth)
    assert (score.wrong, score.open, analysis.gaps) == ([], [], ())
    assert score.unknowns <= truth["unknowns"]


def test_the_formula_for_macs_gives_what_torch_counted(name):
    analysis = analysed(name)
    runs = [run for run in corpus().truth(name)["runs"] if "macs" in run]
    if not runs:
        pytest.skip("it did not come from a torch module")
    for run in runs:
        sizes = corpus().input_sizes(analysis.annotated(), run)
        assert corpus().evaluate(str(analysis.macs), sizes) == given(analysis, run).macs == run["macs"]


def test_every_probe_gets_the_verdict_of_onnxruntime(name):
    truth = corpus().truth(name)
    for probe in [*truth["runs"], *truth.get("probes", ())]:
        if probe.get("runs", True):
            assert given(analysed(name), probe).gaps == ()
        else:
            with pytest.raises(sw.ShapeError):
                given(analysed(name), probe)
