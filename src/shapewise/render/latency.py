"""The lower bound on latency, in total and by the rows of a breakdown."""

from __future__ import annotations

from typing import Any

from shapewise.analysis import Analysis
from shapewise.analysis.latency import Latency, least_latency
from shapewise.cost.devices import Device
from shapewise.render.breakdown import Breakdown
from shapewise.render.page import Column, Page
from shapewise.render.units import amount, counted

_TIME_UNITS = ((1, "s"), (1e-3, "ms"), (1e-6, "us"), (1e-9, "ns"))


def duration(seconds: float) -> str:
    scale, unit = next((pair for pair in _TIME_UNITS if seconds >= pair[0]), _TIME_UNITS[-1])
    return f"{seconds / scale:,.{0 if seconds >= 100 * scale else 1 if seconds >= 10 * scale else 2}f} {unit}"


class LatencyView:
    def __init__(self, analysis: Analysis, breakdown: Breakdown, device: Device) -> None:
        self.device, self.by = device, breakdown.by
        self.total = least_latency(analysis._innermost_nodes, device)
        rows = [(row.name, least_latency(row.nodes, device)) for row in breakdown.rows if row.nodes]
        self.rows = sorted(rows, key=lambda row: -row[1].seconds)

    def document(self) -> dict[str, Any]:
        def entry(latency: Latency) -> dict[str, Any]:
            parts = {"compute_seconds": latency.compute, "memory_seconds": latency.memory}
            return {"seconds": latency.seconds, "bound_by": latency.bound_by, **parts}

        rows = [{"name": name, **entry(latency)} for name, latency in self.rows]
        return {"latency_lower_bound": {"device": self.device._asdict(), **entry(self.total), "rows": rows}}

    def draw(self, page: Page, top: int | None) -> None:
        name, compute, bandwidth = self.device
        rates = f"{amount(round(compute))}FLOP/s and {amount(round(bandwidth))}B/s"
        page.heading("Lower bound on latency", f"on {name}, at {rates}")
        rows = self.rows[:top]
        if rest := [latency for _, latency in self.rows[len(rows) :]]:
            rows.append((f"({counted(len(rest), 'other')})", Latency(*map(sum, zip(*rest)))))
        title = {"op": "Operator"}.get(self.by, self.by.title())
        page.table(
            [Column(title, path=True), Column("At least", number=True), Column("Bound by")],
            [(name or "(no module)", *_cells(latency)) for name, latency in [*rows, ("Total", self.total)]],
            has_total=True,
        )


def _cells(latency: Latency) -> tuple[str, str]:
    if latency.bound_by is None:
        return "-", ""
    part = max(latency) / latency.seconds
    return duration(latency.seconds), latency.bound_by + (f", for {part:.0%} of it" if part < 0.995 else "")
