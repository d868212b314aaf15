"""Running a reshaped model at sizes that its original was not made for, where no values can be compared."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np

from shapewise.analysis import SizedModel
from shapewise.analysis.samples import small_sizes
from shapewise.analysis.sizes import spelt
from shapewise.dims import Condition, Substitution, ge, le, nearest, symbol
from shapewise.errors import VerificationError
from shapewise.runtime.session import REASON_LENGTH, RunRefused, Session, open_session
from shapewise.runtime.trials import is_affordable
from shapewise.runtime.verification import Verifier


def run_at_new_sizes(judge: Verifier, result: SizedModel, olds: Mapping[str, int], changed: Mapping[str, int]) -> str:
    """Says what was run, and what that does not show. `changed` has the symbols that are to get one new size.

    Raises VerificationError where the result fails, or an output has another shape than its formula.
    """
    ran = []
    with open_session(result.source.proto, result.source) as session:
        for sizes in _new_sizes(result, olds, changed):
            partly = result.at(sizes)
            if not is_affordable(sized := partly.at(small_sizes(partly, 2)[-1])):
                continue
            if _run(session, judge, sized, spelt(sizes)):
                ran.append(spelt(sizes))
    if not ran:
        return f"the result was not run at any other {' or '.join(olds)}: no small inputs were found that suit it"
    return f"at {' and at '.join(ran)}, the result runs. The original is no reference there, so no values were compared"


def _run(session: Session, judge: Verifier, sized: SizedModel, where: str) -> bool:
    """Run and check the shapes. False where it fails but our made-up values, which set sizes, may be at fault."""
    feeds = judge.feeds_for({name: sized.fact(name) for name in sized.inputs})
    zeros = {name: np.zeros_like(x) for name, x in feeds.items() if x.dtype.kind in "iu"}  # indices that always fit
    for attempt in (feeds, feeds | zeros):
        try:
            _check_shapes(sized, session.run(attempt), where)
        except RunRefused as refusal:
            reason = str(refusal)[-REASON_LENGTH:]
        else:
            return True
    if zeros and sized.unknowns:
        return False
    raise VerificationError(f"at {where}, the result fails: {reason}")


def _check_shapes(sized: SizedModel, outputs: Mapping[str, object], where: str) -> None:
    for name, value in outputs.items():
        shape = value.shape if isinstance(value, np.ndarray) and value.size else ()
        if any(isinstance(ours, int) and ours != real for ours, real in zip(sized.shape(name) or (), shape)):
            raise VerificationError(f"at {where}, output {name!r} is {shape}, and not {sized.shape(name)}")


def _new_sizes(result: SizedModel, olds: Mapping[str, int], changed: Mapping[str, int]) -> Iterator[dict[str, int]]:
    """A smaller and a larger one that meet the requirements, with the symbols unlike each other if they may be."""
    free = {name: old for name, old in olds.items() if name not in changed}
    for sign, relation in ((-1, le), (1, ge)) if free else ((1, ge),):
        bounds = [(relation(symbol(name), old + sign),) for name, old in free.items()]
        clauses = [*result.at(changed).clauses, *bounds]
        preferred = {name: max(1, old + sign * (old // 4 + 1 + at)) for at, (name, old) in enumerate(free.items())}
        preferred = dict.fromkeys(result.symbols, 1) | preferred
        is_met = all(Condition(each).map(Substitution(preferred)).decide() for each in clauses)
        for found in [preferred] if is_met else nearest(clauses, preferred)[:1]:
            yield {**{name: found[name] for name in free}, **changed}
