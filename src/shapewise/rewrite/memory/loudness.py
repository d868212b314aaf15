"""A piece may run where the whole would not, so the nodes that would stop refusing bad sizes stay whole."""

from __future__ import annotations

from shapewise.analysis import SizedModel
from shapewise.dims.solver.conditions import names_in
from shapewise.rewrite.engine.requirements import enforcers


def disarmed(before: SizedModel, after: SizedModel) -> set[int]:
    """The places in the file of the nodes whose requirements no node of `after` has."""
    kept, symbols = after.trace.findings.clauses, set(before.symbols)
    return {
        node.index
        for node, requirement in enforcers(before.trace)
        if names_in(requirement.clauses[requirement.place]) <= symbols and not requirement.follows_from(kept)
    }
