"""A place for every activation in one arena."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from shapewise.dims import Size
from shapewise.errors import UsageError
from shapewise.graph.dtypes import name_of
from shapewise.io.atomic import write_atomically
from shapewise.io.protected import ProtectedFiles
from shapewise.memory.lifetimes import Buffer, Lifetimes
from shapewise.memory.packing import Span, pack
from shapewise.memory.peak import Profile, in_largest_iteration, repeats
from shapewise.opkit.tensor import Fact
from shapewise.opkit.trace import Body

FORMAT_VERSION = 1


@dataclass(frozen=True)
class PlannedTensor:
    dtype: str
    shape: tuple[int, ...] | None  # None for a sequence
    first: int  # the places in the plan's order between which it must be kept, both included
    last: int
    shares: str | None  # the tensor that it is a view of, or that it overwrites


@dataclass(frozen=True)
class Plan:
    """Offsets and byte counts by tensor name. A tensor inside a node's body is named `node/body/tensor`.

    `order` names the nodes as they run. It and `tensors` are empty in a plan that was saved without them.
    """

    size: int
    lower_bound: int  # the peak: no arena is smaller
    alignment: int
    offsets: Mapping[str, int]
    nbytes: Mapping[str, int]
    tensors: Mapping[str, PlannedTensor] = field(default_factory=dict)
    order: tuple[str, ...] = ()
    _protected: ProtectedFiles = field(default=ProtectedFiles(), compare=False, kw_only=True)  # of the planned model

    def __repr__(self) -> str:
        return f"<Plan of {len(self.offsets):,} tensors in {self.size:,} bytes, {self.gap:.1%} above the bound>"

    @property
    def gap(self) -> float:
        """How far the size is above the lower bound, as a fraction of it."""
        return self.size / self.lower_bound - 1 if self.lower_bound else 0.0

    def to_dict(self) -> dict[str, Any]:
        tensors = {
            name: vars(each) | {"shape": None if each.shape is None else list(each.shape)}
            for name, each in self.tensors.items()
        }
        own = {"size": self.size, "lower_bound": self.lower_bound, "alignment": self.alignment}
        places = {"offsets": dict(self.offsets), "nbytes": dict(self.nbytes)}
        details = {"tensors": tensors, "order": list(self.order)} if tensors else {}
        return {"format_version": FORMAT_VERSION, "gap": self.gap, **own, **places, **details}

    def save_header(self, path: str | os.PathLike[str]) -> None:
        """Write it as a C header, whose identifiers start with the file's name."""
        from shapewise.memory.header import header_of

        self._write(path, header_of(self, Path(path).stem))

    def save(self, path: str | os.PathLike[str]) -> None:
        self._write(path, json.dumps(self.to_dict(), indent=1))

    def _write(self, path: str | os.PathLike[str], text: str) -> None:
        self._protected.check_output(path)
        with write_atomically(path) as stream:
            stream.write(text.encode())

    @staticmethod
    def load(path: str | os.PathLike[str]) -> Plan:
        """Read a file that `save` wrote, or the output of `shapewise memory --plan --json`."""
        try:
            document = json.loads(Path(path).read_bytes())
            document = document.get("plan", document)
            if (version := document["format_version"]) == FORMAT_VERSION:
                size, bound, alignment = (int(document[key]) for key in ("size", "lower_bound", "alignment"))
                plan = Plan(size, bound, alignment, dict(document["offsets"]), dict(document["nbytes"]))
                if "tensors" not in document:
                    return plan
                tensors = {
                    name: PlannedTensor(**each | {"shape": None if each["shape"] is None else tuple(each["shape"])})
                    for name, each in document["tensors"].items()
                }
                return replace(plan, tensors=tensors, order=tuple(document["order"]))
        except OSError as error:
            raise UsageError(f"cannot read {path}: {error.strerror}") from None
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            raise UsageError(f"{path} is not a memory plan") from None
        raise UsageError(f"{path} is a plan of format {version!r}, and this release reads up to {FORMAT_VERSION}")


