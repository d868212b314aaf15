"""For a long run: pytest tests/rewrite/memory -k long_run --graphs 5000 -n auto"""

import random
from contextlib import suppress

import onnx
import pytest

import shapewise as sw
from shapewise.infer.derive import certain_trace
from shapewise.rewrite.engine.model_checks import Rejected
from shapewise.rewrite.memory.places import places_in
from shapewise.rewrite.memory.regions import Region, upstream
from shapewise.rewrite.memory.tiled import Tiled
from shapewise.rewrite.memory.tiling import Site, Tiling

from support.attention import Spec
from support.graphs import graph_to_rewrite
from support.optimizing import check_optimised
from support.rewrites import assert_same, outputs_of


def every_region(flow):
    for seed in filter(None, (flow.making(name, cut) for name in flow.producer for cut in flow.parts_of(name))):
        found = upstream(flow, [seed], seed.takes, lambda *_: True)
        if found and found[1] and seed.node in flow.trace.graph.live_nodes():
            yield Region(*found, seed.makes, [seed.node])


def tiled_anywhere(model, rng):
    """Some tensor and all before it tiled, whether that saves memory or not. It tries the axes' rules."""
    general = sw.optimize(model, "CastChain").after.inner  # onnxruntime loses a pair of Casts that a body reads
    if general.program.opsets[""] < 11:
        return None
    places = places_in(general, certain_trace(general.program))
    if not (sites := [Site(place, region) for place in places for region in every_region(place.flow)]):
        return None
    (site,) = rng.choices(sites, [len(each.region.members) for each in sites])
    with suppress(Rejected):
        tiled = Tiling(Tiled(general, {}), places[0], {site: rng.choice((1, 2, 3))}).write()[0].model
        assert len(tiled.unknowns) <= len(general.unknowns) and len(tiled.gaps) <= len(general.gaps)
        return tiled.source.proto
    return None


def tightest(model, sizes):
    """Under the least budget that can be met."""
    with pytest.raises(sw.BudgetError) as refusal:
        sw.optimize(model, at=sizes, memory=1, weights=False, runtime="arena")
    result = sw.optimize(model, at=sizes, memory=refusal.value.least, weights=False, runtime="arena")
    assert result.after.at(sizes).peak_memory <= refusal.value.least
    return result


def tiled_to_fit(model, sizes):
    analysis = sw.analyze(model)
    large = {name: 16 * sizes.get(name, 2) for name in analysis.symbols}
    with suppress(sw.ShapeError, sw.UsageError):  # the second where a size depends on the data
        if (
            analysis.inner.program.opsets[""] >= 11
            and isinstance(peak := analysis.at(large).peak_memory, int)
            and peak > 1
        ):
            result = tightest(model, large)
            return result.model if result.splitting.regions and not result.splitting.nonempty else None
    return None


def check(seed):
    """Gives the number of models that had a Loop put in."""
    rng = random.Random(seed)
    graph = graph_to_rewrite(rng)
    try:
        forced = check_optimised(graph, lambda model: tiled_anywhere(model, rng))
        chosen = check_optimised(graph, lambda model: tiled_to_fit(model, graph.sizes))
    except Exception as error:
        error.add_note(f"seed {seed}:\n{graph!r}")
        raise
    return (forced is not None) + (chosen is not None)


def in_a_branch(model):
    """The whole graph as both branches of an If on whether its first input is empty."""
    graph, moved = model.graph, onnx.ModelProto()
    moved.CopyFrom(model)
    copies = [onnx.helper.make_node("Identity", [each.name], [f"{each.name}_inner"]) for each in graph.output]
    results = [onnx.ValueInfoProto(name=f"{each.name}_inner", type=each.type) for each in graph.output]
    body = onnx.helper.make_graph([*graph.node, *copies], "branch", [], results)
    for each in moved.graph.output:
        each.name += "_outer"
    del moved.graph.node[:], moved.graph.value_info[:]
    moved.graph.node.extend(
        [
            onnx.helper.make_node("Size", [graph.input[0].name], ["elements"]),
            onnx.helper.make_node("Cast", ["elements"], ["has_any"], to=onnx.TensorProto.BOOL),
            onnx.helper.make_node(
                "If", ["has_any"], [each.name for each in moved.graph.output], then_branch=body, else_branch=body
            ),
        ]
    )
    return moved


def check_attention(seed):
    spec = Spec.random(random.Random(seed))
    model = in_a_branch(spec.model()) if seed % 3 == 2 else spec.model()
    sizes = {"batch": 1 + seed % 2, "seq": 96, "past": 32, "total": 128, "keys": 128}
    result = tightest(model, {name: sizes[name] for name in sw.analyze(model).symbols})
    assert result.splitting.regions or spec.spoil, (seed, spec)
    onnx.checker.check_model(result.model, full_check=True)
    before, after = outputs_of(model), outputs_of(result.model)
    for feeds in (*spec.every_feed(["holes"]), spec.feeds(3, 101, 2, "left")):
        assert_same(before(feeds), after(feeds), tolerance=1e-3)


@pytest.mark.parametrize("first", [0, 60])
def test_random_graphs_keep_their_outputs(first):
    assert sum(map(check, range(first, first + 60))) > 15


@pytest.mark.parametrize("seed", range(12))
def test_random_attention_keeps_its_outputs(seed):
    check_attention(seed)


def test_long_run(long_run_seeds):
    for seed in long_run_seeds:
        check(seed)
        if seed % 20 < 2:  # a tenth of each worker's seeds
            check_attention(seed)
