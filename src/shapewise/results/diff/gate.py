"""A limit on how much a figure may grow, which is met or broken only on proof."""

from __future__ import annotations

import filecmp
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from operator import attrgetter

from shapewise.cost.placeholders import known_part
from shapewise.dims import Size, Substitution, at_least, symbol, symbols_of
from shapewise.errors import UsageError, not_found
from shapewise.results.diff.changes import COMPARED, figure_of
from shapewise.results.diff.interface import Break
from shapewise.results.diff.pairing import STAGES, Pair, Side

_GATED = [key for key in COMPARED if key != "nodes"]  # a count of nodes is no cost, so it is gated only by name
_ALIASES = {"weights": "weight_bytes", "peak": "peak_memory", "memory": "peak_memory"}
_LIMIT = re.compile(r"(?:(?P<figure>[\w-]+)\s*=\s*)?\+?(?P<percent>[0-9]{1,9}(?:\.[0-9]{0,9})?|\.[0-9]{1,9})\s*%?")


@dataclass(frozen=True)
class Verdict:
    figure: str
    limit: float  # in percent
    passed: bool | None  # None where neither is proved
    needs: tuple[str, ...] = ()  # the symbols whose sizes would settle it; none where a cost is not known


def read_limits(given: object) -> dict[str, Decimal]:
    """Percentages by figure, from `5%`, `flops=5%` or `5%,peak_memory=10%`, a list of those, a number or a mapping."""
    if isinstance(given, Mapping):
        texts = [f"{figure}={percent}" for figure, percent in given.items()]
    else:
        texts = list(map(str, given if isinstance(given, list | tuple) else [given]))
    limits: dict[str | None, Decimal] = {}
    for text in texts:
        if re.search(r"\d,\d", text):
            raise UsageError(f"--fail-above takes a percentage with a decimal point, such as 0.5%, not {text!r}")
        for part in re.split(r"[,;]|(?<=%)\s+(?=\w)", text):
            if not (found := _LIMIT.fullmatch(part.strip())):
                raise UsageError(f"--fail-above takes a percentage, such as 5% or flops=0.5%, not {text!r}")
            key = found["figure"] and found["figure"].lower().replace("-", "_")
            if (key := _ALIASES.get(key, key)) and key not in COMPARED:
                raise not_found("figure", found["figure"], COMPARED)
            if limits.setdefault(key, percent := Decimal(found["percent"])) != percent:
                raise UsageError(f"--fail-above gives {key or 'every figure'} both {limits[key]}% and {percent}%")
    every = dict.fromkeys(_GATED, limits[None]) if None in limits else {}
    return every | {key: percent for key, percent in limits.items() if key}


def judge(pair: Pair, limits: Mapping[str, Decimal]) -> list[Verdict]:
    verdicts = [_verdict(pair, key, percent) for key, percent in limits.items()]
    if outcome(verdicts) is None and _is_one_model(pair):  # identical models have the same unknown costs
        return [Verdict(verdict.figure, verdict.limit, True) for verdict in verdicts]
    return verdicts


def outcome(verdicts: Iterable[Verdict], breaks: Iterable[Break] = ()) -> bool | None:
    answers = {verdict.passed for verdict in verdicts} | {False if each.is_proved else None for each in breaks}
    return False if False in answers else None if None in answers else True


def _verdict(pair: Pair, key: str, percent: Decimal) -> Verdict:
    if any(side.sized.region for side in pair):  # the formulas say nothing of the other sizes
        return Verdict(key, float(percent), None, pair.symbols)
    sizes = [figure_of(side.sized, key) for side in pair]
    old_is_whole, new_is_whole = (known_part(size) == size for size in sizes)
    before, after = (_apart(side, stage)(known_part(size)) for side, stage, size in zip(pair, STAGES, sizes))
    ratio = 1 + Fraction(percent) / 100
    within = at_least(before, after) or at_least(ratio.numerator * before, ratio.denominator * after)
    if key != "nodes" and not (pair.after if within is False else pair.before).sized.worst(attrgetter(key)).is_exact:
        return Verdict(key, float(percent), None)  # an upper bound on that side proves nothing
    if old_is_whole and within is False:  # what is not known of the new cost can only add to it
        return Verdict(key, float(percent), False)
    if not (old_is_whole and new_is_whole):
        return Verdict(key, float(percent), None)
    free = (side.names.get(name, name) for side, size in zip(pair, sizes) for name in sorted(symbols_of(size)))
    return Verdict(key, float(percent), within, () if within else tuple(dict.fromkeys(free)))


def _apart(side: Side, stage: str) -> Substitution:
    """Rename to the shared names, but keep each model's data-dependent sizes apart, even if their names match."""
    sizes: dict[str, Size] = dict(side.shared.sizes)
    for unknown in side.sized.unknowns:
        bound = None if unknown.bound is None else Substitution(sizes)(unknown.bound)
        sizes[unknown.name] = symbol(f"{unknown.name} ({stage})", 0, bound)
    return Substitution(sizes)


def why_undecided(verdicts: Iterable[Verdict], breaks: Iterable[Break] = ()) -> str:
    undecided = [verdict for verdict in verdicts if verdict.passed is None]
    reasons = []
    if needs := dict.fromkeys(name for verdict in undecided for name in verdict.needs):
        figures = ", ".join(verdict.figure for verdict in undecided if verdict.needs)
        reasons.append(f"{figures} without sizes: give {', '.join(needs)} with --at")
    if figures := ", ".join(verdict.figure for verdict in undecided if not verdict.needs):
        reasons.append(f"{figures}, of which a part is not known: add rules with --plugin, or limit other figures")
    if doubt := next(iter(breaks), None):
        reasons.append(f"whether callers break ({doubt.name!r} {doubt.what}): if not, give --ignore-interface")
    return f"--fail-above cannot judge {'; nor '.join(reasons)}"


def _is_one_model(pair: Pair) -> bool:
    """It may read both models' weights, so it is a last resort."""
    before, after = (side.general.source for side in pair)
    if before.path is None or after.path is None or before.missing_files() != after.missing_files():
        return False
    old, new = before.files(), after.files()
    return len(old) == len(new) and all(filecmp.cmp(a, b, shallow=False) for a, b in zip(old, new))
