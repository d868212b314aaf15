"""Applying sizes to an analysis: by substitution where that is exact, and otherwise by a new walk."""

from __future__ import annotations

from collections.abc import Container, Mapping
from dataclasses import replace
from typing import NamedTuple

from shapewise.analysis.derivation import Derivation
from shapewise.analysis.empty import with_zeros_named
from shapewise.analysis.requirements import blame, clause_at, enforce, with_advice
from shapewise.dims import Dim, Size, Substitution, equal, exact_quotient, ge, le, symbols_of
from shapewise.dims.expr.atoms import symbols_in
from shapewise.dims.expr.core import bounds, factor_out
from shapewise.dims.solver.ties import Ties
from shapewise.errors import ShapeError, UsageError
from shapewise.infer.derive import Given
from shapewise.opkit.tensor import Fact
from shapewise.opkit.trace import Constraint, Trace


class Narrowing(NamedTuple):
    derivation: Derivation
    given: Given
    pending: Substitution  # to substitute: given sizes that the walk did not have, and fixed unknowns
    general: Derivation  # the walk with every symbol free, which knows the sizes that would run

    @staticmethod
    def of(derivation: Derivation) -> Narrowing:
        """With no size given."""
        return Narrowing(derivation, Given(), _with_fixed_unknowns(derivation.trace, {}), derivation)

    @property
    def symbols(self) -> dict[str, Dim]:
        """The input symbols, with or without a size."""
        return {**self.derivation.program.symbols, **self.given.symbols}

    @property
    def constraints(self) -> list[Constraint]:
        """The bounds on unknowns that have been given a size, followed by the walk's constraints."""
        trace, constraints = self.derivation.trace, []
        for size, node, bound, _ in trace.findings.unknowns:
            if str(size) in self.pending.sizes:
                inputs = [trace.facts.get(name) for name in node.inputs]
                constraints.append(Constraint((ge(size, int(bounds(size)[0])),), node, inputs))
                constraints += [] if bound is None else [Constraint((le(size, bound),), node, inputs)]
        return constraints + trace.findings.constraints

    @property
    def assumptions(self) -> list[str]:
        """The walk's assumptions, and one that the fixed unknowns have those sizes, which depends on the data."""
        findings, fixed = self.derivation.trace.findings, self.pending.sizes.keys() - self.given.sizes.keys()
        sizes = [f"{self.pending(size)} at {node.name!r}" for size, node, *_ in findings.unknowns if str(size) in fixed]
        listed = ", ".join(sizes[:3]) + (f" and {len(sizes) - 3} more" if sizes[3:] else "")
        return findings.assumptions + ([f"unknown sizes are the only ones that run: {listed}"] if sizes else [])

    def given_with(self, sizes: Mapping[str, Size], inputs: Mapping[str, Fact], added: Mapping[str, Dim]) -> Given:
        change = Substitution(sizes)
        try:
            earlier = {name: change(size) for name, size in self.given.sizes.items()}
        except ZeroDivisionError:
            raise UsageError("these sizes divide by zero") from None
        return Given({**earlier, **sizes}, {**self.given.inputs, **inputs}, {**self.given.symbols, **added})

    def further(self, sizes: Mapping[str, Size], inputs: Mapping[str, Fact], added: Mapping[str, Dim]) -> Narrowing:
        """`added` are the new symbols in `inputs`. Raises ShapeError where the model cannot run at these sizes."""
        derivation, symbols, given = self.derivation, {**self.symbols, **added}, self.given_with(sizes, inputs, added)
        pending = {name: size for name, size in given.sizes.items() if name in self.pending.sizes or name in sizes}
        of_inputs = [size for name, size in sizes.items() if name in symbols]
        # Formulas assume sizes of at least 1, and a size given as a formula may simplify them further.
        provisional = derivation.trace.findings.provisional
        try:
            if inputs or any(provisional or isinstance(size, Dim) or size == 0 for size in of_inputs):
                derivation, pending = self._walked_again(given, symbols, every_size=provisional or bool(given.inputs))
            put = _with_fixed_unknowns(derivation.trace, pending)
            narrowed = Narrowing(derivation, given, put, self.general if given.sizes else derivation)
            enforce(narrowed.constraints, put)
        except ShapeError as error:
            blamed = blame(error, self.general.trace)
            raise with_advice(error, self.general.trace.findings.clauses, given.sizes, blamed) from None
        return narrowed

    def _walked_again(
        self, given: Given, symbols: Container[str], every_size: bool
    ) -> tuple[Derivation, dict[str, Size]]:
        """A new walk, and the sizes that it did not have.

        It gets only those that it needs, so that a figure does not depend on the order in which sizes are given.
        """
        walked = {
            name: size
            for name, size in given.sizes.items()
            if name in symbols and (every_size or isinstance(size, Dim) or size == 0)
        }
        program, for_walk = self.derivation.program, replace(given, sizes=walked)
        try:
            derivation = Derivation(program, for_walk, self.derivation.what_if)
        except ShapeError as error:
            raise with_zeros_named(error, program, for_walk) from None
        if derivation.trace.findings.provisional and not every_size:
            return self._walked_again(given, symbols, every_size=True)
        return derivation, {name: size for name, size in given.sizes.items() if name not in walked}


def _with_fixed_unknowns(trace: Trace, sizes: Mapping[str, Size]) -> Substitution:
    """These sizes, and one for each unknown that has only one at which the model runs."""
    places = {str(unknown.symbol): at for at, unknown in enumerate(trace.findings.unknowns)}
    if not places:
        return Substitution(sizes)
    ties = Ties(sizes)
    for clause in trace.findings.clauses:
        if len(clause) == 1 and clause[0].sign == "==":
            for relation in clause_at(clause, ties.put):
                for name, size in _solved_for_unknown(relation.gap, places).items():
                    ties.add(name, size)
    return ties.put


def _solved_for_unknown(gap: Size, places: Mapping[str, int]) -> dict[str, Size]:
    """Solve `gap == 0` for its latest unknown, whose bounds may name the earlier ones."""
    name = max(symbols_of(gap) & places.keys(), key=places.__getitem__, default=None)
    if name is not None:
        count, rest = factor_out(gap, symbols_in([gap])[name])
        if name not in symbols_of(count) | symbols_of(rest) and equal(count, 0) is False:
            size = -rest // count if isinstance(count, int) else exact_quotient(-rest, count)
            if size is not None:
                return {name: size}
    return {}
