"""What is wrong with a model's shapes, and what is only worth knowing."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from shapewise.analysis import Requirement, SizedModel
from shapewise.analysis.roles.record import BATCH
from shapewise.dims import symbol, symbols_of
from shapewise.results.documents import document

_HANDING_ON = ("Identity", "Cast", "Expand")  # these pass values on, as views do


@dataclass(frozen=True)
class Finding:
    kind: str  # "pinned", "mixes" or "name" for a defect; "limit", "values", "merged", "stale" or "branch" for a note
    problem: str
    node: str
    cause: str = ""
    remedy: str = ""
    fixable: bool = False  # by `lint --fix`
    requirement: Requirement | None = field(default=None, repr=False, compare=False)  # the one that a note states


class Lint:
    def __init__(self, model: SizedModel, defects: list[Finding], notes: list[Finding]) -> None:
        self.inner, self.defects, self.notes = model, tuple(defects), tuple(notes)
        self.passed = not defects
        self.gaps = model.gaps  # a defect in these nodes, or behind them, may be missed

    def __repr__(self) -> str:
        return f"<Lint of {self.inner.source.name!r}: {len(self.defects)} defects, {len(self.notes)} notes>"

    def to_dict(self) -> dict[str, Any]:
        return document(
            {"model": self.inner.source.name, **{k: getattr(self, k) for k in ("passed", "defects", "notes", "gaps")}}
        )


def value_limits(model: SizedModel) -> dict[str, tuple[str, int]]:
    """For each input whose values pick rows of a stored table, the node and the number of rows."""
    trace, fixed, limits = model.trace, model.derivation.work.fixed, dict[str, tuple[str, int]]()
    sources = {name: name for name in model.inputs}
    for node, step in zip(trace.graph.nodes, trace.steps):
        is_on_input = bool(node.inputs) and node.inputs[0] in sources
        if is_on_input and (node.op_type in _HANDING_ON or (step.operator and step.operator.index_map == "view")):
            sources[node.outputs[0]] = sources[node.inputs[0]]
        elif node.op_type == "Gather" and node.inputs[0] in fixed and node.inputs[1] in sources:
            axis, dims = node.signature.attributes.get("axis"), trace.facts[node.inputs[0]].dims
            if dims and isinstance(rows := dims[axis.i if axis else 0], int):
                limits.setdefault(sources[node.inputs[1]], (node.name, rows))
    return limits


def position_limits(model: SizedModel) -> Iterator[tuple[str, int]]:
    """Inputs of positions, which limit a sequence although no shape says so."""
    return ((name, rows) for name, (_, rows) in value_limits(model).items() if name in model.roles.positions)


def _merged_batches(model: SizedModel) -> Iterator[Finding]:
    """Outputs such as that of a traced `x.view(len(x), -1)`. The file does not say whether that shape is meant."""
    batches = set(model.roles.symbols_for(BATCH))
    for name in model.outputs:
        match model.shape(name):
            case (1, *rest):
                merged = {x for size in rest for x in symbols_of(size) & batches if size != symbol(x)}
                for batch in sorted(merged):
                    cause = "if that is not meant, a Reshape holds the batch size of the export"
                    yield Finding("merged", f"{name} has a single row for the whole of {batch}", name, cause)


def other_notes(model: SizedModel) -> Iterator[Finding]:
    yield from _merged_batches(model)
    for name, (node, rows) in value_limits(model).items():
        is_position = name in model.roles.positions
        so = f", so a sequence has at most {rows:,} places, whatever memory allows" if is_position else ""
        yield Finding(
            "values", f"the values of {name} must be below {rows:,}{so}", node, f"its table has {rows:,} rows"
        )
    for node_record, step in zip(model.trace.graph.nodes, model.trace.steps):
        if node_record.op_type == "If" and len(step.bodies) == 1:
            (idle,) = (
                key for key, body in node_record.signature.bodies.items() if body is not step.bodies[0].trace.graph
            )
            problem = f"its {idle.replace('_', ' ')} never runs"
            yield Finding(
                "branch", problem, node_record.name, "the shapes settle its condition, or that branch cannot run"
            )
