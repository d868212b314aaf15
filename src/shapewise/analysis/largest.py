"""The largest size of one symbol that fits in a budget: what may be asked, and which search answers it."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from shapewise.analysis.fitting import largest_by_trial, largest_size, require_settled
from shapewise.analysis.regional_fitting import RegionalSearch
from shapewise.analysis.replayed import Replayed
from shapewise.dims import Size, Substitution, le, total
from shapewise.errors import ShapeError, UsageError, not_found
from shapewise.opkit.trace import Trace

if TYPE_CHECKING:
    from shapewise.analysis.model import SizedModel


def largest_of(
    model: SizedModel, symbol: str, limit: int, count: Callable[[SizedModel], Size], at_most: int | None
) -> int | None:
    if not isinstance(symbol, str):
        raise UsageError(f"a symbol comes as its name, not as {type(symbol).__name__}")
    symbol = model.nameable.own_name(symbol)
    if symbol in model.sizes or symbol in model.pending.sizes:
        raise UsageError(f"{symbol} has been given a size: leave it free to find its largest")
    if symbol not in model.free:
        raise not_found("free symbol", symbol, model.free)
    if model.is_past_stated_limit:
        raise ShapeError(f"no {symbol} fits, since the tokens are past the model's own limit")
    unrounded = _without_rounding(model, but_for=symbol)
    if isinstance(count, Replayed):  # its own formula takes long, which a refusal need not wait for
        require_settled(unrounded(count.guide(model)), f"the largest {symbol}", but_for=symbol)
    needed = unrounded(exact := count(model))
    require_settled(needed, f"the largest {symbol}", but_for=symbol)
    if model.traced_region and symbol in model.symbols:
        require_settled(total(map(model.free.__getitem__, model.symbols)), f"the largest {symbol}", but_for=symbol)
        size = RegionalSearch(model, model.traced_region, symbol, limit, count).largest()
    else:
        bounds = [each.bound for each in model.unknowns if each.name == symbol and each.bound is not None]
        bounds += [] if at_most is None else [at_most]
        clauses = [*model.clauses, *model.stated_limits, *((le(model.free[symbol], bound),) for bound in bounds)]
        runs, fits = (_fitting(model, symbol, limit, each) for each in (lambda _: 0, count))
        if isinstance(count, Replayed):
            size = largest_by_trial(symbol, needed, unrounded(count.guide(model)), limit, clauses, runs, fits)
        elif needed != exact:
            size = largest_by_trial(symbol, needed, needed, limit, clauses, runs, fits)
        else:
            size = largest_size(symbol, needed, limit, clauses, fits)
            # The formula counts the larger branch of an If, and a size may choose the smaller.
            if size is not None and size > 0 and _chooses_by_size(model.trace) and fits(size + 1):
                size = largest_by_trial(symbol, needed, needed, limit, clauses, runs, fits)
    # An empty KV cache is an answer, but an empty batch is not.
    if size == -1 or (size == 0 and model.at({symbol: 0}).flops == model.at({symbol: 0}).load_flops):
        raise ShapeError(f"no {symbol} fits in {limit:,} bytes, of which the weights take {model.weight_bytes:,}")
    return size


def _without_rounding(model: SizedModel, but_for: str) -> Substitution:
    """For each size that only float rounding leaves unknown, the formula that it is near. That can guide a search."""
    formulas: dict[str, Size] = {}
    for unknown in model.unknowns:
        if unknown.about is not None and unknown.name != but_for:
            formulas[unknown.name] = Substitution(formulas)(unknown.about)  # it may name an earlier one
    return Substitution(formulas)


def _chooses_by_size(trace: Trace) -> bool:
    bodies = (body for step in trace.steps for body in step.bodies)
    return any((body.is_choice and body.branch is None) or _chooses_by_size(body.trace) for body in bodies)


def _fitting(model: SizedModel, symbol: str, limit: int, count: Callable[[SizedModel], Size]) -> Callable[[int], bool]:
    return lambda size: model.fits({symbol: size}, limit, count)
