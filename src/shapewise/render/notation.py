"""Formulas as people write them: short letters with a legend, repeated parts named once, and three digits."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import cache, cached_property, partial
from itertools import chain, count
from typing import NamedTuple

from shapewise.analysis import SizedModel
from shapewise.analysis.samples import SampleSizes
from shapewise.cost.placeholders import known_part
from shapewise.dims import Size
from shapewise.dims.expr.core import Atom
from shapewise.graph.dtypes import name_of
from shapewise.opkit.tensor import Fact, Tensor
from shapewise.render.figures import AT_LEAST
from shapewise.render.leading import leading_forms
from shapewise.render.page import UNLIMITED, Cell, Page
from shapewise.render.spelling import Spelling, repeated_parts
from shapewise.render.text import SIGNS, Signs, safe, width_of, wrapped
from shapewise.render.wording import axis_behind, is_odd

_WIDEST, _WIDEST_EXACT, _LEAST_SAVED = 70, 48, 8  # characters: of any formula, and of one that is always shown whole
_LONGEST_TRIED = 600  # characters of an exact formula
_MOST_PARTS, _SHORTEST_PART, _LONGEST_PART = 3, 8, 32  # with a name, in one formula; and their characters
_IMAGE_AXES = {2: "H", 3: "W"}


class _Written(NamedTuple):
    text: str
    names: frozenset[str] = frozenset()  # of the symbols that have a letter in it
    parts: tuple[Atom, ...] = ()


class Notation:
    """One for each screen. Its letters are given out as formulas need them, so the legend comes last."""

    def __init__(
        self,
        model: SizedModel,
        signs: Signs = SIGNS,
        *,
        in_full: bool = False,
        near: Mapping[str, object] | None = None,
    ) -> None:
        """`in_full` leaves formulas as they are. `near` are the sizes at which a short form should be close."""
        self._model, self._signs, self._in_full = model, signs, in_full
        given = {name: size for name, size in (near or {}).items() if isinstance(size, int)}
        self.sample = SampleSizes(model, given)
        self._letters: dict[str, str] = {}
        self._taken = dict.fromkeys(model.free, 0)  # and each letter, with its place in the legend
        self._numbered = cache(_numbered)  # each goes on where it stopped, for models with thousands of symbols
        self._parts: dict[Atom, str] = {}
        self._shown: dict[object, _Written] = {}
        self._formula = cache(self._shortened)
        self._leading = cache(lambda size: list(leading_forms(size, self.sample)))  # a table tries several widths
        for name in model.symbols:
            self._letter(name)

    def text(self, size: Size, width: int = _WIDEST) -> str:
        """The formula where it fits, and else its leading behaviour."""
        return self._recorded(object(), partial(self._formula, size), width)

    def cell(self, size: Size) -> Cell:
        """As `text`, for a table that has the number beside it. Empty where the size is just that number."""
        return "" if isinstance(known := known_part(size), int) else self._cell(partial(self._formula, known))

    def shape_text(self, fact: Fact, width: int = _WIDEST) -> str:
        """In the model's own names where they fit, since those are what --at takes, and else in letters."""
        return self._recorded(object(), partial(self._shape, fact), width)

    def shape_cell(self, fact: Fact) -> Cell:
        return self._cell(partial(self._shape, fact))

    def dims_cell(self, shapes: Sequence[Sequence[Size] | None]) -> Cell:
        """Several shapes without their types."""
        return self._cell(partial(self._shapes, "", shapes))

    def without_odd_names(self, text: str) -> str:
        """Text that holds formulas, with a letter for each name that a tool made up."""
        if self._in_full or (names := self._odd_names) is None:
            return text
        self._shown[object()] = _Written(text, frozenset(names.findall(text)))
        return names.sub(lambda found: self._letter(found[0]), text)

    @cached_property
    def _odd_names(self) -> re.Pattern[str] | None:
        odd = [re.escape(name) for name in self._model.symbols if is_odd(name)]
        return re.compile(rf"(?<![\w.])(?:{'|'.join(odd)})(?![\w.])") if odd else None

    def explained(self, size: Size, width: int = _WIDEST) -> tuple[str, list[str]]:
        """As `text`, with a legend of its own."""
        written = self._formula(size, width)
        return written.text, self._legend_of([written])

    def shape_explained(self, fact: Fact, width: int = _WIDEST) -> tuple[str, list[str]]:
        written = self._shape(fact, width)
        return written.text, self._legend_of([written])

    @property
    def legend(self) -> list[str]:
        return self._legend_of(self._shown.values())

    def _legend_of(self, shown: Collection[_Written]) -> list[str]:
        names = frozenset[str]().union(*(each.names for each in shown))
        parts = dict.fromkeys(part for each in shown for part in each.parts)
        letters = [
            f"{letter} = {safe(name)}" + (f" ({safe(axis)})" if (axis := axis_behind(self._model, name)) else "")
            for name in sorted(names, key=lambda name: self._taken[self._letter(name)])
            if (letter := self._letter(name)) != name
        ]
        return letters + [f"{self._parts[part]} = {self._definition(part).text}" for part in parts]

    def draw_legend(self, page: Page) -> None:
        if legend := self.legend:
            for line in _listed([f"where {legend[0]}", *legend[1:]], page.width - 2):
                page.paragraph(line, "dim")

    def _cell(self, write: Callable[[int], _Written]) -> Cell:
        cell = object()
        return lambda width: wrapped(self._recorded(cell, write, width), width, UNLIMITED if self._in_full else 3)

    def _recorded(self, place: object, write: Callable[[int], _Written], width: int) -> str:
        """Keep each cell's last text. A table tries several widths, and the legend needs the letters of the last."""
        self._shown[place] = written = write(width)
        return written.text

    # Forms

    def _shortened(self, size: Size, width: int) -> _Written:
        known = known_part(size)
        if known != size:
            written = self._formula(known, width - len(AT_LEAST))
            return _Written("unknown") if known == 0 else written._replace(text=AT_LEAST + written.text)
        if self._in_full:
            return _Written(safe(str(size)))
        exact = self._exact_form(size)
        if exact and width_of(exact.text) <= min(width, _WIDEST_EXACT):
            written = exact
        else:
            forms = list(self._leading_forms(size))
            written = next((each for each in forms if width_of(each.text) <= min(width, _WIDEST)), forms[-1])
            # An approximation is worth it only where it is a good deal shorter.
            if exact and width_of(exact.text) <= min(width, width_of(written.text) + _LEAST_SAVED):
                written = exact
        self._parts |= self._names_for(written.parts)
        return written

    def _exact_form(self, size: Size) -> _Written | None:
        if len(str(size)) > _LONGEST_TRIED:
            return None
        lengths = {part: len(self._definition(part).text) for part in repeated_parts(size)}
        parts = tuple(part for part, length in lengths.items() if _SHORTEST_PART <= length <= _LONGEST_PART)
        return self._spelt(lambda spelling: spelling.formula(size), parts) if len(parts) <= _MOST_PARTS else None

    def _leading_forms(self, size: Size) -> Iterator[_Written]:
        for terms, is_near, later in self._leading(size):
            near, far = (self._spelt(partial(Spelling.polynomial, terms=each)) for each in (terms, later))
            text = near.text if is_near else f"{near.text} + ..."
            text = f"max({text}, {far.text})" if later else text
            yield _Written(f"{self._signs.about} {text}" if is_near or later else text, near.names | far.names)

    def _shape(self, fact: Fact, width: int) -> _Written:
        if isinstance(fact, Tensor) and fact.dims:
            return self._shapes(name_of(fact.dtype), [fact.dims], width)
        return _Written(safe(repr(fact)))

    def _shapes(self, dtype: str, shapes: Sequence[Sequence[Size] | None], width: int) -> _Written:
        def joined(spell: Callable[[Size], str]) -> str:
            return " ".join("?" if dims is None else f"{dtype}[{','.join(map(spell, dims))}]" for dims in shapes)

        whole = safe(joined(str))
        if self._in_full or width_of(whole) <= min(width, _WIDEST):
            return _Written(whole)
        axes = {size: self._axis(size) for dims in shapes for size in dims or ()}
        return _Written(joined(lambda size: axes[size].text), frozenset[str]().union(*(x.names for x in axes.values())))

    def _axis(self, size: Size) -> _Written:
        if len(str(size)) <= _LONGEST_TRIED:
            exact = self._spelt(lambda spelling: spelling.formula(size), rounds=False)
            if len(exact.text) <= 2 * _WIDEST_EXACT:
                return exact
        return next(self._leading_forms(size))

    def _definition(self, part: Atom) -> _Written:
        return self._spelt(lambda spelling: spelling.definition(part))

    def _spelt(self, spell: Callable[[Spelling], str], parts: tuple[Atom, ...] = (), rounds: bool = True) -> _Written:
        names = {name for part in parts for name in part.names}

        def letter(name: str) -> str:
            names.add(name)
            return safe(self._letter(name))

        text = spell(Spelling(self._signs, letter, self._names_for(parts), rounds))
        return _Written(text, frozenset(names), parts)

    # Letters

    def _letter(self, name: str) -> str:
        if name not in self._letters:
            words = re.findall("[A-Za-z]+", name) or ["X"]
            first = (self._letter_of_axis(name) if is_odd(name) else None) or words[0][0].upper()
            choices = chain([first], (first + word[0].lower() for word in words[1:]), self._numbered(first))
            self._letters[name] = letter = name if len(name) <= 2 else self._first_free(choices)
            self._taken[letter] = len(self._letters)
        return self._letters[name]

    def _letter_of_axis(self, name: str) -> str | None:
        if (place := self._model.input_axes.get(name)) is None:
            return None
        tensor, axis = place
        is_image = len(self._model.shape(tensor) or ()) == 4
        return "B" if axis == 0 else _IMAGE_AXES.get(axis) if is_image else None

    def _names_for(self, parts: Iterable[Atom]) -> dict[Atom, str]:
        """A part is named after its symbol, in lower case: h for (H+31)//32."""
        names: dict[Atom, str] = {}
        for part in parts:
            first = self._letter(min(part.names))[0].lower() if len(part.names) == 1 else "u"
            first = first if first.isascii() and first.isalpha() and first != "k" else "u"  # k is a thousand
            names[part] = self._parts.get(part) or self._first_free(chain([first], _numbered(first)), names.values())
        return names

    def _first_free(self, choices: Iterable[str], others: Iterable[str] = ()) -> str:
        of_parts = {*self._parts.values(), *others}
        return next(each for each in choices if each not in self._taken and each not in of_parts)


def _numbered(letter: str) -> Iterator[str]:
    return (f"{letter}{number}" for number in count(2))


def _listed(items: list[str], width: int) -> list[str]:
    """Lines that end between the items."""
    lines = [items[0]]
    for item in items[1:]:
        if width_of(f"{lines[-1]}, {item},") <= width:
            lines[-1] += f", {item}"
        else:
            lines[-1:] = [f"{lines[-1]},", item]
    return lines
