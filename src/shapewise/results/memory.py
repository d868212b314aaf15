"""The peak, what is live there, and the arena."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from shapewise.analysis import SizedModel
from shapewise.analysis.samples import TrialSizes
from shapewise.cost.placeholders import placeholder
from shapewise.dims import Size, total
from shapewise.memory.lifetimes import Buffer
from shapewise.memory.plan import Plan
from shapewise.results.documents import document, totals_of, what_ifs_of

INTERMEDIATE = "intermediate"


@dataclass(frozen=True)
class LiveRow:
    """One buffer at the peak, under the name of the tensor that was written into it."""

    name: str
    role: str
    shape: str
    nbytes: Size


class MemoryUse:
    """`live` lists the buffers at the peak, the largest first. While symbols are free, trial sizes place the peak."""

    def __init__(self, model: SizedModel, plan: Plan | None) -> None:
        self.inner, self.plan, self.trial = model, plan, TrialSizes(model)
        profile, nodes = model.derivation.profile, model.trace.graph.nodes
        self.position = profile.position(lambda size: self.trial(model.figure(size)))
        self.node = nodes[self.position] if nodes else None
        self.peak_memory, self.peak_node = model.peak_memory, self.node.name if self.node else None
        self.live = [self._row(buffer) for buffer in profile.live_at(self.position)]
        if (inside := model.figure(profile.inside.get(self.position, 0))) != 0 and self.node:
            self.live.append(LiveRow(self.node.name, "inside its body", "", inside))
        self.live.sort(key=lambda row: -self.trial(row.nbytes))
        buffer_of = profile.lifetimes.buffer_of
        inputs = {buffer_of[name] for name in model.inputs}
        self.input_bytes = self._sum(inputs)
        self.output_bytes = self._sum({buffer_of[name] for name in model.outputs if name in buffer_of} - inputs)

    def __repr__(self) -> str:
        return f"<MemoryUse of {self.inner.source.name!r}: the peak is at {self.peak_node!r}>"

    def to_dict(self) -> dict[str, Any]:
        own = {key: getattr(self, key) for key in ("input_bytes", "output_bytes", "peak_node")}
        own["live"] = [{"name": row.name, "role": row.role, "nbytes": row.nbytes} for row in self.live]
        plan = {"plan": self.plan.to_dict()} if self.plan else {}
        return document({**totals_of(self.inner), **what_ifs_of(self.inner), **own, "gaps": self.inner.gaps, **plan})

    def _nbytes(self, buffer: Buffer) -> Size:
        return placeholder("bytes", str(buffer.start)) if buffer.nbytes is None else self.inner.figure(buffer.nbytes)

    def _sum(self, buffers: Iterable[Buffer]) -> Size:
        return total(map(self._nbytes, buffers))

    def _row(self, buffer: Buffer) -> LiveRow:
        if buffer.scores is not None:
            name = f"{self.inner.trace.graph.nodes[buffer.start].name}/scores"
            return LiveRow(name, "inside its kernel", repr(self.inner.sized_fact(buffer.scores)), self._nbytes(buffer))
        is_output = buffer.last == self.inner.derivation.lifetimes.end
        role = "input" if buffer.pinned else "output" if is_output else INTERMEDIATE
        return LiveRow(buffer.names[0], role, repr(self.inner.fact(buffer.names[0])), self._nbytes(buffer))
