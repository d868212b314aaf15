"""Making fixed dimensions dynamic: first the lengths, and then each batch of 1."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from shapewise.analysis import SizedModel
from shapewise.analysis.flow import Flow
from shapewise.cost.load_time import fixed_tensors
from shapewise.dims import Size, symbol, symbols_of
from shapewise.errors import Doubt, ShapeError
from shapewise.graph.records import Node
from shapewise.rewrite.engine.editor import Editor
from shapewise.rewrite.reshaping.batching import SHARE_A_RANGE, Batcher, NoRule
from shapewise.rewrite.reshaping.doubts import Choices, Entry, still_open
from shapewise.rewrite.reshaping.lengths import Follower, Part, editor_freeing, followed, sizes_in
from shapewise.rewrite.reshaping.opaque import graphs_inside
from shapewise.rewrite.reshaping.pins import obstacles_in
from shapewise.rewrite.reshaping.repairs import Change, Stuck
from shapewise.rewrite.reshaping.request import Freed, batches_apart, lengths_of
from shapewise.rewrite.reshaping.row_by_row import row_by_row

_OUTPUTS_NAMED = 8


@dataclass
class Freeing:
    model: SizedModel
    changes: list[Change] = field(default_factory=list)
    stuck: list[Stuck] = field(default_factory=list)
    entries: list[Entry] = field(default_factory=list)  # the doubts, open or settled
    notes: list[str] = field(default_factory=list)
    rows: dict[str, dict[str, int]] = field(default_factory=dict)  # by batch, its axis in each output that has it
    reaching: dict[Node, set[str]] = field(default_factory=dict)  # the new symbols at each node
    olds: dict[Size, int] = field(default_factory=dict)  # the sizes that now vary, each with its old value
    asking: set[Node] = field(default_factory=set)  # the nodes with a constant that a probe or a doubt asks about

    @property
    def doubts(self) -> list[Doubt]:
        return still_open(self.entries)

    def old_sizes_of(self, names: Collection[str]) -> frozenset[int]:
        """The old values of the sizes that vary with these symbols."""
        return frozenset(old for size, old in self.olds.items() if not symbols_of(size).isdisjoint(names))


def freeing(model: SizedModel, freed: Mapping[str, Freed], choices: Choices) -> Freeing:
    """Free the lengths, and then each batch. Stops at the first step that gets stuck."""
    result = Freeing(model)
    if lengths := lengths_of(freed):
        _free_lengths(result, lengths, choices)
    batches = {name: each for name, each in freed.items() if name not in lengths}
    if len(batches) > 1 and not result.stuck:
        with suppress(Stuck):  # one by one, a batch may still run in a Loop
            _add_batches(result, batches, batches_apart(result.model.trace.graph.nodes, batches))
    for name in (each for each in batches if each not in result.rows):
        try:
            if not result.stuck:
                _add_batch(result, name, freed[name])
        except Stuck as stuck:
            result.stuck.append(stuck)
    if not result.stuck:
        result.stuck += obstacles_in(result.model, freed, {each.node.name for each in result.entries})
    return result


def open_branches(model: SizedModel, freed: Mapping[str, Freed]) -> tuple[list[Node], bool]:
    """The Ifs whose branch is known at the old sizes but not at the new, and whether all bodies can stay."""
    if not (lengths := lengths_of(freed)):
        return [], False
    follower = followed(model, flow_of(model), lengths, Choices())
    return follower.branches, not follower.stuck


def flow_of(model: SizedModel) -> Flow:
    """An input's stored default counts as a constant, since it may have been made for the old sizes too."""
    flow = Flow(model.trace)
    flow.fixed = fixed_tensors(model.trace, model.inputs)
    return flow


def _free_lengths(result: Freeing, lengths: Mapping[str, Freed], choices: Choices) -> None:
    follower = follow_lengths(result, flow := flow_of(result.model), lengths, choices)
    for node in flow.nodes:
        facts = (follower.facts[name] for name in (*node.reads, *node.outputs) if name in follower.facts)
        result.reaching[node] = {name for fact in facts for size in sizes_in(fact) for name in symbols_of(size)}
    if not result.stuck:
        result.model = follower.editor.finish()
    result.entries = live_entries(follower, result.model.trace.graph.live_nodes())


