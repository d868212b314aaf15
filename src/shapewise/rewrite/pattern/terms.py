"""The terms that a pattern is made of. They are plain data: `matcher` gives them their meaning."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from types import EllipsisType
from typing import TypeAlias

from shapewise.errors import UsageError
from shapewise.rewrite.pattern.schemas import check_call

Operand: TypeAlias = "Pattern | float"
Axis: TypeAlias = int | str | EllipsisType  # a number, a shape variable, or any number of axes


@dataclass(frozen=True, eq=False)
class Pattern:
    """Stands for a value in the graph. `+`, `-`, `*` and `/` build arithmetic, and `|` gives alternatives."""

    def __add__(self, other: Operand) -> Pattern:
        return op.Add(self, other)

    def __sub__(self, other: Operand) -> Pattern:
        return op.Sub(self, other)

    def __rsub__(self, other: float) -> Pattern:
        return op.Sub(other, self)

    def __mul__(self, other: Operand) -> Pattern:
        """By a number, this also stands for a division by its inverse."""
        product = op.Mul(self, other)
        return product if isinstance(other, Pattern) or not other else product | op.Div(self, 1 / other)

    def __truediv__(self, other: Operand) -> Pattern:
        return op.Div(self, other) if isinstance(other, Pattern) or not other else self * (1 / other)

    def __rtruediv__(self, other: float) -> Pattern:
        return op.Div(other, self) | op.Reciprocal(self) if other == 1 else op.Div(other, self)

    def __neg__(self) -> Pattern:
        return op.Neg(self) | op.Mul(self, -1)

    def __or__(self, other: Operand) -> Pattern:
        options = (each.options if isinstance(each, Either) else (each,) for each in (self, _term(other)))
        return Either(tuple(option for each in options for option in each))

    __radd__, __rmul__ = __add__, __mul__

    def named(self, name: str) -> Pattern:
        """The same, with its value captured."""
        return Captured(self, _checked(name), is_node=False)

    def as_node(self, name: str) -> Pattern:
        """The same, with the node that produces it captured."""
        return Captured(self, _checked(name), is_node=True)

    def where(self, test: Callable[..., object], reason: str = "its condition does not hold") -> Pattern:
        """The same, where a test holds. That takes the Edit and then, by name, what is captured by then."""
        return Guarded(self, test, parameters_of(test), reason)

    @property
    def parts(self) -> Sequence[Pattern]:
        return ()

    @property
    def own_names(self) -> Iterator[str]:
        return iter(())

    @cached_property
    def names(self) -> frozenset[str]:
        """All that it can capture."""
        return frozenset(self.own_names).union(*(part.names for part in self.parts))

    @cached_property
    def last_operators(self) -> tuple[str, ...] | None:
        """The operators that may produce its value. None where it may be any value."""
        options = [part.last_operators for part in self.parts]
        if not options or None in options:
            return None
        return tuple(dict.fromkeys(name for each in options for name in each or ()))

    @cached_property
    def depth(self) -> int:
        """The nodes on its longest path."""
        return max((part.depth for part in self.parts), default=0) + isinstance(self, Call)


@dataclass(frozen=True, eq=False)
class Variable(Pattern):
    """Any value, but the same one wherever the name occurs. As an attribute, it captures that attribute."""

    name: str
    shape: tuple[Axis, ...] | None = None
    is_constant: bool = False

    @property
    def own_names(self) -> Iterator[str]:
        return (each for each in (self.name, *(self.shape or ())) if isinstance(each, str))


@dataclass(frozen=True, eq=False)
class Number(Pattern):
    """A constant of one element that is close to this value, and whose shape adds no axis to its node's result."""

    value: float


