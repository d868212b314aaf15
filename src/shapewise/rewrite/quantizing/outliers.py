"""Which products can take their activations in one range of 8 bits.

That is three times as fast as any other form. But many transformers have a few activations that are hundreds of times
the rest, and one range then rounds the rest to nothing. So the float model is run once, and each product is tried.
"""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shapewise.analysis import SizedModel
from shapewise.errors import ModelError
from shapewise.rewrite.quantizing.forms import in_one_range
from shapewise.rewrite.quantizing.sites import Site
from shapewise.rewrite.request import Request
from shapewise.runtime.deviation import Unmeasured, sample_run
from shapewise.runtime.draws import Draws
from shapewise.runtime.session import open_session
from shapewise.runtime.varied import Outputs

_MOST_ERROR = 0.03  # of a product's rows, on average
_ROWS = 128  # that are multiplied


class Activations:
    """Of the main graph's products: on the user's inputs, and on made-up ones, since the user's may be few."""

    def __init__(self, sites: Iterable[Site], model: SizedModel, request: Request) -> None:
        self._graph, self._runs = model.program.graph, list[Outputs]()
        names = sorted({site.node.inputs[0] for site in sites if site.graph is self._graph and not site.is_lookup})
        if not names:
            return
        proto = Draws(model.source.proto).fixed(model.source.proto)
        with suppress(ModelError), open_session(proto, model.source, names) as session:
            for inputs in ({}, request.inputs) if request.inputs else ({},):
                with suppress(Unmeasured):
                    self._runs.append(sample_run(request.before, inputs, session.run).outputs)

    def fit_one_range(self, site: Site, matrix: NDArray[Any]) -> bool:
        """False where they were not seen: in a body, or since the model did not run."""
        seen = [run[site.node.inputs[0]] for run in self._runs] if site.graph is self._graph else []
        rows = [(x.T if site.node.attribute("transA") else x).reshape(-1, len(matrix)) for x in seen if x.any()]
        return bool(rows) and all(_error_in_one_range(each, matrix) <= _MOST_ERROR for each in rows)


def _error_in_one_range(rows: NDArray[Any], matrix: NDArray[Any]) -> float:
    if not np.isfinite(rows).all():
        return np.inf
    rows, matrix = (x.astype(np.float32, copy=False) for x in (rows, matrix))
    some = np.random.default_rng(0).permutation(len(rows))[:_ROWS]
    with np.errstate(all="ignore"):
        lengths, errors = (np.linalg.norm(x[some] @ matrix, axis=1) for x in (rows, in_one_range(rows) - rows))
        return float(np.mean(errors[lengths > 0] / lengths[lengths > 0])) if lengths.any() else np.inf
