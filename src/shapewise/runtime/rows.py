"""Comparing a batched model with the original, which runs each row by itself."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from onnx import helper

from shapewise.opkit.tensor import Tensor
from shapewise.runtime.reference import Case
from shapewise.runtime.varied import Outputs, Run
from shapewise.runtime.verification import Verifier

_ROWS = 3


def add_batch(
    judge: Verifier, one: Case, batch: str, inputs: Mapping[str, int], outputs: Mapping[str, int]
) -> list[str]:
    """Add a case of several rows like `one`. `inputs` and `outputs` give the batch's axis in those that have it.

    Returns the outputs that are left out of it, since a row in a batch gets other random draws than it does alone.
    """
    drawn = judge.original.draws.outputs
    facts = {name: Tensor(helper.np_dtype_to_tensor_dtype(x.dtype), x.shape) for name, x in one.feeds.items()}

    def expected(run: Run) -> Outputs:
        return _joined([run(row) for row in rows], outputs, drawn)

    with judge.original.open() as session:
        others = (judge.maker.varied(facts, session.run, len(judge.cases) + seed)[0] for seed in range(_ROWS))
        rows = [one.feeds | {name: each[name] for name in inputs} for each in others]
        case = Case({**one.sizes, batch: _ROWS}, _joined(rows, inputs), derive=expected)
        judge.original.outputs[case] = expected(session.run)
    judge.cases.append(case)
    return drawn


def _joined(rows: Sequence[Mapping[str, Any]], axes: Mapping[str, int], without: Collection[str] = ()) -> Outputs:
    return {
        name: np.concatenate([row[name] for row in rows], axes[name]) if name in axes else x
        for name, x in rows[0].items()
        if name not in without
    }
