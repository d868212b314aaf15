"""What one run of a module does: the torch functions that it calls, with their shapes, and its tests of sizes."""

from __future__ import annotations

import traceback
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from functools import cached_property
from itertools import islice
from math import prod
from typing import Any, NamedTuple

import sympy
import torch
from torch.overrides import TorchFunctionMode

from shapewise.dims import Size, Substitution, symbol
from shapewise.errors import ModelError
from shapewise.opkit.trace import Clause
from shapewise.torch.expressions import Expressions
from shapewise.torch.lines import own_line
from shapewise.torch.patches.modes import HigherOrderOperator
from shapewise.torch.patches.python import is_called_by_tracing, reporting_tests
from shapewise.torch.positions import Positions
from shapewise.torch.rounding import exact_where

_LONGEST_FORMULA = 256  # terms and operators. Beyond it, torch takes minutes over one view


class SizeTest(NamedTuple):
    """A trace holds only where `clause` does. That is None for a test that has no formula."""

    clause: Clause | None
    symbols: Set[str]
    line: str
    is_branch: bool  # or else it turns a size into a number, as `int` does, or a split that counts its parts


class Calls:
    """The calls of a run. `sizes` are those of all their tensors in a row, with None for one that the data decides."""

    def __init__(self, kinds: Sequence[Any], sizes: Sequence[Size | None]) -> None:
        self.kinds, self.sizes = kinds, sizes

    def match(self, run: Calls, point: Mapping[str, int]) -> bool:
        """Whether these formulas, at the point, are the calls of a run at that point."""
        if self.kinds != run.kinds:
            return False
        put = Substitution(point)
        try:
            pairs = set(zip(self.sizes, run.sizes))
            return all(real is None or (size is not None and put(size) == real) for size, real in pairs)
        except ZeroDivisionError:
            return False

    def cover(self, other: Calls) -> bool:
        """For two dry runs: whether each call in `other` is matched here by one to that function, on no fewer bytes."""
        if None in self.sizes or None in other.sizes:
            return False
        pairs = [(self._bytes.get(name, []), theirs) for name, theirs in other._bytes.items()]
        return all(len(ours) >= len(theirs) and all(a >= b for a, b in zip(ours, theirs)) for ours, theirs in pairs)

    @cached_property
    def _bytes(self) -> dict[str, list[int]]:
        """For each function, the bytes of the tensors of each call, the largest first."""
        found, sizes = defaultdict(list), (int(size or 0) for size in self.sizes)
        for name, *tensors in self.kinds:
            found[name].append(sum(dtype.itemsize * prod(islice(sizes, rank)) for dtype, rank in tensors))
        return {name: sorted(each, reverse=True) for name, each in found.items()}


