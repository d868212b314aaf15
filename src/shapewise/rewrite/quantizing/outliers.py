"""Which products can take their activations in one range of 8 bits.

That is three times as fast as any other form. But many transformers have a few activations that are hundreds of times
the rest, and one range then rounds the rest to nothing. So the float model is run once, and each product is tried.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shapewise.analysis import SizedModel
from shapewise.errors import ModelError
from shapewise.rewrite.quantizing.forms import in_one_range
from shapewise.rewrite.quantizing.sites import Site
from shapewise.runtime.deviation import Unmeasured, sample_run
from shapewise.runtime.draws import Draws
from shapewise.runtime.session import open_session
from shapewise.runtime.varied import Outputs

_MOST_ERROR = 0.03  # of a product's rows, on average
_ROWS = 128  # that are multiplied


def activations_of(
    sites: Iterable[Site], model: SizedModel, original: SizedModel, inputs: Mapping[str, object]
) -> Outputs:
    """By name, those of the main graph's products. There are none where the model cannot be run."""
    names = {x.node.inputs[0] for x in sites if x.graph is model.program.graph and not x.is_lookup}
    if not names:
        return {}
    try:
        with open_session(Draws(model.source.proto).fixed(model.source.proto), model.source, sorted(names)) as session:
            return sample_run(original, inputs, session.run).outputs
    except (ModelError, Unmeasured):
        return {}


def one_range_suffices(site: Site, matrix: NDArray[Any], activations: Outputs) -> bool:
    """False where the activations were not seen."""
    seen = activations.get(site.node.inputs[0])
    if seen is None or not seen.size or not np.isfinite(seen).all():
        return False
    rows = (seen.T if site.node.attribute("transA") else seen).reshape(-1, len(matrix)).astype(np.float32)
    some, matrix = np.random.default_rng(0).permutation(len(rows))[:_ROWS], matrix.astype(np.float32, copy=False)
    lengths, errors = (np.linalg.norm(x[some] @ matrix, axis=1) for x in (rows, in_one_range(rows) - rows))
    return bool(lengths.any() and np.mean(errors[lengths > 0] / lengths[lengths > 0]) <= _MOST_ERROR)
