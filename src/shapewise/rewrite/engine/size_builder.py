"""Nodes that compute formulas from the shapes of a graph's inputs, each part once."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from itertools import groupby

import onnx_ir as ir

from shapewise.dims import Dim, Size, at_least
from shapewise.dims.expr.atoms import Extreme, Quotient
from shapewise.dims.expr.core import Atom, atom_of, atoms_of, from_atom, from_terms, terms_of
from shapewise.opkit.tensor import Shape, Tensor
from shapewise.rewrite.engine.building import extreme
from shapewise.rewrite.engine.edit import Edit, Refusal


class SizeBuilder:
    def __init__(self, edit: Edit, others: Sequence[ir.Value] | None = ()) -> None:
        """Sizes are read from the model's inputs, and then from `others`. With None, call `learn` for each."""
        self._edit = edit
        self._made: dict[Hashable, ir.Value] = {}
        self._shapes: dict[ir.Value, Shape] = {}
        self._axes: dict[Size, tuple[ir.Value, int]] = {}
        for value in (*edit.main_graph.inputs, *others) if others is not None else ():
            self.learn(value, edit.fact(value).dims or ())

    def learn(self, value: ir.Value, shape: Shape) -> None:
        """A size is read from the first tensor that has it."""
        self._shapes[value] = shape
        self._axes = {size: (value, axis) for axis, size in enumerate(shape)} | self._axes

    def can_build(self, fact: Tensor) -> bool:
        return all(map(self._can_build, fact.elements))

    def vector(self, sizes: Sequence[Size]) -> ir.Value:
        """A vector of these sizes. Raises Refusal where no known shape gives one of them."""
        if missing := [size for size in sizes if not self._can_build(size)]:
            raise Refusal(f"no tensor at hand has the size {missing[0]}")
        return self._vector(tuple(sizes))

    def _can_build(self, size: Size) -> bool:
        return size in self._axes or all(map(self._can_build_atom, atoms_of(size)))

    def _can_build_atom(self, atom: Atom) -> bool:
        if from_atom(atom) in self._axes:
            return True
        if isinstance(atom, Quotient):  # Div truncates, and the divisor must not be 0
            top, bottom = atom.operands
            return bool(at_least(top, 0) and at_least(bottom, 1)) and self._can_build(top) and self._can_build(bottom)
        return isinstance(atom, Extreme) and self._edit.opset >= 12 and all(map(self._can_build, atom.operands))

    def tensor(self, fact: Tensor) -> ir.Value:
        """A scalar or a vector with these values."""
        return self._vector(fact.elements) if fact.rank else self.scalar(fact.item)

    def scalar(self, size: Size) -> ir.Value:
        """A scalar for any formula in the known sizes, even one that `can_build` rejects as not worth its nodes."""
        if isinstance(size, int):
            return self._edit.store(size)
        return self._once(("scalar", size), lambda: self._scalar(size))

    def _once(self, key: Hashable, make: Callable[[], ir.Value]) -> ir.Value:
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def _scalar(self, size: Size) -> ir.Value:
        if size in self._axes and (size,) not in self._made and self._edit.opset < 15:
            value, axis = self._axes[size]
            return self._edit.add("Gather", self._shape(value), axis)
        return self._edit.add_with_axes("Squeeze", self._vector((size,)), [0])

    def _shape(self, value: ir.Value) -> ir.Value:
        return self._once(self._shapes[value], lambda: self._edit.add("Shape", value))

    def _vector(self, sizes: tuple[Size, ...]) -> ir.Value:
        if Dim not in map(type, sizes):
            return self._edit.store(list(map(int, sizes)))
        return self._once(sizes, lambda: self._from_one_input(sizes) or self._computed(sizes))

    def _from_one_input(self, sizes: tuple[Size, ...]) -> ir.Value | None:
        edit = self._edit
        for value, dims in self._shapes.items():
            if all(size in dims for size in sizes):
                axes = list(map(dims.index, sizes))
                if sizes == dims:
                    return self._shape(value)
                if edit.opset >= 15 and axes == list(range(axes[0], axes[-1] + 1)):
                    return edit.add("Shape", value, start=axes[0], end=axes[-1] + 1)
                return edit.add("Gather", self._shape(value), axes)
        return None

    def _computed(self, sizes: tuple[Size, ...]) -> ir.Value:
        if len(sizes) == 1:
            return self._polynomial(sizes[0])
        pieces: list[ir.Value] = []
        for symbolic, run in groupby(sizes, lambda size: isinstance(size, Dim)):
            group = tuple(run)
            pieces += [self._vector((size,)) for size in group] if symbolic else [self._vector(group)]
        return self._edit.add("Concat", *pieces, axis=0)

    def _polynomial(self, size: Size) -> ir.Value:
        atom, edit = atom_of(size), self._edit
        if isinstance(atom, Quotient):
            top, bottom = (self._vector((each,)) for each in atom.operands)
            if not (at_least(atom.operands[0], 0) and at_least(atom.operands[1], 1)):  # Div truncates, and Mod floors
                top = edit.add("Sub", top, edit.add("Mod", top, bottom))
            return edit.add("Div", top, bottom)
        if isinstance(atom, Extreme):
            return extreme(edit, "Max" if atom.sign > 0 else "Min", *(self._vector((x,)) for x in atom.operands))
        if atom is not None:
            raise Refusal(f"no tensor at hand has the size {size}")
        *others, (monomial, count) = sorted(terms_of(size).items(), key=lambda term: (term[1] < 0, not term[0]))
        if others:
            return self._combine(
                "Add" if count > 0 else "Sub", from_terms(dict(others)), from_terms({monomial: abs(count)})
            )
        if count != 1:
            return self._combine("Mul", from_terms({monomial: 1}), count)
        return self._combine("Mul", from_terms({monomial[:-1]: 1}), from_atom(monomial[-1]))

    def _combine(self, op_type: str, *operands: Size) -> ir.Value:
        return self._edit.add(op_type, *(self._vector((operand,)) for operand in operands))