def make_plan(
    lifetimes: Lifetimes, peak: int, sized: Callable[[Size], int], alignment: int, protected: ProtectedFiles
) -> Plan:
    timeline = Timeline()
    timeline.add(lifetimes, "", sized)
    spans = timeline.spans
    offsets = pack(spans, alignment)
    size = max((offset + span.size for offset, span in zip(offsets, spans)), default=0)
    by_name, order = {name: offsets[at] for name, at in timeline.places.items()}, timeline.order[:-1]
    tensors = {
        name: replace(each, last=min(each.last, max(len(order) - 1, 0))) for name, each in timeline.tensors.items()
    }
    return Plan(size, peak, alignment, by_name, timeline.nbytes, tensors, tuple(order), _protected=protected)


class Timeline:
    """One clock for a graph and its bodies. After its last node, a body has a tick to copy its outputs out."""

    def __init__(self) -> None:
        self.now = 0
        self.spans: list[Span] = []
        self.places: dict[str, int] = {}  # each tensor's span
        self.nbytes: dict[str, int] = {}
        self.tensors: dict[str, PlannedTensor] = {}
        self.order: list[str] = []  # a name for each tick

    def add(self, lifetimes: Lifetimes, prefix: str, sized: Callable[[Size], int]) -> None:
        begin = self.now
        written, done = [], []  # for each node, the ticks at which its outputs appear and by which it has ended
        for at in range(lifetimes.end + 1):
            written.append(self._add_bodies(lifetimes, at, prefix, sized) if at in lifetimes.bodies else self.now)
            self.now += 1
            done.append(self.now)
            self.order.append(prefix + (lifetimes.trace.graph.nodes[at].name if at < lifetimes.end else ""))
        spans: dict[Buffer, int] = {}
        for buffer in lifetimes.buffers:
            if buffer.borrowed or buffer.nbytes is None:
                continue
            if buffer.overwrites is None:
                spans[buffer] = len(self.spans)
                start = begin if buffer.pinned else written[buffer.start]
                self.spans.append(Span(start, done[buffer.last], sized(buffer.nbytes)))
            else:
                place = spans[buffer] = spans[buffer.overwrites]
                self.spans[place] = self.spans[place]._replace(stop=done[buffer.last])
            facts: dict[str, Fact] = {prefix + name: lifetimes.trace.facts[name] for name in buffer.names}
            if buffer.scores is not None:
                facts[f"{prefix}{lifetimes.trace.graph.nodes[buffer.start].name}/scores"] = buffer.scores
            life = begin if buffer.pinned else written[buffer.start], done[buffer.last] - 1
            shares = prefix + buffer.overwrites.names[0] if buffer.overwrites else None
            for name, fact in facts.items():
                own = lifetimes.widths.nbytes(fact)
                self.places[name], self.nbytes[name] = spans[buffer], sized(buffer.nbytes if own is None else own)
                shape = None if fact.dims is None else tuple(map(sized, fact.dims))
                self.tensors[name] = PlannedTensor(name_of(lifetimes.widths.dtype(fact.dtype)), shape, *life, shares)
                shares = next(iter(facts))

    def _add_bodies(self, lifetimes: Lifetimes, at: int, prefix: str, sized: Callable[[Size], int]) -> int:
        """The tick from which the node's outputs need their place."""
        node, step = lifetimes.trace.graph.nodes[at], lifetimes.trace.steps[at]
        titles = {graph: name for name, graph in node.signature.bodies.items()}
        runs = []
        for iteration, (body, inner) in enumerate(zip(step.bodies, lifetimes.bodies[at])):
            title = titles.get(body.trace.graph, node.op_type) + (
                f".{iteration}" if len(step.bodies) > 1 and not body.is_choice else ""
            )
            runs.append((inner, f"{prefix}{node.name}/{title}/", partial(_at_most, body, sized)))
        # The node's outputs are live from the end of the first branch, so the largest branch goes first.
        runs.sort(key=lambda run: -run[2](Profile(run[0]).peak))
        begin, first_end = self.now, None
        for run in runs:
            self.add(*run)
            first_end = first_end or self.now - 1
        return begin if repeats(step.bodies) or first_end is None else first_end


def _at_most(body: Body, sized: Callable[[Size], int], nbytes: Size) -> int:
    largest = in_largest_iteration(nbytes, body)
    if largest is None:
        raise UsageError(f"a tensor of {nbytes} bytes both grows and shrinks in a loop, so it has no planned size")
    return sized(largest)