@dataclass(frozen=True, eq=False)
class Call(Pattern):
    """The first output of a node that has exactly these inputs. None stands for one that is left out."""

    op_types: tuple[str, ...]
    inputs: tuple[Pattern | None, ...]
    attributes: Mapping[str, object]
    is_open_ended: bool = False  # any further inputs may follow
    is_shared: bool = False

    def __getitem__(self, index: int) -> Pattern:
        """One of the node's outputs. Outputs of one Call belong to one node."""
        if type(index) is not int or index < 0:
            raise UsageError(f"an output is chosen by a whole number from 0, not by {index!r}")
        return Output(self, index)

    __iter__ = None  # or Python would iterate by index, for ever

    def shared(self) -> Call:
        """The same, though nodes outside the pattern read it too. It then stays in the graph."""
        return replace(self, is_shared=True)

    @property
    def parts(self) -> Sequence[Pattern]:
        return [each for each in self.inputs if each is not None]

    @property
    def own_names(self) -> Iterator[str]:
        return (each.name for each in self.attributes.values() if isinstance(each, Variable))

    @cached_property
    def last_operators(self) -> tuple[str, ...]:
        return self.op_types


@dataclass(frozen=True, eq=False)
class Either(Pattern):
    options: tuple[Pattern, ...]

    @property
    def parts(self) -> Sequence[Pattern]:
        return self.options


@dataclass(frozen=True, eq=False)
class _Around(Pattern):
    term: Pattern

    @property
    def parts(self) -> Sequence[Pattern]:
        return (self.term,)


@dataclass(frozen=True, eq=False)
class Output(_Around):
    term: Call
    index: int


@dataclass(frozen=True, eq=False)
class OptionalInput(_Around):
    """An input that the node may leave out."""


@dataclass(frozen=True, eq=False)
class Captured(_Around):
    name: str
    is_node: bool

    @property
    def own_names(self) -> Iterator[str]:
        yield self.name


@dataclass(frozen=True, eq=False)
class Guarded(_Around):
    test: Callable[..., object]
    parameters: tuple[str, ...]
    reason: str


ALWAYS_CAPTURED = frozenset(["node", "nodes"])  # the last node, and all of them


def parameters_of(function: Callable[..., object]) -> tuple[str, ...]:
    """The captures that it asks for, after the Edit."""
    return tuple(inspect.signature(function).parameters)[1:]


def _checked(name: str) -> str:
    if not isinstance(name, str) or not name.isidentifier() or name in ALWAYS_CAPTURED:
        raise UsageError(f"a capture's name must be an identifier other than 'node' and 'nodes', not {name!r}")
    return name


def _term(operand: object) -> Pattern:
    if isinstance(operand, Pattern):
        return operand
    if isinstance(operand, int | float):
        return Number(operand)
    raise UsageError(f"an input of a pattern is a pattern, a number, None or a last `...`, not {operand!r}")


def var(name: str, shape: Sequence[Axis] | None = None) -> Variable:
    """Any value. In `shape`, a name is a size that is proved equal wherever it occurs, and `...` is any axes."""
    if shape is None:
        return Variable(_checked(name))
    if isinstance(shape, str) or list(shape).count(...) > 1:
        raise UsageError(f"a shape is a list of sizes, names and at most one `...`, not {shape!r}")
    axes = tuple(each if each is ... or isinstance(each, int) else _checked(each) for each in shape)
    return Variable(_checked(name), axes)


def const(name: str, shape: Sequence[Axis] | None = None) -> Variable:
    """Any constant."""
    return replace(var(name, shape), is_constant=True)


def variables(names: str) -> list[Variable]:
    """`x, y = variables("x y")`."""
    return list(map(var, names.replace(",", " ").split()))


def optional(term: Operand) -> Pattern:
    """An input that may be left out. What it would capture is then None."""
    return OptionalInput(_term(term))


class _Operators:
    """`op.Relu(x)`, or `op("Conv", "ConvTranspose")(x, ...)` for any of several, or for one outside ai.onnx."""

    def __getattr__(self, op_type: str) -> Callable[..., Call]:
        if op_type.startswith("_"):
            raise AttributeError(op_type)
        return self(op_type)

    def __call__(self, *op_types: str) -> Callable[..., Call]:
        def call(*inputs: Operand | EllipsisType | None, **attributes: object) -> Call:
            is_open_ended = bool(inputs) and inputs[-1] is ...
            terms = tuple(None if each is None else _term(each) for each in inputs[: len(inputs) - is_open_ended])
            check_call(op_types, len(terms), is_open_ended, attributes)
            return Call(op_types, terms, attributes, is_open_ended)

        return call


op = _Operators()
