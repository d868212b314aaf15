"""What a Source keeps of the module that it was traced from, so that other sizes can be traced too."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from shapewise.dims import Size
from shapewise.dims.solver.conditions import Clause

if TYPE_CHECKING:
    from shapewise.io.source import Source

TESTS_NODE = "size_tests"  # the guard node that holds what the module's Python code found of the sizes


class Tracer(Protocol):
    """A module as it was when first analysed. A point gives each input symbol a number."""

    @property
    def progress(self) -> object:
        """A value that changes whenever the tracer learns something that may change a later answer."""

    def trace(
        self, sizes: Mapping[str, Size], near: Mapping[str, int], outputs: Sequence[str], *, as_numbers: bool = False
    ) -> Source:
        """A trace that holds at these sizes, with the free symbols at `near` if the module runs there.

        Its outputs take the names in `outputs`, if they are as many. `as_numbers` keeps no given size a symbol.
        Raises ShapeError where the module does not run.
        """

    def runs(self, point: Mapping[str, int]) -> bool:
        """False only if a run at the point raises."""

    def does_as_much(self, point: Mapping[str, int], other: Mapping[str, int]) -> bool:
        """Whether a run at the point makes every call that one at the other makes, on tensors at least as large."""

    def integers(self) -> list[int]:
        """Those that the module's code and attributes hold, in order. A test that leaves no guard may use one."""

    def failing_region(self, point: Mapping[str, int]) -> list[Clause]:
        """For a point at which it does not run: the sizes that take the same path to the same error."""


@dataclass(frozen=True, eq=False)
class Traced:
    """One path through the module's code. The graph's guard nodes say at which sizes it is taken."""

    tracer: Tracer
    example: Mapping[str, int]  # the point at which it was traced
    branches: tuple[Clause, ...]  # how each test of a size in Python came out
    numbers: frozenset[str]  # the symbols that the code used as numbers, as `range(n)` does: they have many paths
