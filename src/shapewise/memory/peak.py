"""The most activation bytes that are live at once, as a formula."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shapewise.cost.placeholders import known_part, placeholder
from shapewise.dims import Dim, Size, Substitution, at_least, maximum, symbols_of, total
from shapewise.dims.expr.atoms import Extreme
from shapewise.dims.expr.core import Monomial, atom_of, from_terms, terms_of
from shapewise.dims.expr.growth import never_falls
from shapewise.memory.hull import corners
from shapewise.memory.lifetimes import Buffer, Lifetimes
from shapewise.opkit.trace import Body

_FEW_TERMS, _LONGEST_RUN_OF_CHANGES = 32, 256
_MOST_RIVALS, _MOST_TERMS = 300, 10_000  # in the formula of the peak
_UNKNOWN = placeholder("bytes", "peak")


class Moment(NamedTuple):
    """A node at which the peak may fall, and the bytes that are live while it runs."""

    position: int
    nbytes: Size


class Peak:
    """Buffers of unknown size are left out of each moment, and stand in the peak as one placeholder."""

    def __init__(self, buffers: list[Buffer], end: int, *, is_incomplete: bool = False) -> None:
        self._owned, self._end = buffers, end
        self._incomplete = is_incomplete or any(buffer.nbytes is None for buffer in buffers)
        self.inside: dict[int, Size] = {}  # what the node at a position needs beside the buffers

    @cached_property
    def peak(self) -> Size:
        return self._greatest(*self._rivals)

    def _greatest(self, moments: list[Moment], is_all: bool) -> Size:
        peak = _factored(maximum(*(moment.nbytes for moment in (moments if is_all else moments[:1]))))
        return peak if is_all and not self._incomplete else peak + _UNKNOWN

    @property
    def moments(self) -> list[Moment]:
        """The nodes at which the peak may fall."""
        return self._rivals[0]

    def is_cut_short(self, peak: Size) -> bool:
        """Whether this figure has the placeholder for moments that were too many for a formula."""
        return symbols_of(_UNKNOWN) <= symbols_of(peak) and not self._rivals[1]

    def peak_at(self, figure: Callable[[Size], Size]) -> Size:
        """The peak with sizes put in. It is then exact, even where there were too many candidates for a formula."""
        if not self._rivals[1] and (live := self._live_at(figure)) is not None:
            return max(live) + _UNKNOWN * self._incomplete
        return figure(self.peak)

    def _live_at(self, figure: Callable[[Size], Size]) -> list[int] | None:
        monomials, live = self._table
        values = [figure(from_terms({monomial: 1})) for monomial in monomials]
        return None if Dim in map(type, values) else list(live.astype(object) @ np.array(values, object))

    @cached_property
    def _rivals(self) -> tuple[list[Moment], bool]:
        """The moments that no other is at least as large as in every term, and whether the list is complete."""
        monomials, live = self._table
        # Where a monomial may be negative, two moments are comparable only if its coefficient is the same in both.
        signed = [at for at, monomial in enumerate(monomials) if any(atom.low < 0 for atom in monomial)]
        left, kept = np.argsort(-live.sum(axis=1), kind="stable"), list[int]()
        rest = live[left]
        while len(left) and (not kept or (len(kept) < _MOST_RIVALS and len(kept) * len(monomials) < _MOST_TERMS)):
            kept.append(int(left[0]))
            uncovered = (rest > rest[0]).any(axis=1) | (rest[:, signed] != rest[0, signed]).any(axis=1)
            left, rest = left[uncovered], rest[uncovered]
        return self._moments(monomials, live, kept if len(left) else sorted(kept)), not len(left)

    def _moments(self, monomials: list[Monomial], live: NDArray[Any], rows: list[int]) -> list[Moment]:
        last = max(self._end - 1, 0)
        return [Moment(min(at, last), from_terms(dict(zip(monomials, live[at].tolist())))) for at in rows]

    def by_node(self) -> list[Size]:
        """The bytes that are live while each node runs."""
        monomials, live = self._table
        return [from_terms(dict(zip(monomials, row))) for row in live[: self._end].tolist()]

    def by_node_briefly(self) -> Iterator[tuple[Size, bool]]:
        """As `by_node`, each with whether it is only the change from the node before.

        With hundreds of symbols, whole formulas for every node would grow with the square of the graph.
        """
        monomials, live = self._table
        for at in range(self._end):
            is_change = len(monomials) > _FEW_TERMS and at % _LONGEST_RUN_OF_CHANGES > 0
            row = live[at] - live[at - 1] if is_change else live[at]
            yield from_terms({monomials[column]: int(row[column]) for column in np.flatnonzero(row)}), is_change

    def position(self, weigh: Callable[[Size], int]) -> int:
        """Where the peak falls, for sizes at which `weigh` gives each formula's value."""
        moments, is_all = self._rivals
        if not is_all and (live := self._live_at(weigh)):
            return min(live.index(max(live)), self._end - 1)
        return max(moments, key=lambda moment: weigh(moment.nbytes)).position

    def live_at(self, position: int) -> list[Buffer]:
        """The buffers that are live there. An overwritten buffer and its successor count once, as the former."""
        return [b for b in self._owned if b.start + (b.overwrites is not None) <= position <= b.last]

    @cached_property
    def _table(self) -> tuple[list[Monomial], NDArray[Any]]:
        """What is live at each position, as a row of coefficients."""
        spans: dict[Size, list[tuple[int, int]]] = {}
        for buffer in self._owned:
            if buffer.nbytes is not None:
                spans.setdefault(buffer.nbytes, []).append(
                    (buffer.start + (buffer.overwrites is not None), buffer.last + 1)
                )
        for at, nbytes in self.inside.items():
            spans.setdefault(nbytes, []).append((at, at + 1))
        columns = {
            monomial: at for at, monomial in enumerate(dict.fromkeys(m for size in spans for m in terms_of(size)))
        }
        largest = sum(len(each) * sum(map(abs, terms_of(size).values())) for size, each in spans.items())
        changes = np.zeros((self._end + 2, len(columns)), np.int64 if largest < 2**62 else object)
        for size, each in spans.items():
            starts, stops = np.array(each).T
            for monomial, count in terms_of(size).items():
                np.add.at(changes[:, columns[monomial]], starts, count)
                np.subtract.at(changes[:, columns[monomial]], stops, count)
        return list(columns), changes[:-1].cumsum(axis=0)


