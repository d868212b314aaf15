"""A model's inputs as people export them, and the symbols that they name."""

from __future__ import annotations

import re
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple

from onnx import NodeProto, TensorShapeProto, TypeProto

from shapewise.dims import Dim, Size, Substitution, ge, parse, symbol
from shapewise.dims.expr.core import bounds
from shapewise.dims.expr.printer import PLAIN_NAME
from shapewise.errors import LimitError, UsageError
from shapewise.graph.build import require_text
from shapewise.graph.records import Node, Signature
from shapewise.io.formulas import Formulas
from shapewise.io.source import Source
from shapewise.opkit.containers import OptionalValue, TensorSequence, from_type
from shapewise.opkit.tensor import Fact, Tensor
from shapewise.opkit.trace import Constraint

INPUT = Signature("input")  # of the node that stands for a graph input in a requirement
# What exporters write for "some size", which says nothing of two dimensions that share it.
_PLACEHOLDER = re.compile(
    r"[\W_]*(none|null|nil|nan|n/a|unk|unknown|undefined|unspecified|any|dyn|dynamic|variable)?[\W_]*|\s*-\d+\s*",
    re.IGNORECASE,
)


def declared_dims(proto: TypeProto) -> list[int | str | None] | None:
    """A tensor's declared dimensions, with None for each placeholder. None where it declares no rank."""
    if proto.HasField("optional_type"):
        return declared_dims(proto.optional_type.elem_type)
    if not proto.tensor_type.HasField("shape"):
        return None
    return [_declared_dim(dim) for dim in proto.tensor_type.shape.dim]


def is_placeholder(name: str) -> bool:
    return _PLACEHOLDER.fullmatch(name) is not None


def _declared_dim(dim: TensorShapeProto.Dimension) -> int | str | None:
    if name := dim.dim_param:
        require_text([name])
        return None if is_placeholder(name) else name
    return dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else None


def fresh_name(hint: str, taken: Container[str]) -> str:
    """An identifier like `hint` that is not taken."""
    name = re.sub(r"\W+", "_", hint, flags=re.ASCII).strip("_")
    if not name[:1].isalpha():
        name = f"dim_{name}"
    while name in taken:
        name += "_"
    return name


class Inputs(NamedTuple):
    facts: dict[str, Fact]  # for each input that has no default
    symbols: dict[str, Dim]  # in the order in which they appear
    assumptions: list[str]  # one for each name that is taken for a formula


def read_inputs(source: Source, stored: Container[str], *, trust_formulas: bool = True) -> Inputs:
    """Without `trust_formulas`, a name such as `past + 1` says only that the axes which have it are equal."""
    declared = [(v.name, v.type, declared_dims(v.type)) for v in source.proto.graph.input if v.name not in stored]
    names = [dim for *_, dims in declared for dim in dims or () if isinstance(dim, str)]
    if source.is_onnx:
        meanings = _meanings(names)
        formulas = {name for name, size in meanings.items() if size != symbol(name)}
    else:  # an exported program checks its inputs against their formulas, so they are no assumptions
        meanings, formulas = _exported_meanings(names, source.formulas), set()
    facts: dict[str, Fact] = {}
    symbols: dict[str, Dim] = {name: symbol(name) for name in source.formulas.symbols}
    assumptions = []
    for name, proto, dims in declared:
        shape: list[Size] = []
        for axis, dim in enumerate(dims or ()):
            if dim in formulas and trust_formulas:
                assumptions.append(f"axis {axis} of {name!r} is {meanings[dim]}, as its name says")
            elif dim is None or dim in formulas:
                own = fresh_name(f"{name}_{axis}", meanings)
                meanings[own] = meanings[dim or own] = symbols[own] = symbol(own)
                dim = dim or own
            formulas.discard(str(dim))
            size = meanings[dim] if isinstance(dim, str) else dim
            if isinstance(size, Dim) and size.symbols == (dim,):
                symbols[str(dim)] = size
            shape.append(size)
        facts[name] = from_type(proto) if dims is None else shaped(from_type(proto), shape)
        if isinstance(sequence := facts[name], TensorSequence):
            length = fresh_name(f"{name}_length", meanings)
            meanings[length] = symbols[length] = symbol(length)
            item = Tensor(sequence.dtype, _fixed_dims(proto.sequence_type.elem_type))
            facts[name] = TensorSequence(sequence.dtype, ((symbols[length], item),))
    return Inputs(facts, symbols, assumptions)


def input_constraints(inputs: Mapping[str, Fact]) -> Iterator[Constraint]:
    """A dimension that is a formula, such as total-past, cannot be negative."""
    for name, fact in inputs.items():
        content = fact.content if isinstance(fact, OptionalValue) else fact
        sizes = [count for count, _ in content.runs or ()] if isinstance(content, TensorSequence) else content.dims
        for size in sizes or ():
            if bounds(size)[0] < 0:
                yield Constraint((ge(size, 0),), Node(INPUT, (), (name,), -1, NodeProto()), (fact,))


def _fixed_dims(proto: TypeProto) -> list[int] | None:
    """The shape that all tensors of a sequence share. None if an axis is dynamic, since they may differ on it."""
    dims = declared_dims(proto)
    fixed = [dim for dim in dims or () if isinstance(dim, int)]
    return fixed if fixed == dims else None


def shaped(fact: Fact, shape: Iterable[Size]) -> Fact:
    if isinstance(fact, OptionalValue):
        return OptionalValue(shaped(fact.content, shape), fact.present)
    return Tensor(fact.dtype, shape)


def _exported_meanings(names: Iterable[str], formulas: Formulas) -> dict[str, Size]:
    """The translation's symbols may be 0. Those of an analysis are at least 1."""
    symbols: dict[str, Size] = {name: symbol(name) for name in formulas.symbols}
    put = Substitution(symbols)
    return symbols | {name: put(formulas.sizes[name]) for name in names}


def _meanings(names: Iterable[str]) -> dict[str, Size]:
    """Each name is a symbol, unless it is a formula in the others."""
    meanings: dict[str, Size] = {name: symbol(name) for name in names}
    plain = {name: size for name, size in meanings.items() if PLAIN_NAME.fullmatch(name)}
    for name in meanings.keys() - plain.keys():
        with suppress(UsageError, LimitError):
            if isinstance(size := parse(name, plain), Dim):
                meanings[name] = size
    return meanings
