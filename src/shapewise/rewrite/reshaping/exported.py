"""The sizes at which a model was exported, from a requirement that pins its dynamic dimensions."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from shapewise.analysis import SizedModel
from shapewise.analysis.requirements import clause_at
from shapewise.dims import Condition, Substitution, examples, ge, ne, nearest, symbol
from shapewise.dims.solver.conditions import names_in
from shapewise.opkit.trace import Constraint

LARGE = 2**20  # a symbol that can be this large is not pinned


def old_sizes(
    model: SizedModel, pin: Constraint, names: Sequence[str], known: Mapping[str, int]
) -> tuple[dict[str, int], bool]:
    """The export size of each symbol in `names`, and whether those are only a guess. Empty where none is found."""
    given = {name: known[name] for name in names if name in known}
    for sizes in (given, *_spelt_out(pin, names)):
        if len(sizes) == len(names) and Condition(pin.clause).map(Substitution(sizes)).decide():
            return sizes | given, False
    if not (rest := [name for name in names if name not in given]):
        return {}, True
    # Where broadcasting allows 1 or 16, the export had 16. An image was most likely square.
    related = model.clause_groups.around(names_in(pin.clause))
    clauses = [clause_at(each, Substitution(given)) for each in (pin.clause, *related.clauses)]
    alike = Substitution(dict.fromkeys(rest, symbol(rest[0])))
    found = nearest([clause_at(clauses[0], alike)], {rest[0]: LARGE})
    sizes = dict.fromkeys(rest, found[0][rest[0]]) if found else {}
    differs = tuple(ne(symbol(name), size) for name, size in sizes.items())
    not_broadcast = [(ge(symbol(name), 2),) for name in rest] if len(pin.clause) > 1 else []
    is_guess = not sizes or bool(examples([*clauses, *not_broadcast, differs], model.symbols_among(related.names), 1))
    return sizes | given if sizes else {}, is_guess


def _spelt_out(pin: Constraint, names: Sequence[str]) -> Iterator[dict[str, int]]:
    """A Reshape that leaves the first or the last axes as they are has their old sizes in its target."""
    x, target, *_ = (*pin.inputs, None)
    if pin.node.op_type != "Reshape" or not x or not target or not x.dims or not target.values:
        return
    symbols = {symbol(name): name for name in names}
    for order in (slice(None), slice(None, None, -1)):
        sizes = {}
        for place, (size, entry) in enumerate(zip(x.dims[order], target.values[order])):
            if size in symbols and isinstance(entry, int) and (entry > 1 or (entry == 1 and not place)):
                sizes[symbols[size]] = entry
            elif size != entry:
                break
        if tuple(map(Substitution(sizes), x.dims)) != target.values:  # nobody writes a Reshape that does nothing
            yield sizes
