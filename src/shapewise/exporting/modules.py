"""A module with its user's `inputs`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress

import torch

from shapewise.exporting.examples import read_examples
from shapewise.exporting.exportable import Exportable, Point, Tensors, as_arrays
from shapewise.runtime.session import RunRefused
from shapewise.torch.arguments import Arguments, Input
from shapewise.torch.exporting import Calling
from shapewise.torch.outputs import leaves_in, named_outputs
from shapewise.torch.tracer import ModuleTracer

_LEAST_TRACED = 2  # torch takes a size of 0 or 1 for a constant


class CalledModule(Exportable):
    def __init__(self, module: torch.nn.Module, given: object) -> None:
        self._arguments, *others = examples = read_examples(module, given)
        super().__init__(module, self._arguments.inputs, {})
        whole = (each.tensors for each in examples if each.tensors.keys() == each.inputs.keys())
        self.given = [as_arrays(each) for each in whole]
        self._seen: list[Point] = []  # the sizes of the examples
        if others:
            self._infer_axes(examples)
        self.example = dict.fromkeys((dim for each in self.inputs.values() for dim in each.named_axes.values()), 0)

    def call(self, inputs: Tensors) -> Tensors:
        result = self._arguments.call(self.module, [inputs[name] for name in self.inputs])
        others = [path for path, leaf in leaves_in(result, "output") if not isinstance(leaf, torch.Tensor | None)]
        self.notes = [f"What it returns as {', '.join(others)} is no tensor, and is left out"] if others else []
        return named_outputs(result, inputs)

    def fix(self, sizes: Point) -> None:
        """The example can be chosen only now, since which sizes run may depend on the fixed ones."""
        super().fix(sizes)
        if self.example:
            seen = [{x: max(point[x], _LEAST_TRACED) for x in self.example} for point in self._seen]
            seen.sort(key=lambda point: -len(set(point.values())))  # equal sizes may hold a test by chance
            tracer = ModuleTracer(Calling(self.module, self._arguments), self.inputs, self.device, seen)
            self.example = dict(tracer.running_point())

    def _infer_axes(self, examples: list[Arguments]) -> None:
        """An axis is dynamic if the examples differ in it. Those that vary alike share a name, if they must."""
        shapes = {name: list(each.shape) for name, each in self.inputs.items()}
        sizes_of: dict[str, tuple[int, ...]] = {}
        for name, axis, sizes in _varying_axes(examples):
            alike = next((symbol for symbol, others in sizes_of.items() if others == sizes), None)
            if alike is None or self._runs_apart(name, axis, sizes):
                is_batch = axis == 0 and len(shapes[name]) > 1 and "batch" not in sizes_of
                alike = "batch" if is_batch else _unused(f"{_identifier(name)}_{axis}", sizes_of)
                sizes_of[alike] = sizes
            shapes[name][axis] = alike
        self.inputs = {name: Input(tuple(shapes[name]), each.dtype) for name, each in self.inputs.items()}
        self._seen = [dict(zip(sizes_of, point)) for point in zip(*sizes_of.values())]

    def _runs_apart(self, name: str, axis: int, sizes: tuple[int, ...]) -> bool:
        """Whether it runs with this axis alone twice as long. A size of 1 would broadcast, and show nothing."""
        feeds = self.given[sizes.index(max(sizes))]
        with suppress(RunRefused):
            self.run(feeds | {name: feeds[name].repeat(2, axis)})
            return True
        return False


def _varying_axes(examples: list[Arguments]) -> Iterator[tuple[str, int, tuple[int, ...]]]:
    for name in examples[0].inputs:
        for axis, sizes in enumerate(zip(*(each.tensors[name].shape for each in examples))):
            if len(set(sizes)) > 1:
                yield name, axis, sizes


def _identifier(path: str) -> str:
    name = "".join(each if each.isascii() and each.isalnum() else "_" for each in path)
    return name if name.isidentifier() else f"_{name}"


def _unused(name: str, taken: Mapping[str, object]) -> str:
    return _unused(f"{name}_", taken) if name in taken else name
