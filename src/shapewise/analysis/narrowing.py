"""Sizes given to an analysis: put into its walk where that is exact, and else walked again."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from shapewise.analysis.derivation import Derivation
from shapewise.analysis.requirements import enforce, with_advice
from shapewise.dims import Dim, Size, Substitution, ge, le
from shapewise.errors import ShapeError
from shapewise.infer.derive import Given
from shapewise.ops.tensor import Fact
from shapewise.ops.trace import Need


class Narrowing(NamedTuple):
    derivation: Derivation
    given: Given
    pending: Substitution  # those of the given sizes that the walk did not have
    general: Derivation  # the walk with every symbol free, which knows the sizes that would run

    def further(self, sizes: Mapping[str, Size], inputs: Mapping[str, Fact]) -> Narrowing:
        """Raises ShapeError where the model cannot run at these sizes."""

        def joined(earlier: Mapping[str, Size]) -> dict[str, Size]:
            return {**{name: change(size) for name, size in earlier.items()}, **sizes}

        change, derivation, program = Substitution(sizes), self.derivation, self.derivation.program
        given = Given(joined(self.given.sizes), {**self.given.inputs, **inputs})
        pending = joined(self.pending.sizes)
        of_inputs = [size for name, size in sizes.items() if name in program.symbols]
        # Formulas hold for sizes of at least 1, and a tie may let them simplify further.
        provisional = derivation.trace.findings.provisional
        try:
            if inputs or any(provisional or isinstance(size, Dim) or size == 0 for size in of_inputs):
                derivation = Derivation(program, given, derivation.what_if)
                pending = {name: size for name, size in given.sizes.items() if name not in program.symbols}
            narrowed = Narrowing(derivation, given, Substitution(pending), self.general if given.sizes else derivation)
            enforce([*narrowed._bounds_on_unknowns(), *derivation.trace.findings.needs], narrowed.pending)
        except ShapeError as error:
            raise with_advice(error, self.general.trace.findings.needs, given.sizes) from None
        return narrowed

    def _bounds_on_unknowns(self) -> list[Need]:
        """What the sizes given for unknowns must meet."""
        trace, needs = self.derivation.trace, []
        for size, node, bound in trace.findings.unknowns:
            if str(size) in self.given.sizes:
                inputs = [trace.facts.get(name) for name in node.inputs]
                needs.append(Need((ge(size, 0),), node, inputs))
                needs += [] if bound is None else [Need((le(size, bound),), node, inputs)]
        return needs
