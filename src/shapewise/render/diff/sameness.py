"""Whether two analyses are of one model, weights and all."""

from __future__ import annotations

import filecmp

from shapewise.render.diff.pairing import Pair


def is_one_model(pair: Pair) -> bool:
    """It may read both models' weights, so it is a last resort."""
    before, after = (side.general._program.source for side in pair)
    if before.path is None or after.path is None or before.missing_files() != after.missing_files():
        return False
    old, new = before.files(), after.files()
    return len(old) == len(new) and all(filecmp.cmp(a, b, shallow=False) for a, b in zip(old, new))