class Recording(TorchFunctionMode):
    """It is read after the run, which may have failed. Conditions are in the user's symbols."""

    def __init__(self, axes: Sequence[Mapping[int, str]]) -> None:
        super().__init__()
        self._axes, self._depth = axes, 0
        self._positions = Positions()
        self._kinds: list[object] = []
        self._sizes: list[Any] = []
        self._meanings: dict[str, Size] = {}
        self._expressions = Expressions(self._meanings)
        self._shape_env: Any = None
        self._branches: dict[Any, None] = {}
        self._conversions: dict[Any, None] = {}
        self._lines: dict[Any, str] = {}  # of both, in order
        self.ignored: Container[str] = ()  # the functions whose calls are left out
        self.remainders = 0  # the tests that hold one, over which torch is slow
        self.gave_up = False  # on a size whose formula grew too long
        self._measured: set[Any] = set()
        self.unreadable: set[str] = set()  # the symbols in a size or a test that has no formula, such as a root

    @contextmanager
    def watching(self, tensors: Sequence[torch.Tensor]) -> Iterator[None]:
        for tensor, names in zip(tensors, self._axes):
            for axis, name in names.items():
                if isinstance(size := tensor.shape[axis], torch.SymInt):
                    self._shape_env = size.node.shape_env
                    if size.node.expr.is_Symbol:
                        self._meanings.setdefault(str(size.node.expr), symbol(name))
        with self, reporting_tests(self._note_test):
            yield

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # A body of torch.cond may have no side effects, and whether the operator itself comes here depends on a cache.
        if torch.compiler.is_dynamo_compiling() or isinstance(func, HigherOrderOperator):
            return func(*args, **kwargs)
        self._depth += 1
        try:
            result = func(*args, **kwargs)
            name, made = getattr(func, "__name__", "").partition(".")[0], list(_tensors_in(result))
            self._positions.follow(name, args, kwargs, result)
            if (made or name == "__setitem__") and name not in self.ignored and not is_called_by_tracing():
                tensors = [*_tensors_in([*args, *kwargs.values()]), *made]
                self._kinds.append((name, *((each.dtype, each.dim()) for each in tensors)))
                self._sizes += [size for each in tensors for size in each.shape]
                self._require_short_formulas(made)
        finally:
            self._depth -= 1
        return result

    def forget_calls(self) -> None:
        """For a run that only leads up to another. Its tests of sizes still count."""
        self._kinds, self._sizes = [], []

    def _require_short_formulas(self, tensors: Sequence[torch.Tensor]) -> None:
        sizes: list[Any] = [size for each in tensors for size in each.shape]  # torch declares them all as integers
        formulas = {size.node.expr for size in sizes if type(size) is not int}
        for formula in formulas - self._measured:
            if sum(1 for _ in sympy.preorder_traversal(formula)) > _LONGEST_FORMULA:
                self.gave_up = True
                raise ModelError("a size's formula is too long")
        self._measured |= formulas

    def _note_test(self, shape_env: Any, expression: Any, outcome: Any) -> None:
        """Record a test of a size, unless an operator made it: those are mostly of layout, or else leave a guard."""
        if shape_env is not self._shape_env:
            return
        self.remainders += any("Mod" in type(each).__name__ for each in expression.atoms(sympy.Function))
        if not isinstance(expression, sympy.logic.boolalg.Boolean) or expression.is_Symbol:
            self._conversions[test := sympy.Eq(expression, outcome, evaluate=False)] = None
        elif not self._depth:
            self._branches[test := expression if outcome else sympy.Not(expression)] = None
        else:
            return
        if test not in self._lines:
            self._lines[test] = own_line(traceback.extract_stack())

    @property
    def used_floats(self) -> bool:
        """In any of the sizes and conditions read so far."""
        return self._expressions.used_floats

    def calls(self) -> Calls:
        expressions = [size if type(size) is int else size.node.expr for size in self._sizes]
        formulas = {each: self._formula(each) for each in set(expressions)}
        return Calls(self._kinds, [formulas[each] for each in expressions])

    def branches(self) -> list[Clause]:
        """How each test in the module's own code came out."""
        return self._clauses(self._branches)

    def tests(self) -> Iterator[SizeTest]:
        """The branches and the conversions, in the order in which they were met."""
        for test, line in self._lines.items():
            symbols = {str(self._meanings.get(str(each), "")) for each in test.free_symbols}
            if "" not in symbols:  # any other symbol stands for data
                is_readable = self._expressions.condition(sympy.srepr(test)) is not None
                for clause in self._clauses([test]) if is_readable else [None]:
                    yield SizeTest(clause, symbols, line, test in self._branches)

    def conversions(self) -> list[Clause]:
        """For each size that was turned into a number, that it is this number."""
        return self._clauses(self._conversions)

    def roundings(self, point: Mapping[str, int]) -> list[Clause]:
        """Conditions under which float rounding moves no size, and no test of one.

        Where there are none that hold at the point, the symbols concerned become unreadable. Call it after `calls`.
        """
        found, put = list[Clause](), Substitution(point)
        sizes = (size.node.expr for size in self._sizes if type(size) is not int)
        for expression in dict.fromkeys([*sizes, *self._branches, *self._conversions] if self.used_floats else []):
            texts = exact_where(sympy.srepr(expression))
            read = [None] if texts is None else list(map(self._expressions.condition, texts))
            clauses = [clause for each in read for clause in each or ()]
            if None in read or not all(any(each.map(put).decide() for each in clause) for clause in clauses):
                self._note_unreadable(expression)
            else:
                found += clauses
        return list(dict.fromkeys(found))

    def guards(self) -> list[Clause]:
        """All that torch has assumed of the sizes."""
        return self._clauses([guard.expr for guard in self._shape_env.guards] if self._shape_env else [])

    def _formula(self, expression: Any) -> Size | None:
        if type(expression) is int:
            return expression
        size = self._expressions.size(sympy.srepr(expression))
        if size is None:
            self._note_unreadable(expression)
        return size

    def _clauses(self, conditions: Any) -> list[Clause]:
        found: list[Clause] = []
        for condition in conditions:
            clauses = self._expressions.condition(sympy.srepr(condition))
            if clauses is None:
                self._note_unreadable(condition)
            found += [clause for clause in clauses or () if not any(each.decide() for each in clause)]
        return list(dict.fromkeys(found))

    def _note_unreadable(self, expression: Any) -> None:
        names = {str(each) for each in expression.free_symbols}
        if names <= self._meanings.keys():  # any other symbol stands for data
            self.unreadable |= {str(self._meanings[name]) for name in names}


def _tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for each in value:
            yield from _tensors_in(each)
