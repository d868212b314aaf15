"""Trying each form of a product on the activations that it really gets.

Many transformers have a few activations that are hundreds of times the rest. One range for all then rounds the rest
to nothing, and a few products cannot even bear the rounding of their weights. So the float model is run first.
"""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shapewise.analysis import SizedModel
from shapewise.errors import ModelError
from shapewise.rewrite.quantizing.forms import Choice, rounded_activations, rounded_weight
from shapewise.rewrite.quantizing.sites import Site
from shapewise.rewrite.request import Request
from shapewise.runtime.deviation import Unmeasured, sample_run
from shapewise.runtime.draws import Draws
from shapewise.runtime.session import open_session

_SAMPLED = 128  # rows of the activations, and columns of the weight
_LEAST_SPREAD = 0.01  # of a row's length, so that a row of equal numbers is not judged by its rounding errors


class _Seen(NamedTuple):
    rows: NDArray[Any]
    extremes: NDArray[Any]  # the least and the greatest of each channel, over all rows


class Trials:
    """Of the main graph's products: on the user's inputs, and on made-up ones, since the user's may be few."""

    def __init__(self, sites: Iterable[Site], model: SizedModel, request: Request) -> None:
        products = [site.node for site in sites if site.graph is model.program.graph and not site.is_lookup]
        self._seen = {node: list[_Seen]() for node in products}
        if not products:
            return
        proto, names = Draws(model.source.proto).fixed(model.source.proto), {node.inputs[0] for node in products}
        with suppress(ModelError), open_session(proto, model.source, sorted(names)) as session:
            for inputs in ({}, request.inputs) if request.inputs else ({},):
                with suppress(Unmeasured):
                    # The feeds must stay alive: an output that is an input may share its memory.
                    sample = sample_run(request.before, inputs, session.run)
                    for node in products:
                        left = sample.outputs[node.inputs[0]]
                        self._seen[node] += _sampled(left.T if node.attribute("transA") else left)

    def error(self, site: Site, matrix: NDArray[Any], choice: Choice) -> float | None:
        """None where its activations were not seen: in a body, or since the model did not run."""
        if not (seen := self._seen.get(site.node)):
            return None
        columns, (form, gains, in_float) = _some(matrix.T).T, choice
        gains = np.ones(len(matrix), np.float32) if gains is None else gains

        def error_on(rows: NDArray[Any], extremes: NDArray[Any]) -> float:
            product = rounded_activations(rows * gains, form, extremes * gains) @ rounded
            return _error(rows @ columns, product + (0 if in_float is None else rows[:, in_float] @ columns[in_float]))

        with np.errstate(all="ignore"):
            rounded = rounded_weight(choice.to_round(columns), form)
            return max(error_on(*each) for each in seen)

    def levels(self, site: Site) -> NDArray[Any] | None:
        """The magnitude of each channel of its activations, where they were seen."""
        if not (seen := self._seen.get(site.node)):
            return None
        return np.asarray(np.linalg.norm(np.concatenate([each.rows for each in seen]).astype(float), axis=0))


def _sampled(left: NDArray[Any]) -> list[_Seen]:
    if not left.any() or not np.isfinite(left).all():
        return []
    rows = left.reshape(-1, left.shape[-1])
    return [_Seen(_some(rows), np.array([rows.min(0), rows.max(0)], np.float32))]


def _some(rows: NDArray[Any]) -> NDArray[Any]:
    return rows[np.random.default_rng(0).permutation(len(rows))[:_SAMPLED]].astype(np.float32)


def _error(exact: NDArray[Any], rounded: NDArray[Any]) -> float:
    """The mean over the rows, each against its spread: a large offset, which logits may have, would hide any error."""
    exact = exact.astype(float)  # squares of float32 may overflow, or vanish
    spreads = np.maximum(exact.std(1), _LEAST_SPREAD * np.abs(exact).max(1))
    return float(np.mean((rounded - exact).std(1)[spreads > 0] / spreads[spreads > 0])) if spreads.any() else 0.0