class Profile(Peak):
    """Of a graph's tensors, with those of its bodies."""

    def __init__(self, lifetimes: Lifetimes) -> None:
        super().__init__([buffer for buffer in lifetimes.buffers if not buffer.borrowed], lifetimes.end)
        self.lifetimes = lifetimes
        self.inside = {at: self._inside(at, bodies) for at, bodies in lifetimes.bodies.items()}

    def _inside(self, at: int, bodies: list[Lifetimes]) -> Size:
        """What a node's bodies need beyond the node's own outputs."""
        node, step = self.lifetimes.trace.graph.nodes[at], self.lifetimes.trace.steps[at]
        peaks = []
        for body, lifetimes in zip(step.bodies, bodies):
            peak = Profile(lifetimes).peak
            largest = in_largest_iteration(known_part(peak), body)
            self._incomplete |= largest is None or known_part(peak) != peak
            peaks.append(0 if largest is None else largest)
        if repeats(step.bodies):
            return maximum(*peaks)
        # A body that runs once makes the node's outputs, so they are part of its peak.
        outputs = (self.lifetimes.buffer_of[name].nbytes for name in node.outputs if name in self.lifetimes.buffer_of)
        return maximum(0, maximum(*peaks) - total(size for size in outputs if size is not None))


class StepProfile(Profile):
    """Of a step of training, in which the peak may fall in any layer of the backward pass."""

    def __init__(self, lifetimes: Lifetimes) -> None:
        super().__init__(lifetimes)
        self._peaks: dict[tuple[Size, ...], Size] = {}

    @cached_property
    def _rivals(self) -> tuple[list[Moment], bool]:
        return self._corners(*self._table)

    def peak_at(self, figure: Callable[[Size], Size]) -> Size:
        """The sizes go in first, which leaves fewer terms, and so fewer moments that can be the greatest."""
        monomials, live = self._table
        values = tuple(figure(from_terms({monomial: 1})) for monomial in monomials)
        if values not in self._peaks:
            terms = list(map(terms_of, values))
            fewer = list(dict.fromkeys(monomial for each in terms for monomial in each))
            factors = np.array([[each.get(x, 0) for x in fewer] for each in terms], object).reshape(len(terms), -1)
            is_small = live.dtype != object and (live.max(axis=0) @ abs(factors)).sum() < 2**62
            table = live @ factors.astype(np.int64) if is_small else live.astype(object) @ factors
            self._peaks[values] = self._greatest(*self._corners(fewer, table))
        return self._peaks[values]

    def _corners(self, monomials: list[Monomial], live: NDArray[Any]) -> tuple[list[Moment], bool]:
        signed = [at for at, monomial in enumerate(monomials) if any(atom.low < 0 for atom in monomial)]
        rows = corners(np.hstack([live, -live[:, signed]]), _MOST_RIVALS)
        return self._moments(monomials, live, sorted(rows or [0])), rows is not None


def repeats(bodies: tuple[Body, ...]) -> bool:
    """Whether a node gathers its outputs over several iterations, as a loop does."""
    return any(not body.is_call and bool(body.trace.graph.inputs) for body in bodies)


def in_largest_iteration(nbytes: Size, body: Body) -> Size | None:
    """The most that a size reaches over a loop's iterations, where it only grows or only shrinks."""
    if body.counter is None or (name := str(body.counter)) not in symbols_of(nbytes):
        return nbytes
    following = Substitution({name: body.counter + 1})(nbytes)
    if never_falls(nbytes, name) or at_least(following, nbytes):
        return Substitution({name: maximum(body.times - 1, 0)})(nbytes)
    if at_least(nbytes, following):
        return Substitution({name: 0})(nbytes)
    return None


def _factored(peak: Size) -> Size:
    """c+max(a,b), which is shorter than max(a+c,b+c)."""
    atom = atom_of(peak)
    if not isinstance(atom, Extreme) or atom.sign < 0:
        return peak
    options = [terms_of(operand) for operand in atom.operands]
    common = from_terms({m: max(0, min(terms.get(m, 0) for terms in options)) for m in options[0]})
    return common + maximum(*(operand - common for operand in atom.operands))
