"""`diff`."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence

from shapewise.analysis import SizedModel
from shapewise.api.analysis import analyze
from shapewise.errors import ShapeError, blamed_on
from shapewise.results.diff.gate import read_limits
from shapewise.results.diff.pairing import STAGES, paired
from shapewise.results.diff.result import Diff


def diff(
    before: object,
    after: object,
    *,
    fail_above: float | str | Sequence[str] | Mapping[str, float | str] = (),
    ignore_interface: bool = False,
) -> Diff:
    """What changes from one model to another. Each is given as for `analyze`, or as an Analysis, with its sizes.

    `fail_above` limits growth, in percent: `"5%"` for every figure, or `{"flops": 5, "peak_memory": 10}`.
    With a limit, a change that breaks callers does not pass either, unless `ignore_interface` is set.
    """
    limits = read_limits(fail_above)
    return Diff(paired(*map(_analysed, STAGES, (before, after))), limits, bool(ignore_interface))


def _analysed(stage: str, model: object) -> SizedModel:
    with blamed_on(os.fsdecode(model) if isinstance(model, str | os.PathLike) else stage, ShapeError):
        return analyze(model).inner
