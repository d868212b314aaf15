"""A module as an ONNX model sees it: named tensors in, and named tensors out."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import MappingProxyType
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from shapewise.dims import Substitution, parse
from shapewise.errors import ModelError, UsageError
from shapewise.runtime.session import RunRefused
from shapewise.runtime.varied import Arrays, InputMaker
from shapewise.torch.arguments import Input
from shapewise.torch.exporting import ModuleError, blaming_its_line
from shapewise.torch.patches.lowering import plain_transformer_layers
from shapewise.torch.snapshot import Snapshot, copy_state

Point: TypeAlias = Mapping[str, int]
Tensors: TypeAlias = dict[str, torch.Tensor]


class Case(NamedTuple):
    sizes: Point
    feeds: Arrays
    expected: Arrays  # from torch


class Exportable(ABC):
    """A dimension of `inputs` is a number, a symbol, or a formula in the symbols. It is traced at `example`."""

    notes: Sequence[str] = ()  # for the report
    given: Sequence[Arrays] = ()  # example inputs whose values are the user's
    stated: Point = MappingProxyType({})  # sizes that it was made for, at which it is fixed if its code bakes them in
    # A context for a call with this KV cache, in which a trace may leave out layers that are like earlier ones.
    repeating: Callable[[Any], AbstractContextManager[None]] = nullcontext

    def __init__(self, module: torch.nn.Module, inputs: Mapping[str, Input], example: Point) -> None:
        self.module: Any = module
        self.inputs, self.example = dict(inputs), dict(example)
        self.name, self._snapshot = type(module).__name__, Snapshot(module)
        self.device = device_of(module)

    @abstractmethod
    def call(self, inputs: Tensors) -> Tensors:
        """What is traced."""

    def call_eagerly(self, inputs: Tensors) -> Tensors:
        """The same, outside the exporter's patches."""
        return self.call(inputs)

    def points(self) -> list[Point]:
        """Sizes that matter to this kind of model. Without any, sizes around the example's are chosen."""
        return []

    def case(self, sizes: Point, maker: InputMaker, seed: int) -> Case:
        """Raises RunRefused where torch does not run at these sizes."""
        facts = {name: maker.model.fact(name).map(Substitution(sizes)) for name in self.inputs}
        return Case(sizes, *maker.varied(facts, self.run, seed))

    def fix(self, sizes: Point) -> None:
        """Turns these symbols into numbers."""
        put = Substitution(sizes)

        def fixed(dim: int | str) -> int | str:
            size = dim if isinstance(dim, int) else put(parse(dim))
            return size if isinstance(size, int) else str(size)

        self.inputs = {name: Input(tuple(map(fixed, x.shape)), x.dtype) for name, x in self.inputs.items()}
        self.example = {name: size for name, size in self.example.items() if name not in sizes}

    def shape_at(self, name: str, sizes: Point) -> list[int]:
        put = Substitution(sizes)
        return [dim if isinstance(dim, int) else int(put(parse(dim))) for dim in self.inputs[name].shape]

    def sizes_of(self, feeds: Arrays) -> Point | None:
        """None where the arrays are not all of the inputs, or do not fit their shapes."""
        if feeds.keys() != self.inputs.keys():
            return None
        pairs = (pair for name, each in self.inputs.items() for pair in zip(each.shape, feeds[name].shape))
        sizes = {str(dim): size for dim, size in pairs if dim in self.example}
        fits = sizes.keys() == self.example.keys() and all(
            self.shape_at(name, sizes) == list(x.shape) for name, x in feeds.items()
        )
        return sizes if fits else None

    def zeros_at(self, sizes: Point) -> Tensors:
        return {
            name: torch.zeros(self.shape_at(name, sizes), dtype=each.dtype, device=self.device)
            for name, each in self.inputs.items()
        }

    @contextmanager
    def untouched(self) -> Iterator[None]:
        """The module as it was given, in evaluation mode. What a run changes is undone, in buffers too."""
        with self._snapshot.restored(), torch.no_grad(), plain_transformer_layers():
            copy_state(self.module)
            yield

    @contextmanager
    def running(self) -> Iterator[None]:
        """For real runs, whose errors become RunRefused."""
        try:
            with self.untouched(), blaming_its_line("torch fails"):
                yield
        except ModuleError as error:
            raise RunRefused(str(error)) from None

    def run(self, feeds: Arrays) -> Arrays:
        with self.running():
            return as_arrays(self.call_eagerly(self.as_tensors(feeds)))

    def run_twice(self, feeds: Arrays) -> Arrays:
        """The outputs of the second call, which shows whether the module keeps state."""
        with self.running():
            self.call_eagerly(self.as_tensors(feeds))
            return as_arrays(self.call_eagerly(self.as_tensors(feeds)))

    def as_tensors(self, arrays: Arrays) -> Tensors:
        """Copies, since a module may write into its inputs."""
        return {name: torch.tensor(x, device=self.device) for name, x in arrays.items()}


class AsModule(torch.nn.Module):
    """It takes the inputs of the export by name, and has the model's submodules under their own paths."""

    def __init__(self, exportable: Exportable) -> None:
        super().__init__()
        self._exportable: Callable[[], Exportable] = lambda: exportable
        for name, child in exportable.module.named_children():
            self.add_module(name, child)

    def forward(self, **inputs: torch.Tensor) -> Tensors:
        with self._exportable().untouched():
            return self._exportable().call_eagerly(inputs)


def as_arrays(tensors: Mapping[str, torch.Tensor]) -> Arrays:
    return {name: np.array(x.numpy(force=True), order="C") for name, x in tensors.items()}


def device_of(module: torch.nn.Module) -> torch.device:
    """Refuses weights that could not be written or run."""
    if isinstance(module, torch.jit.ScriptModule):
        raise UsageError("torch.export takes no TorchScript: give the module that it was made from")
    weights = [*module.parameters(), *module.buffers()]
    if any(each.is_meta or torch.nn.parameter.is_lazy(each) for each in weights):
        raise ModelError(f"{type(module).__name__} has weights without values: load them, or run it once, first")
    if any(each.dtype == torch.bfloat16 for each in module.parameters()):
        raise UsageError("onnxruntime's CPU provider cannot run bfloat16: call .float() on the module first")
    return weights[0].device if weights else torch.device("cpu")
