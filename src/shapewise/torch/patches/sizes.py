"""Broadcasting torch's symbolic sizes without asking, and so without recording, what the example sizes are."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import reduce
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols, statically_known_true
from torch.utils._sympy.functions import Max

Size = Any  # an int or a torch.SymInt
Shape = Sequence[Size]


def largest(*sizes: Size) -> Size:
    """Python's own `max` would record which size is the larger in the example."""
    return reduce(torch.sym_max, sizes)


def smallest(*sizes: Size) -> Size:
    return reduce(torch.sym_min, sizes)


def _symbols(size: Size) -> set[Any]:
    return set(size.node.expr.free_symbols) if isinstance(size, torch.SymInt) else set()


def _never_one(size: Size) -> bool:
    # A symbol made outside the context starts at 2 by torch's convention, which says nothing about the model.
    return _symbols(size) <= size.node.shape_env.size_like and statically_known_true(size != 1)


def may_stretch(size: Size, target: Size) -> bool:
    """Whether `size` may be 1 on some inputs and equal to `target` on others.

    A constant, a size that depends on data, and two formulas in the same symbols (`n` and `2*(n//2)`) are left
    to torch: where they meet, the model has a real constraint.
    """
    own, other = _symbols(size), _symbols(target)
    if not own or not other or has_free_unbacked_symbols((size, target)):
        return False
    if own == other and not (is_broadcast(size) or is_broadcast(target)):
        return False
    return not _never_one(size) and not statically_known_true(size == target)


def is_broadcast(size: Size) -> bool:
    """Whether the size is the larger of several dynamic sizes."""
    if not isinstance(size, torch.SymInt):
        return False
    return any(sum(not argument.is_number for argument in maximum.args) > 1 for maximum in size.node.expr.atoms(Max))


def common_size(sizes: Iterable[Size]) -> Size:
    """What the dynamic sizes among these broadcast to; 1 if there are none."""
    common: Size = 1
    for size in filter(_symbols, sizes):
        if not _symbols(common):
            common = size
        elif may_stretch(common, size):
            common = largest(common, size) if may_stretch(size, common) else size
    return common


def common_shape(shapes: Sequence[Shape]) -> list[Size]:
    """`common_size` of each axis, with the shapes aligned at their ends."""
    rank = max(map(len, shapes), default=0)
    return [common_size(shape[axis] for shape in shapes if len(shape) >= -axis) for axis in range(-rank, 0)]


def stretched(shape: Shape, target: Shape) -> list[Size] | None:
    """The shape with each size that may stretch replaced by the target's; None if there is no such size."""
    sizes, changed = list(shape), False
    for axis in range(-min(len(shape), len(target)), 0):
        if may_stretch(shape[axis], target[axis]):
            sizes[axis], changed = target[axis], True
    return sizes if changed else None


def typical(size: Size) -> int:
    """The value where no symbol is 0 or 1, which orders strides as the example sizes may not."""
    symbols = _symbols(size)
    return int(size.node.expr.xreplace(dict.fromkeys(symbols, 1024))) if symbols else int(size)
