"""The error for a budget that cannot be met, which says what takes the memory."""

from __future__ import annotations

from collections.abc import Sequence
from math import ceil

from shapewise.analysis import SizedModel
from shapewise.errors import BudgetError
from shapewise.memory.budget import ARENA, Budget
from shapewise.results.footprint import footprint_of
from shapewise.results.needs import overhead_advice
from shapewise.rewrite.memory.runs import tensors_at_peak
from shapewise.units import counted, in_bytes

_TENSORS_NAMED = 3


def shortfall(best: SizedModel, needed: int, budget: Budget) -> BudgetError:
    """`best` is the model that needs the least, at the budget's sizes."""
    least, tensors = ceil(needed / (1 - budget.headroom)), tensors_at_peak(best)
    where = "an arena" if budget.runtime == ARENA else budget.runtime
    message = (
        f"cannot fit in {in_bytes(budget.usable)}: the least that can be reached in {where} is {in_bytes(needed)}"
        f" (--memory {least}). {_causes(best, needed, budget, tensors)}"
    )
    if advice := overhead_advice(best, budget):
        message += f". {advice}"
    return BudgetError(message, least=least, tensors=[name for name, _ in tensors])


def _causes(best: SizedModel, needed: int, budget: Budget, tensors: Sequence[tuple[str, int]]) -> str:
    weights = int(best.weight_bytes)
    counted_weights, left_out = (weights, 0) if budget.weights else (0, weights)
    if counted_weights >= budget.usable:
        return f"The weights alone take {in_bytes(weights)}"
    live = f"peak holds {_listed(tensors)}"
    if budget.runtime == ARENA:
        return f"The weights take {in_bytes(weights)}, and the {live}" if counted_weights else f"The {live}"
    footprint = footprint_of(best, budget.runtime)
    session = int(footprint.session) - left_out
    if int(footprint.loading) - left_out >= needed > session:
        return "That is while it loads the model, which no tiling changes"
    of_it = f" with {in_bytes(weights)} of weights" if counted_weights else ""
    return f"Its session takes {in_bytes(session)}{of_it}, and runs add up to {in_bytes(needed - session)}. The {live}"


def _listed(tensors: Sequence[tuple[str, int]]) -> str:
    named, others = tensors[:_TENSORS_NAMED], tensors[_TENSORS_NAMED:]
    parts = [f"{name!r} {in_bytes(nbytes)}" for name, nbytes in named]
    if others:
        parts.append(f"{counted(len(others), 'other')} {in_bytes(sum(nbytes for _, nbytes in others))}")
    return ", ".join(parts) or "nothing"
