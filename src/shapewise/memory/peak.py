"""The most activation bytes that are live at once, as a formula."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import NamedTuple

from shapewise.cost.placeholders import known_part, placeholder
from shapewise.dims import Size, Substitution, at_least, maximum, symbols_of, total
from shapewise.dims.atoms import Extreme
from shapewise.dims.core import Terms, atom_of, from_terms, terms_of
from shapewise.memory.lifetimes import Buffer, Lifetimes
from shapewise.ops.trace import Body

_UNKNOWN = placeholder("bytes", "peak")


class Moment(NamedTuple):
    """A node at which the peak may fall, and the bytes that are live while it runs."""

    position: int
    nbytes: Size


class Profile:
    """Tensors of unknown size are left out of each moment, and stand in the peak as one placeholder."""

    def __init__(self, lifetimes: Lifetimes) -> None:
        self.lifetimes = lifetimes
        self._owned = [buffer for buffer in lifetimes.buffers if not buffer.borrowed]
        self._incomplete = any(buffer.nbytes is None for buffer in self._owned)
        self.inside = {at: self._inside(at, bodies) for at, bodies in lifetimes.bodies.items()}

    @cached_property
    def peak(self) -> Size:
        peak = _factored(maximum(*(moment.nbytes for moment in self.candidates)))
        return peak + _UNKNOWN if self._incomplete else peak

    @cached_property
    def candidates(self) -> list[Moment]:
        """The moments that no other one covers term by term."""
        kept: list[tuple[int, Terms]] = []
        for at, live in self._moments(only_crests=True):
            if not any(_covers(other, live) for _, other in reversed(kept)):
                kept = [*(pair for pair in kept if not _covers(live, pair[1])), (at, dict(live))]
        return [Moment(at, from_terms(terms)) for at, terms in kept] or [Moment(0, 0)]

    def by_node(self) -> list[Size]:
        """The bytes that are live while each node runs."""
        return [from_terms(dict(live)) for _, live in self._moments(only_crests=False)][: self.lifetimes.end]

    def position(self, weigh: Callable[[Size], int]) -> int:
        """Where the peak falls, for sizes at which `weigh` gives each formula's value."""
        return max(self.candidates, key=lambda moment: weigh(moment.nbytes)).position

    def live_at(self, position: int) -> list[Buffer]:
        """A buffer that takes another's place at this very node is counted as that other."""
        return [b for b in self._owned if b.start + (b.overwrites is not None) <= position <= b.last]

    def _moments(self, only_crests: bool) -> Iterator[tuple[int, Terms]]:
        """What is live at each node: one dictionary, which changes. A crest comes after a rise and before a fall."""
        end = self.lifetimes.end
        rises: dict[int, list[Size]] = {}
        falls: dict[int, list[Size]] = {}
        for buffer in self._owned:
            start = buffer.start + (buffer.overwrites is not None)
            if buffer.nbytes is not None and start <= buffer.last:
                rises.setdefault(start, []).append(buffer.nbytes)
                falls.setdefault(buffer.last, []).append(buffer.nbytes)
        for at, nbytes in self.inside.items():
            rises.setdefault(at, []).append(nbytes)
            falls.setdefault(at, []).append(nbytes)
        live: Terms = {}
        risen: int | None = None
        for at in sorted(rises.keys() | falls.keys()) if only_crests else range(end + 1):
            if at in rises:
                _add(live, rises[at], 1)
                risen = min(at, max(end - 1, 0))
            if not only_crests:
                yield at, live
            elif risen is not None and at in falls:
                yield risen, live
                risen = None
            _add(live, falls.get(at, ()), -1)

    def _inside(self, at: int, bodies: list[Lifetimes]) -> Size:
        """What a node's bodies need beyond the node's own outputs."""
        node, step = self.lifetimes.trace.graph.nodes[at], self.lifetimes.trace.steps[at]
        peaks = []
        for body, lifetimes in zip(step.bodies, bodies):
            peak = Profile(lifetimes).peak
            largest = in_largest_turn(known_part(peak), body)
            self._incomplete |= largest is None or known_part(peak) != peak
            peaks.append(0 if largest is None else largest)
        if repeats(step.bodies):
            return maximum(*peaks)
        # A body that runs once makes the node's outputs, so they are part of its peak.
        outputs = (self.lifetimes.buffer_of[name].nbytes for name in node.outputs if name in self.lifetimes.buffer_of)
        return maximum(0, maximum(*peaks) - total(size for size in outputs if size is not None))


def repeats(bodies: tuple[Body, ...]) -> bool:
    """Whether a node gathers its outputs over several turns, as a loop does."""
    return any(not body.is_call and bool(body.trace.graph.inputs) for body in bodies)


def in_largest_turn(nbytes: Size, body: Body) -> Size | None:
    """The most that a size reaches over a loop's turns, where it only grows or only shrinks."""
    if body.counter is None or (name := str(body.counter)) not in symbols_of(nbytes):
        return nbytes
    following = Substitution({name: body.counter + 1})(nbytes)
    if at_least(following, nbytes):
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


def _add(live: Terms, sizes: list[Size] | tuple[()], sign: int) -> None:
    for size in sizes:
        for monomial, count in terms_of(size).items():
            if updated := live.get(monomial, 0) + sign * count:
                live[monomial] = updated
            else:
                del live[monomial]


def _covers(larger: Terms, smaller: Terms) -> bool:
    """A quick proof that one polynomial is at least the other."""
    if any(larger.get(monomial, 0) < count for monomial, count in smaller.items()):
        return False
    surplus = [(monomial, count) for monomial, count in larger.items() if count != smaller.get(monomial, 0)]
    surplus += [(monomial, 0) for monomial in smaller.keys() - larger.keys()]
    return all(count >= smaller.get(m, 0) and all(atom.low >= 0 for atom in m) for m, count in surplus)
