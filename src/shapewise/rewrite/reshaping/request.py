"""What the user wants of each input dimension, read from shapes, new names and values."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral

from shapewise.analysis import SizedModel
from shapewise.analysis.roles.names import symbol_role_by_name
from shapewise.analysis.roles.record import BATCH
from shapewise.analysis.sizes import is_range
from shapewise.dims import Dim, symbol, symbols_of
from shapewise.errors import UsageError, not_found
from shapewise.graph.records import Node
from shapewise.infer.inputs import declared_dims, fresh_name, is_placeholder


@dataclass
class Freed:
    """A symbol that takes the place of a fixed size."""

    old: int
    axes: list[tuple[str, int]] = field(default_factory=list)
    role: str | None = None  # set if the model has this symbol already; a new one's role follows from its name
    new: int | None = None  # set if it then gets another fixed size

    def counts_rows(self, name: str) -> bool:
        role = self.role or symbol_role_by_name(name)
        return role == BATCH if role else any(axis == 0 for _, axis in self.axes)


@dataclass
class ReshapeRequest:
    fixed: dict[str, int] = field(default_factory=dict)  # symbols that get a size
    freed: dict[str, Freed] = field(default_factory=dict)
    renamed: dict[str, str] = field(default_factory=dict)

    @property
    def changed(self) -> dict[str, int]:
        return new_sizes(self.freed)

    @property
    def goal(self) -> str:
        """The request in words, to follow "cannot" in a refusal."""
        varying = [name for name in self.freed if name not in self.changed]
        changes = [f"change {self.freed[name].old} to {name} = {size}" for name, size in self.changed.items()]
        return " and ".join([f"make {' and '.join(varying)} vary", *changes] if varying else changes)

    @property
    def has_lengths(self) -> bool:
        return bool(lengths_of(self.freed))


def new_sizes(freed: Mapping[str, Freed]) -> dict[str, int]:
    """The freed symbols that then get another fixed size."""
    return {name: each.new for name, each in freed.items() if each.new is not None}


def lengths_of(freed: Mapping[str, Freed]) -> dict[str, Freed]:
    """The freed symbols other than batches of 1, where each new row must give what the model gave for one."""
    return {name: each for name, each in freed.items() if each.old != 1 or not each.counts_rows(name)}


def batches_apart(nodes: Iterable[Node], batches: Mapping[str, Freed]) -> dict[str, list[Node]]:
    """The batches that meet no other in any node or input, each with the nodes that depend on its inputs."""
    reached: dict[str, list[Node]] = {name: [] for name in batches}
    owners: dict[str, str] = {}  # of a tensor. Where batches meet, any of them will do from there on
    meeting: set[str] = set()
    for name, each in batches.items():
        for tensor, _ in each.axes:
            if (other := owners.setdefault(tensor, name)) != name:
                meeting |= {name, other}
    for node in nodes:
        if names := {owners[tensor] for tensor in node.reads if tensor in owners}:
            meeting |= names if len(names) > 1 else set()
            reached[name := min(names)].append(node)
            owners.update(dict.fromkeys(filter(None, node.outputs), name))
    return {name: own for name, own in reached.items() if name not in meeting}


def request_of(model: SizedModel, inputs: Mapping[str, object], rename: Mapping[str, str]) -> ReshapeRequest:
    request, wanted = ReshapeRequest(), dict[str, int | str]()
    for old, new in rename.items():
        if old not in model.symbols:
            raise not_found("symbol", old, model.symbols)
        wanted[old] = _read_dim(new, f"the new name of {old}")
    for name, shape in inputs.items():
        if name not in model.inputs:
            raise not_found("input", name, model.inputs)
        if (before := model.shape(name)) is None:
            raise UsageError(f"input {name!r} is no tensor of a known rank")
        if not isinstance(shape, Sequence) or isinstance(shape, str) or len(shape) != len(before):
            needs = f"needs {len(before)} dimensions, not {shape!r}"
            raise UsageError(f"input {name!r} is {model.fact(name)!r}, so it {needs}")
        for axis, (size, typed) in enumerate(zip(before, shape)):
            dim = _read_dim(typed, f"axis {axis} of {name!r}")
            if isinstance(size, int):
                _free(request, model, size, dim, (name, axis))
            elif _own_name(model, name, axis) != dim and wanted.setdefault(_symbol(name, size), dim) != dim:
                raise UsageError(f"{size} is given twice, as {wanted[str(size)]} and as {dim}")
    request.fixed = {old: new for old, new in wanted.items() if isinstance(new, int)}
    request.renamed = {old: new for old, new in wanted.items() if isinstance(new, str) and new != old}
    for name, freed in request.freed.items():
        owners = [x for x in model.symbols if wanted.get(x, x) == name]
        for owner in owners:  # it is fixed at the old size, and then freed with the others
            request.fixed[owner] = freed.old
            request.renamed.pop(owner, None)
            _refuse_formulas(model, owner)
            freed.axes += axes_with(model, owner)
            freed.role = role_of(model, owner)
        if name in model.symbols and name not in owners:
            raise UsageError(f"{name} cannot be both a new dimension and one that is changed to {wanted[name]}")
    return request


def role_of(model: SizedModel, name: str) -> str | None:
    return BATCH if name in model.possible_batches else model.roles.symbols.get(name)


def axes_with(model: SizedModel, name: str) -> list[tuple[str, int]]:
    """The inputs' axes whose size is this symbol."""
    return list(model.axes_by_size.get(symbol(name), ()))


def _refuse_formulas(model: SizedModel, name: str) -> None:
    for size in (size for each in model.inputs for size in model.shape(each) or ()):
        if name in symbols_of(size) and size != symbol(name):
            raise UsageError(f"{name} is part of the dimension {size}, so a fixed axis cannot take that name")


def _own_name(model: SizedModel, name: str, axis: int) -> object:
    (value,) = (each for each in model.source.proto.graph.input if each.name == name)
    return (declared_dims(value.type) or [])[axis]


def _symbol(name: str, size: Dim) -> str:
    if len(size.symbols) != 1 or size != symbol(size.symbols[0]):
        raise UsageError(f"input {name!r} has the dimension {size}, which changes with its symbols: name those")
    return size.symbols[0]


def _read_dim(typed: object, what: str) -> int | str:
    if is_range(typed, ()):
        raise UsageError(f"{what} cannot be the range {typed}: a dimension has one size, or a name that takes any")
    is_readable = isinstance(typed, str | Integral | Dim) and not isinstance(typed, bool)
    text = str(typed).strip().strip("`") if is_readable else ""
    if text.isdecimal() and len(text) < 19:
        return int(text)
    if not text or is_placeholder(text):
        raise UsageError(f"{what} must be a whole number or a name such as batch, not {typed!r}")
    return text


def _free(request: ReshapeRequest, model: SizedModel, old: int, new: int | str, axis: tuple[str, int]) -> None:
    if new == old:
        return
    if isinstance(new, int):  # axes with the same old and new size share one symbol
        alike = (name for name, size in request.changed.items() if (request.freed[name].old, size) == (old, new))
        stem = "new_batch" if axis[1] == 0 and old == 1 else "new_length"
        name = next((x for x in alike if x.startswith(stem)), fresh_name(stem, [*model.symbols, *request.changed]))
        request.freed.setdefault(name, Freed(old)).new = new
    else:
        name = new
    if (freed := request.freed.setdefault(name, Freed(old))).old != old:
        raise UsageError(f"{name} cannot stand for both {freed.old} and {old}")
    freed.axes.append(axis)
