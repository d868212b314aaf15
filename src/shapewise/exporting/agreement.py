"""Runs an export in onnxruntime, and compares it with torch's outputs."""

from __future__ import annotations

from shapewise.analysis.sizes import spelt
from shapewise.dims.solver.conditions import Condition
from shapewise.dims.solver.regions import contains
from shapewise.errors import UsageError, VerificationError
from shapewise.exporting.cases import BranchError, Cases
from shapewise.exporting.exportable import Case, Point
from shapewise.io.source import Source
from shapewise.progress import working_on
from shapewise.runtime.comparison import ACROSS_RUNTIMES, Comparison, compare, count_finite
from shapewise.runtime.session import REASON_LENGTH, RunRefused, Session, open_session
from shapewise.runtime.verification import Verification, blank_outputs


@working_on("Comparing the export with torch")
def agreement(source: Source, cases: Cases, tolerance: float | None) -> Verification:
    """Raises VerificationError on a difference."""
    worst = 0.0
    with open_session(source.proto, source) as session:
        for case in cases.found:
            found = _compared(case, session, tolerance)
            if found.difference:
                raise _blamed(found.difference, case.sizes, cases)
            worst = max(worst, found.error)
    if not any(count_finite(x) for case in cases.found for x in case.expected.values()):
        raise UsageError("cannot verify: torch's outputs hold no finite number on made-up inputs. Give examples")
    runs = {tuple(each.sizes.items()): each.sizes for each in cases.found}
    blank = blank_outputs(cases.found[0].expected, [each.expected for each in cases.found])
    return Verification(tuple(runs.values()), worst, (*cases.limits, *blank))


def _compared(case: Case, session: Session, tolerance: float | None) -> Comparison:
    try:
        actual = session.run(case.feeds)
    except RunRefused as refusal:
        return Comparison(f"only torch runs: {str(refusal)[-REASON_LENGTH:]}")
    if actual.keys() != case.expected.keys():
        return Comparison(f"torch returns {', '.join(case.expected)}, and not {', '.join(actual)}")
    worst = 0.0
    for name, expected in case.expected.items():
        found = compare(expected, actual[name], ACROSS_RUNTIMES, tolerance=tolerance)
        if found.difference:
            return Comparison(f"the export's {name!r} {found.difference}")
        worst = max(worst, found.error)
    return Comparison(None, worst)


def _blamed(difference: str, sizes: Point, cases: Cases) -> VerificationError:
    """A branch is the likelier cause than a size that became a number."""
    problem = f"at {spelt(sizes)}, {difference}" if sizes else difference
    for test in sorted(cases.tests, key=lambda each: not each.is_branch):
        if test.clause and not contains([test.clause], sizes):
            beyond = (each.sizes for each in cases.found if not contains([test.clause], each.sizes))
            other_side = next((point for point in beyond if test.is_branch and min(point.values()) > 1), None)
            baked = f"the export bakes in a size at {test.line}, and holds only where {Condition(test.clause)}"
            return BranchError(f"{baked}: {problem}", test, other_side)
    return VerificationError(problem)
