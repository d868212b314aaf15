"""The fastest form in which the products of a weight are close enough."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shapewise.analysis import SizedModel
from shapewise.rewrite.engine.edit import Refusal
from shapewise.rewrite.options import ONNXRUNTIME
from shapewise.rewrite.quantizing.forms import Choice, Form
from shapewise.rewrite.quantizing.sites import Site
from shapewise.rewrite.quantizing.trials import Trials
from shapewise.rewrite.request import Request

_MOST_ERROR = {  # of one product
    Form.DYNAMIC: 0.035,
    Form.SMOOTHED: 0.035,
    Form.ROWS: 0.05,
    Form.COLUMNS: 0.08,
    Form.BLOCKS_4: 0.3,
    Form.BLOCKS_8: 0.08,
}
_WIDENING = 2  # the least ratio of a feed-forward layer's widths
_SMOOTHING = 0.75  # the power of an outlier channel's excess that moves into the weights
_CHANNELS_PER_OUTLIER = 64  # one in so many may stay in float


def _forms_for(request: Request) -> list[Form]:
    """The fastest first. In int8 a standard model stays standard."""
    if request.quantize == "int4":
        return [Form.BLOCKS_4, Form.BLOCKS_8]
    ranged = [] if request.budget else [form for form in Form if form.has_one_range]  # a range cannot be tiled
    return [*ranged, Form.BLOCKS_8 if request.options.runtime == ONNXRUNTIME else Form.COLUMNS]


def _broadcast_by_add(model: SizedModel) -> set[str]:
    """The tensors to which an Add may give more axes. onnxruntime drops those where it takes the Add for a bias."""
    found = set[str]()
    for node in model.program.graph.nodes:
        if node.op_type == "Add":
            ranks = [len(model.shape(name) or ()) for name in node.inputs]
            found.update(name for name, rank in zip(node.inputs, ranks) if max(rank, 1) < max(ranks))
    return found


def _smoothing(levels: NDArray[Any]) -> NDArray[Any]:
    """For each channel, a gain of at most 1 that brings it nearer the median. A tensor's products all get the same."""
    usual = np.median(levels) or levels.max() or 1
    return np.asarray((usual / np.maximum(levels, usual)) ** _SMOOTHING, np.float32)


class Chooser:
    def __init__(self, sites: Sequence[Site], model: SizedModel, request: Request) -> None:
        self._forms, self._broadcast = _forms_for(request), _broadcast_by_add(model)
        self.table_form = Form.BLOCKS_4 if Form.BLOCKS_4 in self._forms else Form.COLUMNS
        self._trials = Trials(sites, model, request)
        self._widths = Counter[str]()  # for each tensor, of all its products together
        for site in sites:
            self._widths[site.node.inputs[0]] += site.weight.shape[1]

    def choice(self, sites: Sequence[Site], matrix: NDArray[Any]) -> Choice:
        """For all the readers of one weight. Raises Refusal."""
        if not (products := [site for site in sites if not site.is_lookup]):
            return Choice(self.table_form)
        for choice in self._choices(products, is_shared=len(sites) > 1):
            form, errors = choice.form, (self._trials.error(site, matrix, choice) for site in products)
            # One range is what fails most, so it must be seen to be sound.
            if all(not form.has_one_range if error is None else error <= _MOST_ERROR[form] for error in errors):
                return choice
        most = _MOST_ERROR[self._forms[-1]]
        raise Refusal(f"even in 8 bits its product is over {most:.0%} off, since its input has outliers")

    def _choices(self, products: Sequence[Site], *, is_shared: bool) -> Iterator[Choice]:
        """The fastest first. The last resort is a float product for the outlier channels, as in LLM.int8()."""
        unfit, levels = self._unfit(products, is_shared=is_shared), self._trials.levels(products[0])
        forms = [form for form in self._forms if form not in unfit]
        for form in forms:
            yield Choice(form, _smoothing(levels) if form is Form.SMOOTHED and levels is not None else None)
        if levels is not None and len(products) == 1 and (count := len(levels) // _CHANNELS_PER_OUTLIER):
            outliers, gains = np.sort(np.argsort(levels)[-count:]), np.ones(len(levels), np.float32)
            gains[outliers] = 0
            yield from (Choice(form, gains, outliers) for form in forms if form is not Form.SMOOTHED)

    def _unfit(self, products: Sequence[Site], *, is_shared: bool) -> set[Form]:
        """A few real tokens have far larger outliers than any made-up one, most of all in a feed-forward layer.

        So a product that widens or narrows its tensor is always scaled on its narrow side, where that costs little.
        """
        growth = min(self._widths[site.node.inputs[0]] / site.weight.shape[0] for site in products)
        if growth <= 1 / _WIDENING or any(site.node.outputs[0] in self._broadcast for site in products):
            return {Form.DYNAMIC, Form.SMOOTHED}
        if is_shared:
            return {Form.SMOOTHED}  # it would change the weight for its other readers
        return {Form.DYNAMIC} if growth >= _WIDENING else set()
