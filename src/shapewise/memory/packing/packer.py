"""The strategy: greedy orders first, then a search whose budget is counted in steps, so that results repeat."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import cycle, islice

from shapewise.errors import UsageError
from shapewise.memory.packing.first_fit import first_fit
from shapewise.memory.packing.search import Search, step_cost
from shapewise.memory.packing.spans import Span, height, lower_bound, on_sections
from shapewise.memory.packing.sweep import sweep

_NEGLIGIBLE = 1000  # an excess below 1/1000 of the lower bound is not worth any search
_FULL_BUDGET = 600_000_000  # in the units of `step_cost`: two or three seconds
_FULL_BUDGET_GAP = 10  # percent above the bound; a smaller gap earns that much less of the budget
_ATTEMPTS_PER_SPAN = 10  # ends the search early on a small problem whose bound cannot be reached
_AIMS = (50, 85, 0)  # the capacities to try in turn, in percent of the way from the bound to the best so far


def pack(spans: Sequence[Span], alignment: int = 1) -> list[int]:
    """An offset for each span, a multiple of `alignment`, such that no two that are live together overlap."""
    if alignment < 1:
        raise UsageError(f"the alignment must be at least 1, not {alignment}")
    if any(span.size < 0 for span in spans):
        raise UsageError("a buffer cannot have a negative size")
    # In whole blocks every offset is aligned, and the bound allows for the padding.
    blocks = {
        index: Span(start, stop, -(-size // alignment))
        for index, (start, stop, size) in enumerate(spans)
        if size and start < stop
    }
    offsets = dict(zip(blocks, _best_offsets(on_sections(list(blocks.values()))))) if blocks else {}
    return [offsets.get(index, 0) * alignment for index in range(len(spans))]


def _best_offsets(spans: list[Span]) -> list[int]:
    best = _Best(spans)
    for order in _greedy_orders(spans):
        if not best.is_tight:
            best.consider(order, fixed={})
    if not best.is_tight:
        _search(best)
    return best.offsets


class _Best:
    """The lowest packing so far."""

    def __init__(self, spans: list[Span]) -> None:
        self.spans = spans
        self.bound = lower_bound(spans)
        self.offsets = sweep(spans)
        self.height = height(spans, self.offsets)

    def consider(self, order: list[int], fixed: Mapping[int, int]) -> None:
        if offsets := first_fit(self.spans, order, self.height - 1, fixed):
            self.offsets, self.height = offsets, height(self.spans, offsets)

    @property
    def is_tight(self) -> bool:
        return (self.height - self.bound) * _NEGLIGIBLE <= self.bound

    @property
    def budget(self) -> int:
        """The search work that the excess over the lower bound justifies, including what has been spent."""
        return min(_FULL_BUDGET, _FULL_BUDGET * 100 * (self.height - self.bound) // (_FULL_BUDGET_GAP * self.bound))


def _greedy_orders(spans: list[Span]) -> Iterator[list[int]]:
    end = max(span.stop for span in spans)
    for keys in (
        # What lives to the end (inputs, outputs, KV caches) stacks without a hole, the earliest lowest.
        ((start if stop == end else end, -size) for start, stop, size in spans),
        ((-size, start) for start, _, size in spans),
        ((start if stop == end else end, (start - stop) * size) for start, stop, size in spans),
        (((start - stop) * size, start) for start, stop, size in spans),
    ):
        yield sorted(range(len(spans)), key=list(keys).__getitem__)


def _search(best: _Best) -> None:
    """Search for the places of the spans that matter; the small ones then fill the gaps."""
    by_size = sorted(range(len(best.spans)), key=lambda index: -best.spans[index].size)
    large = [index for index in by_size if best.spans[index].size * _NEGLIGIBLE >= best.spans[by_size[0]].size]
    spans = on_sections([best.spans[index] for index in large])
    if len(spans) * step_cost(spans) > best.budget:
        return
    search = Search(spans)
    placing = 0  # the work of the greedy passes, in which a span costs about as much as a bare step
    reached = best.height  # by the large spans alone
    for aim in islice(cycle(_AIMS), _ATTEMPTS_PER_SPAN * len(spans)):
        if best.is_tight or reached <= best.bound or search.work + placing >= best.budget:
            return
        found = search.attempt(best.bound + (reached - best.bound) * aim // 100, best.budget - placing)
        if found is not None:
            reached = height(spans, found)
            best.consider(by_size, fixed=dict(zip(large, found)))
            placing += len(best.spans) * step_cost(())