def follow_lengths(
    result: Freeing, flow: Flow, lengths: Mapping[str, Freed], choices: Choices, part: Part | None = None
) -> Follower:
    """Walk the model, and put the changes and the stuck nodes in `result`. The edit is left unfinished."""
    follower = followed(result.model, flow, lengths, choices, part)
    batches = {name for name, each in lengths.items() if each.counts_rows(name)}
    for node in follower.reached if batches else ():
        inside = (each.op_type for graph in graphs_inside(node) for each in graph.node)
        sizes = (size for name in node.reads for size in follower.facts[name].dims or ())
        if not {node.op_type, *inside}.isdisjoint(SHARE_A_RANGE) and any(symbols_of(x) & batches for x in sizes):
            follower.doubts.follows(node, "quantises all rows by one range", "the rows go on affecting each other")
    result.changes, result.stuck = follower.changes, [*follower.stuck, *_lost_inputs(result.model, follower)]
    result.notes += follower.grids.notes()
    result.asking, result.olds = follower.asking, follower.olds
    return follower


def _lost_inputs(model: SizedModel, follower: Follower) -> Iterator[Stuck]:
    """A caller may pass a value in place of a stored default, and a rewritten node would ignore it."""
    # Up to IR 3, every weight is listed as an input, and takes no other value.
    if model.source.proto.ir_version <= 3 or set(model.inputs).issuperset(model.trace.graph.inputs):
        return
    from_defaults = follower.flow.fixed - fixed_tensors(model.trace, model.trace.graph.inputs)
    for node, rewritten in follower.stretcher.edited.items():
        for name in (node.inputs[at] for at in rewritten if node.inputs[at] in from_defaults):
            advice = "make that a constant with --value"
            yield Stuck(node, f"has the old size in {name!r}, from an input's default: {advice}")


def live_entries(follower: Follower, nodes: Iterable[Node]) -> list[Entry]:
    """The doubts that matter to these live nodes. One lapses where its node was rebuilt without the constant."""
    live, entries = {name for node in nodes for name in node.outputs if name} | follower.flow.outputs, []
    for entry in follower.doubts.entries:
        copies = [x for x in follower.stretcher.copies.get(entry.node, ()) if entry.place not in x.restated]
        if not live.isdisjoint([*entry.node.outputs, *(value.name for each in copies for value in each.outputs)]):
            entries.append(entry)
    return entries


def _add_batch(result: Freeing, name: str, freed: Freed) -> None:
    model = result.model
    try:
        _add_batches(result, {name: freed}, {name: model.trace.graph.nodes})
    except NoRule as cause:
        editor = editor_freeing(model, {name: freed})
        rows = row_by_row(editor, model, dict(freed.axes), cause)
        result.notes.append(f"{cause}, so a Loop runs the rows of {name} one by one, which is slower than a batch")
        _finish_batches(result, editor, {name: freed}, {name: rows})


def _add_batches(result: Freeing, batches: Mapping[str, Freed], reached: Mapping[str, Sequence[Node]]) -> None:
    """Those in `reached`, in one edit. No node may be listed under two. `result` stays as it is if one gets stuck."""
    if not (batches := {name: batches[name] for name in reached}):
        return
    model, batchers = result.model, dict[str, Batcher]()
    flow, editor = flow_of(model), editor_freeing(model, batches)
    for name, freed in batches.items():
        if len(inputs := dict(freed.axes)) < len(freed.axes):
            raise ShapeError(f"one input cannot have the batch {name} on two axes")
        batchers[name] = Batcher.of_model(flow, editor, inputs, reached[name])
    shaped, rows = [each for each in model.outputs if model.shape(each) is not None], {}
    for name, batcher in batchers.items():
        rows[name] = {each: batcher.slots[each].axis for each in model.outputs if each in batcher.slots}
        result.changes += batcher.changes
        result.reaching.update({each.node: {name} for each in batcher.changes})
        if same := [each for each in shaped if each not in batcher.slots]:
            more = f" and {len(same) - _OUTPUTS_NAMED:,} more" if same[_OUTPUTS_NAMED:] else ""
            outputs = ", ".join(map(repr, same[:_OUTPUTS_NAMED])) + more
            result.notes.append(f"{name} is no axis of {outputs}, which is the same for every row")
    _finish_batches(result, editor, batches, rows)


def _finish_batches(
    result: Freeing, editor: Editor, batches: Mapping[str, Freed], rows: Mapping[str, dict[str, int]]
) -> None:
    for name, axes in rows.items():
        for output in axes.keys() - dict(batches[name].axes).keys():
            editor.resize(output, axes[output], symbol(name) * (result.model.shape(output) or ())[axes[output]])
    result.rows |= rows
    result.model = editor.finish()
