"""A run of a module on fake tensors of concrete sizes: its Python code sees real integers, and nothing is computed."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from shapewise.torch.patches.internals import as_if_exporting, fake_mode

_SET_DATA = inspect.getattr_static(torch.Tensor, "data").__set__
_PURE = {
    getattr(torch.nn.functional, name)
    for name in ("linear", "layer_norm", "group_norm", "gelu", "scaled_dot_product_attention")
}
_RECURRENT = torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu


@contextmanager
def dry_run() -> Iterator[None]:
    with as_if_exporting(), fake_mode(), torch.no_grad(), _Shortcuts():
        yield


class _Shortcuts(TorchFunctionMode):
    """For the operators whose shapes torch finds by tracing all their arithmetic, which is most of a run's time."""

    def __init__(self) -> None:
        super().__init__()
        self._results: dict[Hashable, tuple[Any, ...]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not torch.compiler.is_dynamo_compiling():
            if func == _SET_DATA and args[0].shape == args[1].shape:
                return None  # `weight.data *= mask` changes no shape, and a real tensor cannot take fake data
            if func in _RECURRENT and isinstance(args[3], bool):  # else the sequence is packed
                return _by_one_step(func, *args)
            if func is torch.nn.functional.batch_norm and _is_stored_norm(*args, **kwargs):
                return torch.empty_like(args[0])
            if func in _PURE and (key := _key(func, args, kwargs)):
                return self._once(key, lambda: func(*args, **kwargs))
        return func(*args, **kwargs)

    def _once(self, key: Hashable, call: Callable[[], torch.Tensor]) -> torch.Tensor:
        """Reuses the result of an earlier call with the same layouts, as repeated layers make."""
        if key in self._results:
            shape, strides, dtype, device = self._results[key]
            return torch.empty_strided(shape, strides, dtype=dtype, device=device)
        result = call()
        self._results[key] = result.shape, result.stride(), result.dtype, result.device
        return result


def _key(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Hashable:
    """All that the result's layout depends on. None where that is not plain, as when the data decides a size."""
    parts: list[Hashable] = [func, *kwargs]
    for each in (*args, *kwargs.values()):
        if isinstance(each, torch.Tensor):
            if each.layout != torch.strided or torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled():
                return None
            parts += each.dim(), *each.shape, *each.stride(), each.dtype, each.device
        else:
            parts += (len(each), *each) if isinstance(each, list | tuple) else (each,)
    is_plain = all(isinstance(each, int | float | str | torch.dtype | torch.device | None) for each in parts[1:])
    return tuple(parts) if is_plain and "out" not in kwargs else None


def _by_one_step(layer: Any, sequence: torch.Tensor, *others: Any) -> tuple[torch.Tensor, ...]:
    axis = int(others[-1])  # batch_first
    output, *states = layer(sequence.narrow(axis, 0, 1), *others)
    return output.new_empty([*output.shape[:axis], sequence.shape[axis], *output.shape[axis + 1 :]]), *states


def _is_stored_norm(x: torch.Tensor, mean: Any = None, *_: Any, training: bool = True, **__: Any) -> bool:
    """Whether it uses running statistics that suit the input, and so cannot fail."""
    return not training and mean is not None and x.shape[1:2] == mean.shape and x.dtype == mean.dtype
