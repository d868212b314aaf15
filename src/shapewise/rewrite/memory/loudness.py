"""A piece may run where the whole would not, so the nodes that would stop refusing bad sizes stay whole."""

from __future__ import annotations

from collections.abc import Iterable

from shapewise.analysis import SizedModel
from shapewise.analysis.flow import Member
from shapewise.dims.solver.conditions import names_in
from shapewise.rewrite.engine.requirements import enforcers


def disarmed(before: SizedModel, after: SizedModel, members: Iterable[Member]) -> set[int]:
    """The places in the file of the nodes whose requirements no node of `after` is proved to have.

    A size that depends on the data may have another name there. Only `members`, which are cut, must answer for those.
    """
    kept, symbols = after.trace.findings.clauses, set(before.symbols)
    cut = {member.node.index for member in members}
    return {
        node.index
        for node, requirement in enforcers(before.trace)
        if node.index in cut or names_in(requirement.clauses[requirement.place]) <= symbols
        if not requirement.follows_from(kept)
    }
