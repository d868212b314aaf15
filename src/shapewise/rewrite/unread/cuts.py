"""The walk back from the picks, through the nodes that nothing else reads."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from shapewise.analysis.flow import Flow, Member
from shapewise.dims import exact_quotient, ge
from shapewise.graph.dtypes import FLOATS, STRING
from shapewise.graph.records import Node
from shapewise.opkit.indexing import Link, Part
from shapewise.rewrite.memory.regions import Region, Tile, upstream
from shapewise.rewrite.unread.picks import Pick, Rows, hull


class ChannelFlow(Flow):
    """A Conv can also compute some of its channels. Its index map leaves that out, so that no tiler splits filters."""

    def making(self, name: str, part: Part) -> Member | None:
        node = self.producer.get(name)
        if node is None or node.signature.qualified_name != "Conv" or part.axis != 1:
            return super().making(name, part)
        if node.attribute("group", 1) != 1 or name in self.fixed or self.stays_whole(node):
            return None
        weights = {at: part._replace(axis=0) for at, each in enumerate(node.inputs) if at and each}
        if not all(self.dims(node.inputs[at])[:1] == (part.axis_size,) for at in weights):
            return None
        return Member(node, Link(dict.fromkeys(weights, 0), {0: 1}), weights, {0: part})


@dataclass(eq=False)
class Cut:
    """`region.replaced` are the members whose originals go."""

    region: Region
    picks: Sequence[Pick]

    @cached_property
    def rows(self) -> Rows:
        return hull(self.picks)

    @cached_property
    def nodes(self) -> set[Node]:
        return {each.node for each in self.region.members} | {pick.node for pick in self.picks}


def cuts_behind(flow: Flow, picks: Sequence[Pick], may_join: Callable[[Member], bool]) -> Iterator[Cut]:
    """For picks along axes of one length, from the same end. Those that share a node share a cut, and its rows."""
    readers = {pick.node: Member(pick.node, Link({}, {}), {0: pick.part}, {}) for pick in picks}
    wanted = list(dict.fromkeys((pick.tensor, pick.part) for pick in picks))
    barred = set(readers)

    def takes_in(name: str, only_tile: bool) -> bool:
        """Repeating a row fewer times is no more work than slicing the repeats, and does not keep those alive."""
        repeats = flow.made_by(name) == "Expand" and name not in {pick.tensor for pick in picks}
        return only_tile or repeats

    def is_stored(tile: Tile) -> bool:
        name, part = tile
        return name in flow.trace.graph.initializers and name in flow.fixed and isinstance(part.axis_size, int)

    def is_allowed(member: Member, members: Sequence[Member]) -> bool:
        if _may_copy_the_cut_size(flow, member) or _reads_dequantised(flow, member):
            return False
        return _stays_loud(flow, member, members) and may_join(member)

    while found := upstream(flow, list(readers.values()), wanted, takes_in, barred, is_stored):
        members = [each for each in found[0] if each.outputs]
        if refused := [x for x in members if not is_allowed(x, members)]:
            barred.add(refused[-1].node)  # the others may be behind it, or be excused by it
            continue
        if twice := _needlessly_twice(flow, members, picks):
            barred.update(twice)
            continue
        for group, own in _connected(members, picks):
            made = {tile for member in group for tile in member.makes}
            inputs = dict.fromkeys(tile for member in group for tile in member.takes if tile not in made)
            outputs = dict.fromkeys((pick.tensor, pick.part) for pick in own)
            yield Cut(Region(group, list(inputs), list(outputs), _unneeded(flow, group, own)), own)
        return


def _stays_loud(flow: Flow, member: Member, members: Sequence[Member]) -> bool:
    """Whether the model still fails on a bad element in an unread row: an index, a divisor of 0 or a string."""
    node, operator = member.node, flow.steps[member.node].operator
    types = {flow.facts[name].dtype for name, _ in member.takes}
    if operator is None or STRING in types or (node.op_type in ("Div", "Mod") and not types.issubset(FLOATS)):
        return False
    indices = [node.inputs[at] for at in member.inputs if at in operator.indices]
    if not indices:
        return True
    # The rotation of the keys checks the same positions as that of the queries.
    cut = {each.node for each in members}
    kept = [at for at in range(len(node.inputs)) if at in operator.indices or at not in member.inputs]
    return any(
        (other.signature.qualified_name, len(other.inputs)) == (node.signature.qualified_name, len(node.inputs))
        and other.attribute("axis") == node.attribute("axis")
        and all(other.inputs[at] == node.inputs[at] for at in kept)
        for other in flow.consumers[indices[0]]
        if other not in cut
    )


def _reads_dequantised(flow: Flow, member: Member) -> bool:
    """A Slice after a DequantizeLinear would keep a runtime from running the product on integers."""
    is_product = bool(flow.steps[member.node].contractions)
    return is_product and any(flow.made_by(name) == "DequantizeLinear" for name, _ in member.takes)


def _may_copy_the_cut_size(flow: Flow, member: Member) -> bool:
    """A Reshape reads a computed size of 0 as "the input's size on this axis", which may be the axis that is cut."""
    if member.node.op_type != "Reshape" or member.node.attribute("allowzero"):
        return False
    target, part = flow.facts[member.node.inputs[1]].values or (), member.inputs[0]
    if part.axis >= len(target) or part.axis == member.outputs[0].axis or isinstance(size := target[part.axis], int):
        return False
    return not flow.trace.decide(ge(size, 1)) and exact_quotient(part.axis_size, size) is None


def _connected(members: Sequence[Member], picks: Sequence[Pick]) -> Iterator[tuple[list[Member], list[Pick]]]:
    """The groups of members that hand tiles to one another, each with its picks."""
    maker = {tile: at for at, member in enumerate(members) for tile in member.makes}
    parents = list(range(len(members)))

    def root(at: int) -> int:
        while parents[at] != at:
            parents[at] = parents[parents[at]]
            at = parents[at]
        return at

    for at, member in enumerate(members):
        for tile in filter(maker.__contains__, member.takes):
            parents[root(maker[tile])] = root(at)
    groups: dict[int, tuple[list[Member], list[Pick]]] = {}
    for at, member in enumerate(members):
        groups.setdefault(root(at), ([], []))[0].append(member)
    for pick in picks:
        if (tile := (pick.tensor, pick.part)) in maker:
            groups[root(maker[tile])][1].append(pick)
    return (group for group in groups.values() if group[1])


def _needlessly_twice(flow: Flow, members: Sequence[Member], picks: Sequence[Pick]) -> list[Node]:
    """The members whose originals stay, where a Slice would do, or where the copy would read a weight again."""
    gone = set(_unneeded(flow, members, picks))
    return [
        member.node
        for member in members
        if member.node not in gone and member.node.op_type != "Expand"
        if flow.steps[member.node].contractions or all(part.is_whole for part in member.outputs.values())
    ]


def _unneeded(flow: Flow, members: Sequence[Member], picks: Sequence[Pick]) -> list[Node]:
    """A member that makes part of a merged axis may have other readers, since such a part cannot be sliced."""
    gone = {pick.node for pick in picks}
    for node in (member.node for member in reversed(members)):
        if all(name not in flow.outputs and gone.issuperset(flow.consumers[name]) for name in node.outputs if name):
            gone.add(node)
    return list(dict.fromkeys(member.node for member in members if member.node in gone))


def unmerged(flow: Flow, cut: Cut, picks: Sequence[Pick], may_join: Callable[[Member], bool]) -> Iterator[list[Cut]]:
    """Where a cut ends at the queries of a merged projection: cuts of its columns, to give them their own product."""
    gone = set(cut.region.replaced)
    for own in picks:
        by_split = [part for name, part in cut.region.inputs if name == own.output]
        if by_split and own.node.op_type == "Split" and gone.issuperset(flow.consumers[own.output]):
            rows: Part | None = by_split[0]
        else:
            rows = dict(cut.region.inputs).get(own.tensor) if own.node in gone else None
        if rows is None or not isinstance(own.part.length, int) or not flow.making(own.tensor, rows):
            continue
        others = [x for x in picks if (x.tensor, x.part) == (own.tensor, own.part) and x is not own]
        before = [each for each in others if each.rows.stop <= own.rows.start]
        after = [each for each in others if each.rows.start >= own.rows.stop]
        if not others or len(before) + len(after) < len(others):
            continue
        for whole in cuts_behind(flow, [own, *others], may_join):
            if all(name in flow.fixed for name, _ in whole.region.inputs):
                yield [Cut(whole.region, group) for group in ([own], before, after) if group]
