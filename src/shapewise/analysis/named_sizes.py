"""Sizes that depend on the data and that the file names, as the optimiser names the number of real tokens."""

from __future__ import annotations

from shapewise.analysis.model import SizedModel
from shapewise.dims import Size
from shapewise.graph.metadata import size_name


def named_bounds(model: SizedModel) -> dict[str, Size]:
    """The greatest value of each one that has no size yet."""
    return {
        str(size): model.sized(bound)
        for size, node, bound, _ in model.trace.findings.unknowns
        if bound is not None and size_name(node.proto) == str(size) and str(size) in model.free
    }


def without_padding(model: SizedModel, but_for: str | None = None) -> SizedModel:
    """The model with each at its greatest, which is when it needs most."""
    bounds = named_bounds(model)
    return model.at(sizes) if (sizes := {name: bounds[name] for name in bounds if name != but_for}) else model
