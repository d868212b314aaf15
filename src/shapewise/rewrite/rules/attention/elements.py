"""One element of a mask, worked out for indices that are formulas. It proves a mask causal, or without effect."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray
from onnx import helper

from shapewise.dims import Dim, Size, eq, ge, gt, le, lt, symbols_of
from shapewise.errors import UndecidedError
from shapewise.graph.dtypes import BOOL, INT32, INT64
from shapewise.opkit.tensor import Undetermined
from shapewise.rewrite.engine.edit import Edit, Refusal
from shapewise.rewrite.rules.layout.views import MOVES
from shapewise.rewrite.rules.operands import filler, input_at, operand


class Open(NamedTuple):
    """An element whose value does not follow from its indices."""

    symbols: frozenset[str]  # it depends only on these
    options: frozenset[float] | None = None  # all that it may be, where that is known


Element: TypeAlias = Size | float | Open
Index: TypeAlias = tuple[Element, ...]
_Functions: TypeAlias = dict[str, Callable[..., Any]]

_LARGEST_READ, _MOST_OPTIONS, _DEEPEST = 1 << 24, 8, 64
_EITHER = frozenset([0, 1])
_RELATIONS = {"Equal": eq, "Less": lt, "LessOrEqual": le, "Greater": gt, "GreaterOrEqual": ge}
_ARITHMETIC: _Functions = {"Add": operator.add, "Sub": operator.sub, "Mul": operator.mul, "Neg": operator.neg}
_NUMERIC: _Functions = {
    **_ARITHMETIC,
    "Equal": operator.eq,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "And": operator.and_,
    "Or": operator.or_,
    "Not": operator.not_,
    "Max": max,
    "Min": min,
}
# Each element is one of the first input's, or of any input's for Concat.
_PICKING = (*MOVES, "Slice", "Split", "Concat", "Tile", "Gather", "GatherND", "GatherElements")


def options_of(element: Element) -> frozenset[float] | None:
    return element.options if isinstance(element, Open) else None if isinstance(element, Dim) else frozenset([element])


def symbols_in(*elements: Element) -> frozenset[str]:
    each = (x.symbols if isinstance(x, Open) else symbols_of(x) if isinstance(x, Dim) else () for x in elements)
    return frozenset[str]().union(*each)


def _one_of(options: frozenset[float] | None, *causes: Element) -> Element:
    if options is not None and len(options) == 1:
        return next(iter(options))
    return Open(symbols_in(*causes), options if options and len(options) <= _MOST_OPTIONS else None)


def _any_of(elements: Sequence[Element], *causes: Element) -> Element:
    if not isinstance(elements[0], Open) and len(set(elements)) == 1:
        return elements[0]
    known = [each for each in map(options_of, elements) if each is not None]
    return _one_of(frozenset[float]().union(*known) if len(known) == len(elements) else None, *elements, *causes)


class Elements:
    def __init__(self, edit: Edit, uniform: Mapping[ir.Value, int]) -> None:
        """`uniform` gives the number with which some of the model's inputs are taken to be filled."""
        self._edit, self._uniform, self._depth = edit, uniform, 0
        self._known: dict[tuple[ir.Value, Index], Element] = {}

    def at(self, value: ir.Value, index: Index) -> Element:
        """`index` may be longer than the value's rank, and is broadcast."""
        fact = self._edit.fact(value)
        if fact.dims is None or self._depth > _DEEPEST:
            return Open(symbols_in(*index))
        index = tuple(0 if size == 1 else at for size, at in zip(fact.dims, index[len(index) - fact.rank :]))
        if (value, index) not in self._known:
            self._depth += 1
            try:
                found = self._derived(value, index)
            except (Undetermined, UndecidedError, Refusal):
                found = None
            self._depth -= 1
            unknown = Open(symbols_in(*index), _EITHER if fact.dtype == BOOL else None)
            self._known[value, index] = unknown if found is None else found
        return self._known[value, index]

    def _derived(self, value: ir.Value, index: Index) -> Element | None:
        edit, node, fact = self._edit, value.producer(), self._edit.fact(value)
        if edit.is_constant(value):
            return self._stored(value, index) if fact.size <= _LARGEST_READ else None
        if fact.dtype in (INT64, INT32, BOOL) and fact.item is not None:
            return fact.item  # type: ignore[no-any-return]
        if node is None:
            return self._uniform.get(value)
        if node.domain:
            return None
        if node.op_type in _NUMERIC:
            return self._computed(node, [self.at(each, index) for each in node.inputs if each])
        if node.op_type in _PICKING:
            return self._picked(node, value.index() or 0, index)
        return self._chosen(node, index) if node.op_type in ("Where", "Cast", "Trilu") else self._made(node, index)

    def _stored(self, value: ir.Value, index: Index) -> Element | None:
        """Of a constant that is uniform, counts up, or is one triangle of one number and one of another."""
        memory = self._edit.memory
        if ("form", value) not in memory:
            memory["form", value] = _form_of(np.asarray(self._edit.constant(value)))
        form: _Form = memory["form", value]
        varying = [index[axis] for axis in form.axes]
        if form.steps is not None and isinstance(varying[0], int | Dim):
            return form.steps[0] + form.steps[1] * varying[0]
        if form.triangle is not None:
            return self._by_diagonal(varying, *form.triangle)
        return _one_of(form.options, *varying)

    def _by_diagonal(self, index: Sequence[Element], diagonal: Size, lower: Element, upper: Element) -> Element:
        """`lower` on and below that diagonal, and `upper` above it."""
        row, column = index[-2:]
        is_lower = None
        if isinstance(row, int | Dim) and isinstance(column, int | Dim):
            is_lower = self._edit.decide(le(column - row, diagonal))
        return _any_of([lower, upper], row, column) if is_lower is None else lower if is_lower else upper

    def _computed(self, node: ir.Node, operands: Sequence[Element]) -> Element:
        name, dtype = node.op_type, self._edit.fact(node.inputs[0]).dtype
        sizes = [each for each in operands if isinstance(each, int | Dim)]
        if dtype == INT64 and len(sizes) == len(operands):
            if name in _ARITHMETIC:
                return _ARITHMETIC[name](*sizes)  # type: ignore[no-any-return]
            if name in _RELATIONS and (answer := self._edit.decide(_RELATIONS[name](*sizes))) is not None:
                return int(answer)
        known = [each for each in map(options_of, operands) if each is not None]
        if len(known) < len(operands) or (len(operands) == 1 and name in ("Max", "Min")):
            return _one_of(_EITHER if name in _RELATIONS else None, *operands)
        typed = helper.tensor_dtype_to_np_dtype(dtype).type
        with np.errstate(all="ignore"):
            results = [np.asarray(_NUMERIC[name](*map(typed, each))) for each in product(*known)]
        return _one_of(_as_options(np.array(results)), *operands)

    def _chosen(self, node: ir.Node, index: Index) -> Element | None:
        edit, first = self._edit, self.at(operand(node), index)
        if node.op_type == "Trilu":
            diagonal = 0 if input_at(node, 1) is None else edit.fact(node.inputs[1]).item
            if diagonal is None:
                return None
            if node.attributes.get_int("upper", 1):
                return self._by_diagonal(index, diagonal - 1, 0, first)
            return self._by_diagonal(index, diagonal, first, 0)
        if node.op_type == "Cast":
            dtype, options = edit.fact(node.outputs[0]).dtype, options_of(first)
            if options is None:
                return _one_of(_EITHER if dtype == BOOL else None, first)
            with np.errstate(all="ignore"):
                converted = np.array(list(options)).astype(helper.tensor_dtype_to_np_dtype(dtype))
            return _one_of(_as_options(converted), first)
        if not isinstance(first, Open | Dim):
            return self.at(operand(node, 1 if first else 2), index)
        # masked_fill(x.bool(), c) leaves only the zeros of x.
        is_own_test = _before_casts(edit, operand(node)) is _before_casts(edit, operand(node, 2))
        chosen = self.at(operand(node, 1), index)
        return _any_of([chosen, 0 if is_own_test else self.at(operand(node, 2), index)], first)

    def _made(self, node: ir.Node, index: Index) -> Element | None:
        edit, name, x = self._edit, node.op_type, operand(node)
        if name == "ConstantOfShape":
            return _one_of(_as_options(filler(node)))
        if name == "Range":
            start, step = (edit.fact(node.inputs[at]).item for at in (0, 2))
            is_whole = all(isinstance(each, int | Dim) for each in (start, step, index[0]))
            return start + step * index[0] if is_whole and edit.fact(x).dtype == INT64 else None
        return self.at(x, index) if name in ("Expand", "Identity") else None

    def _picked(self, node: ir.Node, output: int, index: Index) -> Element:
        """The element of an input that the node's index map names, or any of those that it may be."""
        known, unknown = self._edit.index_map(node), Open(symbols_in(*index))
        point = {axis: (at, at + 1) for axis, at in enumerate(index) if isinstance(at, int | Dim)}
        boxes, found = known.needed(point, output, clipped=False), []
        is_joined = node.op_type == "Concat"
        for at in range(len(node.inputs) if is_joined else 1):
            shape = self._edit.fact(node.inputs[at]).shape
            places = {axis: start for axis, (start, stop) in boxes[at].items() if stop - start == 1}
            shifted = [each.input_axis for each in known.slides if each.input == at and each.input_axis in places]
            if not is_joined or not any(self._is_outside(places[axis], shape[axis]) for axis in shifted):
                found.append(self.at(operand(node, at), tuple(places.get(axis, unknown) for axis in range(len(shape)))))
        if len(found) > 1:
            return _any_of(found, *([index[each.axis] for each in known.slides] or index))
        return found[0] if found else unknown

    def _is_outside(self, position: Size, size: Size) -> bool:
        return self._edit.holds(lt(position, 0)) or self._edit.holds(ge(position, size))


