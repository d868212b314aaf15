"""Whether a formula grows with a symbol, read off its form. It decides what is too long for a search for a proof."""

from __future__ import annotations

from shapewise.dims.expr.atoms import Extreme, Quotient, Symbol
from shapewise.dims.expr.core import Atom, Size, atoms_of, bounds, factor_out, symbols_of, terms_of

_MOST_SPLITS = 4  # each one multiplies the work


def never_falls(size: Size, name: str, splits: int = _MOST_SPLITS) -> bool:
    """Whether it is proved that a larger value of the symbol never makes the size smaller."""
    terms = [(term, count) for term, count in terms_of(size).items() if any(name in atom.names for atom in term)]
    if all(count > 0 and all(atom.low >= 0 and _rises(atom, name) for atom in term) for term, count in terms):
        return True
    # Terms may cancel across a max: a+max(0,b-a) is max(a,b).
    for atom in atoms_of(size) if splits else ():
        if isinstance(atom, Extreme) and name in atom.names and not _rises(atom, name):
            count, rest = factor_out(size, atom)
            if isinstance(count, int):
                return all(never_falls(count * operand + rest, name, splits - 1) for operand in atom.operands)
    return False


def _rises(atom: Atom, name: str) -> bool:
    if isinstance(atom, Symbol) or name not in atom.names:
        return True
    if isinstance(atom, Quotient):
        is_steady = name not in symbols_of(atom.denominator) and bounds(atom.denominator)[0] >= 0
        return is_steady and never_falls(atom.numerator, name, 0)
    return isinstance(atom, Extreme) and all(never_falls(operand, name, 0) for operand in atom.operands)
