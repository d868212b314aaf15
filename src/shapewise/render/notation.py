"""Formulas as people write them: short letters, common factors taken out, powers, and three digits."""

from __future__ import annotations

import re
import sys
from collections import Counter
from fractions import Fraction
from functools import partial

from shapewise.analysis import SizedModel
from shapewise.analysis.samples import TrialSizes
from shapewise.cost.placeholders import known_part
from shapewise.dims import Size
from shapewise.dims.expr.atoms import Extreme, Quotient
from shapewise.dims.expr.core import Atom, Monomial, from_terms, terms_of
from shapewise.dims.expr.factoring import Polynomial, Term, factored, smoothed
from shapewise.render.page import Cell
from shapewise.render.text import safe, width_of, wrapped
from shapewise.units import amount

_SIGNS = "\N{MIDDLE DOT}", "\N{ALMOST EQUAL TO}", "\N{SUPERSCRIPT TWO}", "\N{SUPERSCRIPT THREE}"
_PLAIN_SIGNS = "*", "~", "^2", "^3"
_WIDEST = 70  # characters of a line that can still be taken in at a glance
_LONGEST_TRIED = 600  # characters of an exact formula
_NEAR = Fraction(4, 5)
_IMAGE_AXES = {2: "H", 3: "W"}


class Notation:
    """Its letters are given out as formulas need them, so the legend comes last."""

    def __init__(self, model: SizedModel) -> None:
        self._model, self.trial = model, TrialSizes(model)
        self._letters: dict[str, str] = {}
        encoding = (getattr(sys.stdout, "encoding", None) or "utf-8").lower()
        self._times, self._about, *self._powers = _SIGNS if encoding.startswith("utf") else _PLAIN_SIGNS
        self._used: set[str] = set()
        self._shown: dict[object, set[str]] = {}
        for name in model.symbols:
            self._letter(name)

    @property
    def legend(self) -> list[tuple[str, str]]:
        shown = set().union(*self._shown.values())
        return [(letter, name) for name, letter in self._letters.items() if name in shown and letter != name]

    def _letter(self, name: str) -> str:
        self._used.add(name)
        if name not in self._letters:
            place = place_of(self._model, name)
            by_axis = place and (
                "B"
                if place[1] == 0
                else _IMAGE_AXES.get(place[1])
                if len(self._model.shape(place[0]) or ()) == 4
                else None
            )
            words = re.findall("[A-Za-z]+", name) or ["X"]
            first = (by_axis if is_odd(name) and by_axis else words[0][0]).upper()
            choices = [
                first,
                *(first + word[0].lower() for word in words[1:]),
                *(f"{first}{n}" for n in range(2, len(self._letters) + 3)),
            ]
            taken = {*self._letters.values(), *self._model.free}
            self._letters[name] = name if len(name) <= 2 else next(each for each in choices if each not in taken)
        return self._letters[name]

    def cell(self, size: Size) -> Cell:
        """The formula where it fits, and else its leading behaviour."""
        if isinstance(known := known_part(size), int):
            return ""
        return partial(self._drawn, object(), known)

    def _drawn(self, cell: object, size: Size, width: int) -> list[str]:
        """A table tries a cell at several widths, and the letters of the last try are those on the screen."""
        lines = self._lines(size, width)
        self._shown[cell] = self._used
        return lines

    def _lines(self, size: Size, width: int) -> list[str]:
        self._used = set()
        if len(str(size)) <= _LONGEST_TRIED and width_of(exact := self.exact(size)) <= min(width, _WIDEST):
            return [exact]
        for terms, is_near in self._leading(size):
            self._used = set()
            short = self._sum(factored(terms))
            if width_of(text := f"{self._about} {short}" if is_near else f"{short} + ...") <= width:
                break
        return wrapped(text, width, 2)

    def exact(self, size: Size) -> str:
        """But for the rounding of its numbers."""
        return self._sum(factored(terms_of(size)))

    def _leading(self, size: Size) -> list[tuple[Polynomial, bool]]:
        """Shorter and shorter, each with whether it is still near the whole at the trial sizes.

        The term that is largest there stays, and so does the fastest to grow.
        """
        terms = smoothed(size, self.trial) or {(): Fraction(0)}
        weights = {each: abs(terms[each]) * self.trial(from_terms({each: 1})) for each in terms}
        ranked: list[Monomial] = sorted(terms, key=lambda each: -weights[each])
        fastest, whole = max(ranked, key=len), sum(weights.values())
        shares = (Fraction(1, 100), Fraction(1, 10), Fraction(2))
        choices = [[x for x in ranked if x in (ranked[0], fastest) or weights[x] >= each * whole] for each in shares]
        return [({x: terms[x] for x in kept}, sum(weights[x] for x in kept) >= _NEAR * whole) for kept in choices]

    def _sum(self, terms: tuple[Term, ...]) -> str:
        ordered = sorted(terms, key=lambda each: (each.count_ < 0, not (each.atoms or each.inner)))
        is_plain = not any(each.inner or each.atoms[1:] or abs(each.count_) >= 1000 for each in terms)
        gap = "" if is_plain else " "
        text = "".join(f"{gap}{'-' if each.count_ < 0 else '+'}{gap}{self._term(each)}" for each in ordered)
        return text.removeprefix(f"{gap}+{gap}").strip() or "0"

    def _term(self, term: Term) -> str:
        count, factors = abs(Fraction(term.count_)), []
        for atom, power in Counter(term.atoms).items():
            raised = "" if power == 1 else self._powers[power - 2] if power <= 3 else f"^{power}"
            factors.append(self._atom(atom) + raised)
        factors += [f"({self._sum(term.inner)})"] if term.inner else []
        number = amount(round(count)) if count >= 100 or count % 1 == 0 else f"{float(count):.3g}"
        return self._times.join(factors if count == 1 and factors else [number, *factors])

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, Extreme):
            return f"{'max' if atom.sign > 0 else 'min'}({', '.join(map(self.exact, atom.operands))})"
        if isinstance(atom, Quotient):
            top, bottom = (
                f"({x})" if re.search(f"[-+ {self._times}]", x) else x for x in map(self.exact, atom.operands)
            )
            return f"({top}//{bottom})"
        return safe(self._letter(next(iter(atom.names))))


def place_of(model: SizedModel, name: str) -> tuple[str, int] | None:
    """The first input and axis that is this symbol."""
    axes = ((each, axis, size) for each in model.inputs for axis, size in enumerate(model.shape(each) or ()))
    return next(((each, axis) for each, axis, size in axes if str(size) == name), None)


def is_odd(name: str) -> bool:
    """Whether it was made up by a tool, as `p2o.DynamicDimension.1` and `unk__12` are."""
    return re.search(r"[._]\d+$", name) is not None