def _before_casts(edit: Edit, value: ir.Value) -> ir.Value:
    """Past any Casts to bool."""
    while (cast := edit.producer(value, "Cast", shared=True)) and edit.fact(value).dtype == BOOL:
        value = operand(cast)
    return value


class _Form(NamedTuple):
    axes: list[int]  # along which a constant varies
    options: frozenset[float] | None
    steps: tuple[int, int] | None = None  # the first element, and the step
    triangle: tuple[int, float, float] | None = None  # the last diagonal of the lower part, and what fills each


def _as_options(array: NDArray[Any]) -> frozenset[float] | None:
    distinct = np.unique(array.astype(np.int64 if array.dtype.kind in "iub" else np.float64))
    return frozenset(distinct.tolist()) if len(distinct) <= _MOST_OPTIONS and not np.isnan(distinct).any() else None


def _form_of(array: NDArray[Any]) -> _Form:
    if not array.size or array.dtype.kind == "O":
        return _Form(list(range(array.ndim)), None)
    axes = [axis for axis in range(array.ndim) if (array != array.take([0], axis)).any()]
    core = array[tuple(slice(None) if axis in axes else 0 for axis in range(array.ndim))]
    form = _Form(axes, _as_options(core))
    if len(axes) == 1 and core.dtype == np.int64 and len(set(np.diff(core).tolist())) == 1:
        return form._replace(steps=(int(core[0]), int(core[1] - core[0])))
    if len(axes) == 2 and form.options and len(form.options) == 2:
        is_lower = core == core[-1, 0]
        diagonal = int(is_lower[0].sum()) - 1 if is_lower[0, 0] else -int(is_lower[:, 0].argmax())
        if np.array_equal(is_lower, np.tri(len(core), core.shape[1], diagonal, bool)):
            lower = next(each for each in form.options if each == core[-1, 0])
            return form._replace(triangle=(diagonal, lower, next(iter(form.options - {lower}))))
    return form
