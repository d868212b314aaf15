"""A roofline lower bound on latency: each node takes at least the longer of its arithmetic and its traffic."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from shapewise.analysis.fitting import require_settled
from shapewise.analysis.records import NodeInfo
from shapewise.cost.devices import Device
from shapewise.cost.placeholders import known_part
from shapewise.dims import total


class Latency(NamedTuple):
    """The seconds of the nodes that compute bounds, and of those that memory does."""

    compute: float
    memory: float

    @property
    def seconds(self) -> float:
        return self.compute + self.memory

    @property
    def bound_by(self) -> str | None:
        return None if not self.seconds else "compute" if self.compute >= self.memory else "memory"


def least_latency(nodes: Iterable[NodeInfo], device: Device) -> Latency:
    """Load-time nodes take no time, and nor does a cost that is unknown, so the result stays a lower bound."""
    costs = [(known_part(node.flops), known_part(node.traffic)) for node in nodes if not node.load_time]
    require_settled(total(figure for pair in set(costs) for figure in pair), "a bound on latency")
    times = [(int(flops) / device.flops_per_second, int(moved) / device.bytes_per_second) for flops, moved in costs]
    return Latency(sum(a for a, b in times if a >= b), sum(b for a, b in times if a < b))
