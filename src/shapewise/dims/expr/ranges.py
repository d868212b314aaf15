"""Simplifying sizes for symbols that are known to lie in a narrower range than their own."""

from __future__ import annotations

from collections.abc import Mapping

from shapewise.dims.expr import atoms
from shapewise.dims.expr.core import Size, factor_out, from_atom
from shapewise.dims.expr.division import exact_quotient
from shapewise.dims.expr.substitution import Substitution


def within(size: Size, narrower: Mapping[str, Size]) -> Size:
    """The size without the operands of min and max that cannot win. `narrower` gives a symbol tighter bounds."""
    if not narrower or not atoms.has_extremes(size):
        return size
    own = {name: from_atom(atom) for name, atom in atoms.symbols_in([size]).items()}
    return Substitution(own)(Substitution(narrower)(size))


def on_multiples(size: Size, name: str, least: int, step: int) -> Size:
    """The size for a symbol that is a multiple of `step`, where that makes it shorter."""
    own = atoms.symbols_in([size]).get(name)
    if own is None:
        return size
    whole, count = from_atom(own), atoms.Symbol.of(f"\0{name}", least // step, None)  # a name that no model uses
    counted = Substitution({name: step * from_atom(count)})(size)
    each, rest = factor_out(counted, count)
    if (share := exact_quotient(each, step)) is not None:
        counted = whole * share + rest
    return min(size, Substitution({count.name: whole // step})(counted), key=lambda form: len(str(form)))
