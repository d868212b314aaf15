"""Whether two models give the same outputs and, if not, where they part."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from shapewise.errors import ModelError, UsageError
from shapewise.results.compare.difference import first_difference
from shapewise.results.compare.inputs import Inputs
from shapewise.results.compare.sides import OnnxSide, Side
from shapewise.results.compare.verdict import Judge
from shapewise.results.documents import document
from shapewise.runtime.draws import Draws
from shapewise.runtime.unrounded import round_alike

_MOST_NAMED = 4


class Compare:
    """`passed` says whether the outputs agree, and `first_difference` where the models part, or None.

    `outputs` has a record for each output, and `runs` the sizes that were run. `refusal` is set where only one model
    ran. `feeds` are A's inputs in the last run, which is the one that differs.
    """

    def __init__(
        self, a: Side, b: Side, sizes: Mapping[str, object], inputs: Mapping[str, object], tolerance: float | None
    ) -> None:
        self.a, self.b = a.name, b.name
        made = Inputs(a, b, sizes, inputs)
        draws = Draws(made.leader.proto)
        for side in (each for each in (a, b) if isinstance(each, OnnxSide)):
            side.proto = draws.fixed(side.proto)
        exact = _without_rounding(a, b) if tolerance is None else None
        verdict = Judge(a, b, made, tolerance, is_backed=exact is not None).verdict()
        unjudged, error = verdict.unjudged, max((each.error or 0 for each in verdict.outputs), default=0)
        if exact and not verdict.case and (unjudged or error > exact[0].tolerance):
            sharp = None
            with suppress(ModelError, UsageError):
                sharp = Judge(*exact, Inputs(*exact, sizes, inputs), None).verdict()
            if sharp is None or sharp.refusal:  # that form does not run
                verdict = Judge(a, b, made, tolerance).verdict()
            elif sharp.case:
                (a, b), verdict = exact, sharp
                verdict.notes.append("Rounding hides the difference, so activations were kept in float.")
            unjudged = verdict.unjudged if sharp is None or sharp.refusal else sharp.unjudged
        if unjudged:
            raise UsageError(
                f"cannot compare: {unjudged[0]} differs, but this may be rounding: A's own changes as much when only"
                " last bits do, which would hide a fault. Give real inputs with --inputs, or a --tolerance"
            )
        self.passed, self.tolerance = verdict.case is None, verdict.tolerance
        self.outputs, self.refusal = verdict.outputs, verdict.refusal
        self.runs, self.feeds = [dict(each.sizes) for each in verdict.runs], verdict.runs[-1].feeds["A"]
        self.made_up = [name for name in made.leader.inputs if name not in made.given]
        self.notes = [*_notes(made), *verdict.notes]
        self.first_difference = None if self.passed else first_difference(a, b, verdict, self.notes)

    def __repr__(self) -> str:
        where = f" from {self.first_difference.tensor!r}" if self.first_difference else ""
        return f"<Compare of {self.a!r} and {self.b!r}: they {'agree' if self.passed else 'differ'}{where}>"

    def to_dict(self) -> dict[str, Any]:
        keys = "a", "b", "passed", "tolerance", "runs", "made_up", "outputs", "refusal", "first_difference", "notes"
        return document({key: getattr(self, key) for key in keys})


def _without_rounding(a: Side, b: Side) -> tuple[OnnxSide, OnnxSide] | None:
    """The rounding of two quantised models could hide a fault, which shows without it, if both round alike."""
    if isinstance(a, OnnxSide) and isinstance(b, OnnxSide) and a.rounds and round_alike(a.proto, b.proto):
        first, second = a.without_rounding(), b.without_rounding()
        return (first, second) if first and second else None
    return None


def _notes(inputs: Inputs) -> Iterator[str]:
    leader, other = inputs.leader, inputs.other
    for side in leader, other:
        if isinstance(side, OnnxSide) and (missing := side.source.missing_files()):
            yield f"{side.letter} ran with made-up weights, since their file is missing ({', '.join(missing)})."
    if not isinstance(other, OnnxSide):
        return
    if renamed := [f"{name} is {own}" for name, own in inputs.pairs.items() if name != own]:
        yield f"Inputs were paired by their types and order: in {other.letter}, {_some(renamed)}."
    for side, shared in (leader, inputs.pairs), (other, inputs.pairs.values()):
        if alone := [name for name in side.inputs if name not in shared]:
            yield f"Only {side.letter} takes {_some(alone)}."


def _some(texts: list[str]) -> str:
    return ", ".join(texts[:_MOST_NAMED]) + (f" and {len(texts) - _MOST_NAMED} more" if texts[_MOST_NAMED:] else "")
