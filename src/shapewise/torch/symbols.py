"""What torch's symbols (s77, u0) stand for: the input dimensions, their ranges, and sizes that depend on the data."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import partial

from shapewise.dims import Dim, Size, Substitution, eq, ge, le, symbol, symbols_of
from shapewise.infer.inputs import fresh_name
from shapewise.io.formulas import DataSize, Rounded
from shapewise.opkit.tensor import Shape
from shapewise.opkit.trace import Clause
from shapewise.torch.expressions import Expressions, axis_key
from shapewise.torch.rounding import exact_where, in_floats
from shapewise.torch.schema import Described, Json, scalars_in, tensors_in, written

_SYMBOL = re.compile(r"Symbol\('(\w+)'")
_TRACED_FROM = 2  # torch assumes that each size is at least this, but accepts 0 and 1 at run time
_UNBOUNDED = 2**62


class Symbols:
    """Symbols here may be 0, so that no formula loses what it says of an empty tensor."""

    def __init__(self, described: Described) -> None:
        self._described, self._graph = described, described.module["graph"]
        self._meanings: dict[str, Size] = {}
        self._sizes: dict[str, Size] = {}
        self._invented: list[DataSize] = []
        self.expressions = Expressions(self._meanings)
        self.holders: dict[str, str] = {}  # for each input symbol, the first input that has it
        self.inputs: dict[str, Shape] = {}
        self.constraints: list[Clause] = []
        self._taken = {*described.names.values()}
        self._read_inputs()

    def _read_inputs(self) -> None:
        axes: list[tuple[str, str, int | None, Json]] = []
        for argument, path in self._described.user_inputs():
            for name in tensors_in(argument):
                self.inputs[name] = ()
                sizes = self._graph["tensor_values"][name]["sizes"]
                axes += [(name, path, axis, written(size)) for axis, size in enumerate(sizes)]
            if name := argument.get("as_sym_int", {}).get("as_name"):
                self.inputs[name] = ()
                axes.append((name, path, None, scalars_in(argument, self._graph)[0]))
        tensors = [name for name in self.inputs if name in self._graph["tensor_values"]]
        self._given: dict[tuple[str, int | None], str] = {
            (name, axis): text for name, each in zip(tensors, self._described.axes) for axis, text in each.items()
        }
        own: dict[tuple[str, int | None], Size] = {}
        # An axis that is a symbol by itself names it, in preference to one that is derived from it.
        for name, _, axis, text in sorted(axes, key=lambda entry: not str(entry[3]).startswith("Symbol")):
            for root in _SYMBOL.findall(str(text)):
                if root not in self._meanings and (size := self._name(root, text, name, axis)) is not None:
                    own[name, axis] = size
        for name, path, axis, text in axes:
            size = own.get((name, axis), self.expressions.size(str(text)))
            if size is None:
                size = self._new_symbol(f"{name}_{axis}")
            if (name, axis) in self._given and size != (named := symbol(self._given[name, axis], 0)):
                self.constraints.append((eq(named, size),))  # the code has pinned it, or tied it to another
                size = named
            if axis is not None:
                self.inputs[name] += (size,)
            self._meanings[axis_key(path, axis)] = size
            for each in sorted(symbols_of(size)):
                self.holders.setdefault(each, name)
        self._merge_equal_axes()

    def _merge_equal_axes(self) -> None:
        """Axes that the program requires to be equal are one symbol, unless the user has named both."""
        named = {*self._described.names.values(), *self._given.values()}
        for guard in self._described.guards:
            for (left, sign, right), *others in self.expressions.condition(guard) or ():
                order = [name for name in self.holders if symbol(name, 0) in (left, right)]
                order.sort(key=lambda name: name not in named)
                if sign == "==" and not others and len(order) == 2 and order[1] not in named:
                    change = Substitution({order[1]: symbol(order[0], 0)})
                    self._meanings.update({key: change(size) for key, size in self._meanings.items()})
                    self.inputs = {name: tuple(map(change, shape)) for name, shape in self.inputs.items()}
                    self.constraints = [tuple(each.map(change) for each in clause) for clause in self.constraints]
                    self.expressions = Expressions(self._meanings)
                    del self.holders[order[1]]

    def _name(self, root: str, text: str, tensor: str, axis: int | None) -> Size | None:
        """Give one of torch's symbols its meaning. Returns the axis's size where that is a symbol of its own."""
        if root in self._described.names:
            self._meanings[root] = symbol(fresh_name(self._described.names[root], ()), 0)
            return None
        given, hint = self._given.get((tensor, axis)), tensor if axis is None else f"{tensor}_{axis}"
        size = self._meanings[root] = symbol(given, 0) if given else self._new_symbol(hint)
        derived = self.expressions.size(text)
        if derived is not None:
            offset, next_size = (Substitution({str(size): at})(derived) for at in (0, 1))
            if isinstance(step := next_size - offset, int) and step > 0 and derived == step * size + offset:
                self._meanings[root] = (size - offset) // step
                self.constraints += [(eq((size - offset) % step, 0),), (ge(size, offset),)]
                return size
        return None

    def _new_symbol(self, hint: str) -> Dim:
        self._taken.add(name := fresh_name(hint, self._taken))
        return symbol(name, 0)

    def limits(self) -> Iterator[Clause]:
        """The range constraints on the inputs, as far as the program enforces them."""
        yield from self.constraints
        for text, bounds in self._described.ranges.items():
            if (size := self.expressions.size(text)) is not None:
                low, high = _bounds(bounds)
                if low is not None and low > _TRACED_FROM:
                    yield (ge(size, low),)
                if high is not None:
                    yield (le(size, high),)

    def meet(self, text: Json) -> None:
        """Make an unknown of each new symbol in an expression, if torch knows that it is not negative."""
        for name in _SYMBOL.findall(text) if isinstance(text, str) else ():
            if name not in self._meanings and name in self._described.ranges:
                low, high = _bounds(self._described.ranges[name])
                if low is not None and low >= 0:
                    self._meanings[name] = self._invent(name, low, high)

    def _invent(self, hint: str, low: int, high: int | None, rounded: Rounded | None = None) -> Dim:
        size = self._new_symbol(hint)
        self._invented.append(DataSize(str(size), low, high, rounded))
        return size

    def take_invented(self) -> list[DataSize]:
        """The unknowns since the last call, each with its bounds."""
        invented, self._invented = self._invented, []
        return invented

    def shape(self, meta: Json) -> Shape:
        return tuple(self._size(written(size)) for size in meta["sizes"])

    def _size(self, text: int | str) -> Size:
        if isinstance(text, int):
            return text
        if text not in self._sizes:
            self.meet(text)
            size = self.expressions.size(text)
            # A module's tracer keeps the sizes that rounding moves out of the region. A program has no region.
            if size is not None and not self._described.axes and exact_where(text) != ():
                operands = {name: self._meanings[name] for name in _SYMBOL.findall(text)}
                size = self._invent("size", 0, None, Rounded(size, operands, partial(in_floats, text)))
            self._sizes[text] = self._invent("size", 0, None) if size is None else size
        return self._sizes[text]

    def strides(self, meta: Json) -> list[Size | None]:
        return [n if isinstance(n, int) else self.expressions.stride(n) for n in map(written, meta["strides"])]

    def checkpoint(self) -> tuple[int, int]:
        return len(self._meanings), len(self._sizes)

    def forget_since(self, checkpoint: tuple[int, int]) -> None:
        """The unknowns of a branch mean nothing outside it."""
        for table, length in zip((self._meanings, self._sizes), checkpoint):
            while len(table) > length:
                table.popitem()


def _bounds(bounds: Json) -> tuple[int | None, int | None]:
    low, high = bounds["min_val"], bounds["max_val"]
    return low, None if high is None or high >= _UNBOUNDED else high
