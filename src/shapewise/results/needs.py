"""What counts against a memory budget, in each runtime that a verdict can be for."""

from __future__ import annotations

from shapewise.analysis import SizedModel
from shapewise.dims import Size
from shapewise.memory.budget import ARENA, ONNXRUNTIME, Budget
from shapewise.results.footprint import footprint_of


def needed_by(model: SizedModel, budget: Budget) -> Size:
    """The bytes that count against the budget."""
    whole = _with_weights(model, budget.runtime)
    return whole if budget.weights else whole - model.weight_bytes


def _with_weights(model: SizedModel, runtime: str) -> Size:
    if runtime == ONNXRUNTIME:
        return footprint_of(model, runtime).at_most
    return model.weight_bytes + (model if runtime == ARENA else model.without_overwriting()).peak_memory
