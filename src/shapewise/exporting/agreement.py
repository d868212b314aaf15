"""Runs an export in onnxruntime, and compares it with torch's outputs."""

from __future__ import annotations

from collections.abc import Mapping, Set

from shapewise.analysis.sizes import spelt
from shapewise.dims.solver.conditions import Condition, names_in
from shapewise.dims.solver.regions import contains
from shapewise.errors import UsageError, VerificationError
from shapewise.exporting.cases import Cases
from shapewise.exporting.exportable import Case, Point
from shapewise.io.source import Source
from shapewise.opkit.trace import Clause
from shapewise.progress import working_on
from shapewise.runtime.comparison import ACROSS_RUNTIMES, Comparison, compare, count_finite
from shapewise.runtime.session import REASON_LENGTH, RunRefused, Session, open_session
from shapewise.runtime.verification import Verification


class BranchError(VerificationError):
    """The export differs on the other side of the module's test of these symbols, at `line`."""

    symbols: Set[str]
    line: str
    other_side: Point | None  # sizes at which that side can be traced


@working_on("Comparing the export with torch")
def agreement(source: Source, cases: Cases, branches: Mapping[Clause, str], tolerance: float | None) -> Verification:
    """Raises VerificationError on a difference."""
    worst = 0.0
    with open_session(source.proto, source) as session:
        for case in cases.found:
            found = _compared(case, session, tolerance)
            if found.difference:
                raise _blamed(found.difference, case.sizes, cases, branches)
            worst = max(worst, found.error)
    if not any(count_finite(x) for case in cases.found for x in case.expected.values()):
        raise UsageError("cannot verify: torch's outputs hold no finite number on made-up inputs. Give examples")
    runs = {tuple(each.sizes.items()): each.sizes for each in cases.found}
    return Verification(tuple(runs.values()), worst, tuple(cases.limits))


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


def _blamed(difference: str, sizes: Point, cases: Cases, branches: Mapping[Clause, str]) -> VerificationError:
    problem = f"at {spelt(sizes)}, {difference}" if sizes else difference
    clause = next((each for each in branches if not contains([each], sizes)), None)
    if clause is None:
        return VerificationError(problem)
    error = BranchError(
        f"the export bakes in one side of the test at {branches[clause]}, and holds only where {Condition(clause)}:"
        f" {problem}. Remove the test, use torch.cond, or fix the size with --fix"
    )
    error.symbols, error.line = names_in(clause), branches[clause]
    beyond = (each.sizes for each in cases.found if not contains([clause], each.sizes))
    error.other_side = next((point for point in beyond if min(point.values()) > 1), None)
    return error
