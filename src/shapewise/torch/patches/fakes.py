"""Element-wise operators and `expand` on fake tensors.

torch's own rules still work out types, devices and layouts. They get stand-ins whose dynamic sizes already agree,
so they have nothing to assume. The traced graph keeps the real operands.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor, _DispatchCacheKey
from torch.utils._pytree import tree_leaves, tree_map_only

from shapewise.torch.patches.sizes import Shape, Size, common_shape, largest, may_stretch, smallest, stretched, typical
from shapewise.torch.patches.switch import Function

aten = torch.ops.aten

# These broadcast like the operators that torch tags as pointwise.
_UNTAGGED = frozenset(
    getattr(aten, name)
    for names in (
        ("complex", "floor_divide", "masked_fill", "polar", "rsub", "where"),
        ("eq_", "ge_", "gt_", "le_", "lt_", "ne_"),
        ("copysign_", "floor_divide_", "heaviside_", "masked_fill_", "true_divide_"),
    )
    for name in names
)
_COPIES = frozenset({aten.copy, aten.copy_})


def dispatch(
    original: Function,
    mode: Any,
    func: Any,
    types: Any,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
) -> Any:
    kwargs = kwargs or {}
    if mode.shape_env is not None and isinstance(func, torch._ops.OpOverload):
        if func in (aten.expand.default, aten.expand_copy.default):
            with mode:
                args = (_expandable(args[0], args[1]), *args[1:])
        elif _is_elementwise(func) and "out" not in kwargs:
            with mode:
                args = _agreeing(func, args)
    return original(mode, func, types, args, kwargs)


def expand_meta(original: Function, tensor: Any, shape: Shape, **options: Any) -> Any:
    """Rules such as that of `baddbmm` expand meta tensors, out of the fake mode's sight."""
    return original(_expandable(tensor, shape), shape, **options)


def cache_key(original: Function, *args: Any, **kwargs: Any) -> Any:
    """Keeps results from inside the context apart from those outside it, in torch's fake-tensor cache."""
    return _DispatchCacheKey((*original(*args, **kwargs).key, __name__))


def _is_elementwise(func: Any) -> bool:
    return torch.Tag.pointwise in func.tags or func.overloadpacket in _UNTAGGED or func.overloadpacket in _COPIES


def _agreeing(func: Any, args: Sequence[Any]) -> Sequence[Any]:
    shapes = [leaf.shape for leaf in tree_leaves(args) if isinstance(leaf, FakeTensor) and leaf.layout == torch.strided]
    if len(shapes) < 2:
        return args
    first_is_fixed = func._schema.is_mutable or func.overloadpacket in _COPIES
    target = args[0].shape if first_is_fixed else common_shape(shapes)
    return tuple(tree_map_only(FakeTensor, lambda tensor: _stand_in(tensor, target), tuple(args)))


def _stand_in(tensor: Any, target: Shape) -> Any:
    """A tensor of the stretched shape, with its axes in the same order in memory."""
    shape = stretched(tensor.shape, target)
    if shape is None:
        return tensor
    steps = [typical(stride) for stride in tensor.stride()]
    strides: list[Size] = [0] * len(shape)
    step = 1
    for axis in sorted(range(len(shape)), key=lambda axis: (steps[axis], -axis)):
        if steps[axis]:
            strides[axis] = step
            step = step * largest(1, shape[axis])
    return torch.empty_strided(shape, strides, dtype=tensor.dtype, device=tensor.device)


def _expandable(tensor: Any, target: Shape) -> Any:
    """A view whose dynamic sizes are the target's. A stride is 0 where the size was 1, and as before otherwise."""
    shape = stretched(tensor.shape, target)
    if shape is None:
        return tensor
    strides = [
        stride * smallest(1, largest(0, old - 1)) if may_stretch(old, new) else stride
        for old, new, stride in zip(tensor.shape, shape, tensor.stride())
    ]
    return tensor.as_strided(shape, strides, tensor.storage_offset())
