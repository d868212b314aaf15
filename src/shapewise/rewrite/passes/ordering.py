"""The order of the main graph's nodes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from onnx import ModelProto

from shapewise.analysis import SizedModel
from shapewise.analysis.lazy import with_proto
from shapewise.analysis.samples import SampleSizes
from shapewise.cost.placeholders import known_part
from shapewise.dims import at_least
from shapewise.errors import LimitError
from shapewise.graph.records import Node
from shapewise.memory.lifetimes import Buffer, Lifetimes
from shapewise.memory.peak import Profile
from shapewise.results.pass_report import Tally
from shapewise.rewrite.engine.driver import excuse_for
from shapewise.rewrite.engine.registry import rule
from shapewise.rewrite.request import Done, Request

_LEAST_GAIN = 0.01  # of the peak, at sample sizes


def reorder_nodes(model: SizedModel, request: Request) -> Done | None:
    """Users select this pass like a rule, and an error in it is reported and skipped like a built-in rule's."""
    if (rule := request.selection.get("Reorder")) is None:
        return None
    try:
        reordered = rule.function(model)
    except LimitError:  # nothing can be proved of a peak that has no formula
        return None
    except Exception as error:
        if not (excuse := excuse_for(rule, error)):
            raise
        return Done(model, Tally(skipped={rule.name: excuse}))
    return Done(reordered, Tally({rule.name: 1})) if reordered else None


@rule("Reorder", whole_graph=True)
def reorder(model: SizedModel) -> SizedModel | None:
    """Run the nodes in another order, where that provably lowers the peak and raises it at no size."""
    profile, sample = model.derivation.profile, SampleSizes(model)
    if known_part(profile.peak) != profile.peak:
        return None
    schedule = _Schedule(profile.lifetimes, lambda buffer: 0 if buffer.nbytes is None else sample(buffer.nbytes))
    nodes = model.trace.graph.nodes
    orders = (schedule.following(goals) for goals in (nodes, schedule.ends))
    others = [Profile(profile.lifetimes.in_order(order)) for order in orders if order != list(nodes)]
    for other in sorted(others, key=lambda each: sample(each.peak)):
        if sample(other.peak) < (1 - _LEAST_GAIN) * sample(profile.peak) and _is_never_above(other, profile):
            proto = ModelProto()  # no node changes, so an Editor would have nothing to check
            proto.CopyFrom(model.source.proto)
            del proto.graph.node[:]
            proto.graph.node.extend(node.proto for node in other.lifetimes.trace.graph.nodes)
            return with_proto(model, proto)
    return None


def _is_never_above(new: Profile, old: Profile) -> bool:
    is_complete = known_part(new.peak) == new.peak
    return is_complete and all(any(at_least(was.nbytes, now.nbytes) for was in old.moments) for now in new.moments)


class _Schedule:
    def __init__(self, lifetimes: Lifetimes, weigh: Callable[[Buffer], int]) -> None:
        graph = lifetimes.trace.graph
        self._nodes, buffer_of = graph.nodes, lifetimes.buffer_of
        place = {name: at for at, node in enumerate(graph.nodes) for name in node.outputs if name}
        self._before = {
            node: [graph.nodes[at] for at in sorted({place[name] for name in node.reads if name in place})]
            for node in graph.nodes
        }
        self._after: dict[Node, list[Node]] = {node: [] for node in graph.nodes}
        self._reads = {node: {buffer_of[name] for name in node.reads if name in buffer_of} for node in graph.nodes}
        self._consumers: dict[Buffer, list[Node]] = {buffer: [] for buffer in lifetimes.buffers}
        self._made = dict.fromkeys(graph.nodes, 0)
        for node in graph.nodes:
            for earlier in self._before[node]:
                self._after[earlier].append(node)
            for buffer in self._reads[node]:
                self._consumers[buffer].append(node)
        for buffer in lifetimes.buffers:
            if not buffer.pinned:
                self._made[graph.nodes[buffer.start]] += weigh(buffer)
        self._freed = {buffer: weigh(buffer) * (buffer.last < lifetimes.end) for buffer in lifetimes.buffers}

    @property
    def ends(self) -> list[Node]:
        """The nodes without consumers. As goals, they make the order finish one branch before the next."""
        return [node for node in self._nodes if not self._after[node]]

    def following(self, goals: Sequence[Node]) -> list[Node]:
        """An order that reaches each goal depth first. A node that frees as much as it allocates runs early."""
        done: dict[Node, None] = {}
        waiting = {node: len(before) for node, before in self._before.items()}
        unread = {buffer: len(nodes) for buffer, nodes in self._consumers.items()}

        def is_gain(node: Node) -> bool:
            return sum(self._freed[each] for each in self._reads[node] if unread[each] == 1) >= self._made[node]

        for needed in self._depth_first(goals):
            pending = [needed]
            while pending:
                node = pending.pop()
                if node in done or waiting[node] or not (node is needed or is_gain(node)):
                    continue
                done[node] = None
                for later in self._after[node]:
                    waiting[later] -= 1
                for buffer in self._reads[node]:
                    unread[buffer] -= 1
                    pending += self._consumers[buffer] if unread[buffer] == 1 else []
                pending += self._after[node][::-1]
        return list(done)

    def _depth_first(self, goals: Sequence[Node]) -> Iterator[Node]:
        seen: set[Node] = set()
        stack = [(node, False) for node in reversed(goals)]
        while stack:
            node, is_ready = stack.pop()
            if is_ready:
                yield node
            elif node not in seen:
                seen.add(node)
                stack += [(node, True), *((earlier, False) for earlier in reversed(self._before[node]))]
