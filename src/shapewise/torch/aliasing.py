"""Which ATen calls give a tensor that lives in their first argument's memory."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import accumulate
from operator import mul
from typing import NamedTuple

from shapewise.dims import Size
from shapewise.opkit.tensor import Shape
from shapewise.ops.aten.call import words
from shapewise.torch.schema import Json

# These show a part of the memory, repeat it, or show it in another order. No output may overwrite such a view.
REARRANGING = words("""
    transpose t permute movedim moveaxis swapaxes swapdims mT mH numpy_T matrix_H adjoint slice select narrow split
    split_with_sizes unsafe_split unsafe_split_with_sizes chunk unsafe_chunk tensor_split hsplit vsplit dsplit unbind
    expand expand_as broadcast_to broadcast_tensors meshgrid as_strided diagonal unfold real imag view_as_real
    view_as_complex transpose_ t_ as_strided_
""")
ONE_FOR_EACH = words("broadcast_tensors meshgrid")  # each output is a view of the operand in its place
_WHOLE = words("""
    view view_as _unsafe_view _reshape_alias unflatten squeeze unsqueeze squeeze_ unsqueeze_ alias detach detach_
    lift_fresh atleast_1d atleast_2d atleast_3d positive conj _conj resolve_conj resolve_neg
""")
_RESHAPING = words("reshape reshape_as flatten ravel")
_CONVERTING = words("contiguous to type_as")
_DROPOUTS = words("dropout feature_dropout alpha_dropout feature_alpha_dropout")
_AUGMENTED = words("__iand__ __ior__ __ixor__ __ilshift__ __irshift__")


class Layout(NamedTuple):
    kind: Json  # the element type and the device
    shape: Shape
    strides: Sequence[Size | None]

    @property
    def axes(self) -> list[tuple[Size, Size | None]]:
        """Each size with its stride, from the last. The stride of an axis of 1 says nothing."""
        return [(size, stride) for size, stride in zip(self.shape, self.strides) if size != 1][::-1]

    @property
    def is_contiguous(self) -> bool:
        sizes = [size for size, _ in self.axes]
        return [stride for _, stride in self.axes] == list(accumulate([1, *sizes], mul))[:-1]

    def permuted(self, order: Sequence[int]) -> Layout:
        return Layout(self.kind, tuple(self.shape[at] for at in order), [self.strides[at] for at in order])


def is_view(operator: str, arguments: Mapping[str, object], source: Layout, result: Layout) -> bool:
    if operator in _RESHAPING:
        return _can_view(source, result.shape)
    if operator in _CONVERTING:
        return not arguments.get("copy") and source.kind == result.kind and source.axes == result.axes
    if operator.removesuffix("_") in _DROPOUTS:
        return not arguments.get("train") or arguments.get("p") == 0
    return operator in REARRANGING or operator in _WHOLE


def is_mutation(operator: str) -> bool:
    return operator in _AUGMENTED or (operator.endswith("_") and not operator.endswith("__"))


def _can_view(source: Layout, shape: Shape) -> bool:
    """Whether a reshape needs no copy: no new axis may span two old ones that are not adjacent in memory."""
    ends = set(accumulate(reversed(shape), mul))
    count: Size = 1
    for (size, stride), (_, outer) in zip(source.axes, source.axes[1:]):
        count *= size
        if (stride is None or outer != size * stride) and count not in ends:
            return False
    return True
