import json
from dataclasses import replace

import pytest
from hypothesis import assume, given, settings

import shapewise as sw
from shapewise.opkit import registry
from shapewise.opkit.tensor import Tensor

from support.arena import runs_as_planned
from support.graphs import UNSHRUNK, graphs
from support.models import model
from support.runtime import feeds, session
from support.shared import corpus, corpus_names, needs_shared


def with_unknowns_as_in(analysis, shapes):
    """Each unknown takes the size that it had in a real run."""
    names = {unknown.name for unknown in analysis.unknowns}
    pairs = (pair for name, shape in shapes.items() for pair in zip(analysis.shape(name) or (), shape))
    return analysis.at({str(size): real for size, real in pairs if str(size) in names})


@settings(UNSHRUNK, max_examples=100, derandomize=True)
@given(graphs())
def test_plans_of_random_graphs_execute(graph):
    inputs, runner = graph.feeds(graph.sizes), session(graph.model)
    analysis = sw.analyze(graph.model).at(graph.sizes)
    assume(all(isinstance(fact, Tensor) for fact in analysis.inner.trace.facts.values()) and not analysis.gaps)
    shapes = {out.name: x.shape for out, x in zip(runner.get_outputs(), runner.run(None, inputs))}
    analysis = with_unknowns_as_in(analysis, shapes)
    assume(not analysis.unknowns)
    assert runs_as_planned(graph.model, analysis, inputs)


@needs_shared
@pytest.mark.parametrize("name", ["minilm", "minilm_fused", "unet_script", "magika", "silero_vad"])
def test_plans_of_real_models_execute(name):
    proto = corpus().load(name, weights=True)
    inputs = corpus().feeds(proto, corpus().truth(name)["runs"][0])
    assert runs_as_planned(proto, sw.analyze(proto).with_inputs(inputs), inputs)


TURN = "(float[N,N] x) => (y) { a = Relu(x) b = Transpose(a) c = Add(b, x) d = Sigmoid(c) y = MatMul(c, d) }"


def test_an_unsafe_operator_in_place_is_caught(monkeypatch):
    def executes():
        analysis = sw.analyze(model(TURN)).at(N=9)
        return runs_as_planned(model(TURN), analysis, feeds(analysis, {}))

    assert executes()
    (rule,) = registry.registered()["", "Transpose"]
    monkeypatch.setitem(registry.registered(), ("", "Transpose"), (replace(rule, inplace=True),))
    assert not executes()


def test_overwriting_what_is_read_later_is_caught():
    analysis = sw.analyze(model(TURN)).at(N=9)
    plan = analysis.plan()
    unsafe = replace(plan, offsets={**plan.offsets, "d": plan.offsets["c"]})
    assert not runs_as_planned(model(TURN), analysis, feeds(analysis, {}), unsafe)


@needs_shared
@pytest.mark.parametrize("name", corpus_names())
def test_the_arena_is_near_the_peak(name):
    proto = corpus().load(name)
    run = corpus().truth(name)["runs"][0]
    plan = with_unknowns_as_in(sw.analyze(proto).with_inputs(corpus().feeds(proto, run)), run["shapes"]).plan()
    assert 0 <= plan.gap <= 0.05


def test_a_plan_needs_every_size():
    with pytest.raises(sw.UsageError, match="still free: N"):
        sw.analyze(model(TURN)).plan()
    with pytest.raises(sw.UsageError, match="gaps"):
        sw.analyze(model("(float[2] x) => (y) { y = local.Mystery(x) }")).plan()


def test_a_saved_plan_opens_whole(tmp_path):
    plan = sw.analyze(model(TURN)).at(N=3).plan(alignment=16)
    plan.save(path := tmp_path / "plan.json")
    assert sw.Plan.load(path) == plan


def test_format_1_opens(tmp_path):
    stored = {"format_version": 1, "size": 72, "lower_bound": 16, "alignment": 64, "offsets": {"x": 0, "y": 64}}
    (path := tmp_path / "plan.json").write_text(json.dumps({**stored, "nbytes": {"x": 8, "y": 8}}))
    assert (sw.Plan.load(path).offsets, sw.Plan.load(path).gap) == ({"x": 0, "y": 64}, 3.5)


@pytest.mark.parametrize(("text", "message"), [('{"format_version": 2}', "format 2"), ("[]", "not a"), ("{", "not a")])
def test_what_is_no_plan_is_refused(tmp_path, text, message):
    (path := tmp_path / "plan.json").write_text(text)
    with pytest.raises(sw.UsageError, match=message):
        sw.Plan.load(path)
