"""Comparing a batched model with the original, which runs each row by itself."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from shapewise.dims import Size
from shapewise.io.source import Source
from shapewise.runtime.verification import Verifier

_ROWS = 3


def compare_rows(
    judge: Verifier, after: Source, batch: str, inputs: Mapping[str, int], outputs: Mapping[str, int]
) -> dict[str, Size]:
    """`inputs` and `outputs` give the batch's axis in those that have it. Returns the sizes of the run."""
    sizes, rows = judge.rows(_ROWS, inputs)
    feeds, expected = (
        {
            name: np.concatenate([row[side][name] for row in rows], axes[name]) if name in axes else x
            for name, x in rows[0][side].items()
        }
        for side, axes in enumerate((inputs, outputs))
    )
    judge.compare(after, sizes := {**sizes, batch: _ROWS}, feeds, expected)
    return sizes
