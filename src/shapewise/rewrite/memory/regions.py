"""Regions that can be tiled, so that no large tensor inside them exists whole."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass

from shapewise.analysis.flow import Flow, Member
from shapewise.graph.records import Node
from shapewise.opkit.indexing import Part
from shapewise.rewrite.memory.places import Place
from shapewise.rewrite.memory.runs import scores_of

Tile = tuple[str, Part]


@dataclass(eq=False)
class Region:
    members: list[Member]  # in running order
    inputs: list[Tile]  # sliced from whole tensors
    outputs: list[Tile]  # joined into whole tensors again
    replaced: list[Node]  # other members are copies, whose originals stay while something reads them

    @property
    def axis(self) -> tuple[str, int]:
        """A whole tensor, and its axis along which the region is tiled."""
        name, part = self.inputs[0]
        return name, part.axis


def upstream(
    flow: Flow,
    members: Sequence[Member],
    wanted: Sequence[Tile],
    takes_in: Callable[[str, bool], bool],
    barred: Container[Node] = (),
    can_slice: Callable[[Tile], bool] = lambda _: False,
) -> tuple[list[Member], list[Tile]] | None:
    """Grow `members` by the producers of the `wanted` tiles. Returns them, and the tiles to slice from whole tensors.

    `takes_in(name, only_this_tile_is_read)` says whether a tensor's producer joins. A tile of part of a merged axis
    must be computed, unless the caller `can_slice` it. Where that fails, the view that asked for it stays outside.
    """
    outside: set[Node] = set()
    while True:
        found, inputs = list(members), []
        came_from: dict[Tile, Node | None] = dict.fromkeys(wanted)
        needs: dict[Node, list[Member]] = {member.node: [member] for member in members}
        pending = [(-_made_at(flow, name), at, (name, part)) for at, (name, part) in enumerate(wanted)]
        heapq.heapify(pending)
        made: set[Tile] = set()
        while pending:
            name, part = tile = heapq.heappop(pending)[2]
            if tile in made:
                continue
            member = flow.making(name, part)
            if member and member.node not in outside and member.node not in barred:
                only_tile = all(_only_as(flow, needs, each) for each in member.makes)
                if not part.is_whole or takes_in(name, only_tile):
                    found.append(member)
                    needs.setdefault(member.node, []).append(member)
                    made.update(member.makes)
                    for each in member.takes:
                        if each not in came_from:
                            came_from[each] = member.node if part.is_whole else came_from[tile]
                            heapq.heappush(pending, (-_made_at(flow, each[0]), len(came_from), each))
                    continue
            inputs.append(tile)
        if not (stuck := [came_from[tile] for tile in inputs if not tile[1].is_whole and not can_slice(tile)]):
            return sorted(found, key=lambda member: flow.position[member.node]), inputs
        if None in stuck:
            return None
        outside.update(filter(None, stuck))


def _made_at(flow: Flow, name: str) -> int:
    return flow.position[flow.producer[name]] if name in flow.producer else -1


def _only_as(flow: Flow, members: Mapping[Node, list[Member]], tile: Tile) -> bool:
    name, part = tile
    return name not in flow.outputs and all(
        node in members and all(each.inputs.get(at) == part for each in members[node])
        for node in flow.consumers[name]
        for at, read in enumerate(node.reads if node.signature.captures else node.inputs)
        if read == name
    )


class Finder:
    """Finds regions for the tensors of more than `threshold` bytes. All sizes here are numbers, not formulas."""

    def __init__(self, place: Place, threshold: int) -> None:
        flow, nbytes = place.flow, place.nbytes
        self.flow, self.shapes, self.nbytes = flow, place.shapes, nbytes
        self.large = {name for name in flow.producer if nbytes[name] > threshold and name not in flow.fixed}
        self.taken: set[Node] = set()  # a member of some region
        self.replaced: set[Node] = set()  # of those, the ones whose outputs may no longer exist whole
        # Masks and biases come cheaply from small tensors, so each region makes its own tiles of them.
        self.cheap: set[str] = set()
        for node in flow.nodes:
            if not flow.steps[node].contractions and self.cheap.issuperset(self.large.intersection(node.reads)):
                self.cheap.update(name for name in node.outputs if self._can_be_made_again(name))

    def _can_be_made_again(self, name: str) -> bool:
        is_inner = name in self.large and name not in self.flow.outputs
        return is_inner and any(self.flow.making(name, part) for part in self.flow.parts_of(name))

    def regions(self) -> Iterator[Region]:
        for node in self.flow.nodes:
            if node in self.taken or not self.cheap.isdisjoint(node.outputs):
                continue
            if self.flow.steps[node].scores is None and self.large.isdisjoint((*node.inputs, *node.outputs)):
                continue
            name = next(filter(None, node.outputs), "")
            parts = (part for part in self.flow.parts_of(name) if self.shapes[name][part.axis] != 1)
            seeds = (self.flow.making(name, part) for part in parts)
            if found := [region for seed in seeds if seed and (region := self._grown(seed))]:
                best = min(found, key=self._least_bytes)
                self.taken.update(member.node for member in best.members)
                self.replaced.update(best.replaced)
                yield best

    def _inside(self, member: Member) -> int:
        """The bytes of the largest tensor that the member makes, an attention kernel's scores included."""
        return max(self.nbytes.get(scores_of(member.node), 0), *(self.nbytes[name] for name, _ in member.makes))

    def _least_bytes(self, region: Region) -> int:
        """Roughly the region's bytes with tiles of one row. An output exists twice while its tiles are joined."""
        made = {tile for member in region.members for tile in member.makes}
        read = {
            name
            for member in region.members
            for at, name in enumerate(member.node.inputs)
            if name in self.nbytes and (name, member.inputs.get(at)) not in made
        }
        largest = max(map(self._inside, region.members))
        outputs = sum(self.nbytes[name] for name, _ in region.outputs)
        source, axis = region.axis
        length = max(self.shapes[source][axis], 1)
        return sum(self.nbytes[name] for name in read) + 2 * outputs + 2 * largest // length

    def _grown(self, seed: Member) -> Region | None:
        if not (members := self._downstream(seed)):
            return None
        nodes = {member.node for member in members}
        made = dict.fromkeys(tile for member in members for tile in member.makes)
        wanted = [tile for member in members for tile in member.takes if tile not in made]

        def takes_in(name: str, only_tile: bool) -> bool:
            return name in self.cheap or (only_tile and name in self.large)

        found = upstream(self.flow, members, list(dict.fromkeys(wanted)), takes_in, self.replaced)
        read_outside = {name for name, _ in made if not nodes.issuperset(self.flow.consumers[name])}
        outputs = [(name, part) for name, part in made if name in self.flow.outputs or name in read_outside]
        if found is None or not found[1] or not outputs:
            return None
        return Region(*found, outputs, [member.node for member in members])

    def _downstream(self, seed: Member) -> list[Member]:
        """The seed and its consumers in running order, up to the node at which tiling saves the most.

        The search ends at the first consumer that cannot join, so the region can run in the place of its last node.
        """
        flow, members = self.flow, list[Member]()
        tiles: dict[str, Part] = {}
        unread: dict[str, int] = {}  # the outputs if the region ended here, each with its remaining consumers
        pending: list[int] = []
        largest, best, count = 0, 1, 0
        member: Member | None = seed
        while member is not None:
            members.append(member)
            for name in unread.keys() & member.node.inputs:
                unread[name] -= 1
                if not unread[name]:
                    del unread[name]
            for name, part in member.makes:
                tiles[name] = part
                if uses := len(flow.consumers[name]) + (name in flow.outputs):
                    unread[name] = uses
                for node in flow.consumers[name]:
                    heapq.heappush(pending, flow.position[node])
            remade = (self.nbytes[name] for name, _ in member.takes if name in self.cheap)
            largest = max(largest, self._inside(member), *remade)
            if all(tiles[name].is_whole for name in unread):
                if (saved := largest - sum(self.nbytes[name] for name in unread)) >= best:
                    best, count = saved, len(members)
                if self.large.isdisjoint(unread):
                    break
            while pending and pending[0] <= flow.position[member.node]:
                heapq.heappop(pending)
            following = flow.nodes[pending[0]] if pending else None
            member = None if following is None or following in self.taken else flow.taking(following, tiles)
        return members[:count]
