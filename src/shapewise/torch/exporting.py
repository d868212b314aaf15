"""One export of a module, from nothing but its inputs' shapes."""

from __future__ import annotations

import logging
import traceback
import warnings
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, redirect_stderr
from io import StringIO
from typing import Any

import torch

from shapewise.errors import ModelError
from shapewise.io.source import Source
from shapewise.io.trace_cache.faults import note_error
from shapewise.progress import working_on
from shapewise.torch.arguments import Arguments, Input
from shapewise.torch.lines import own_line
from shapewise.torch.patches.holding import stamping_lifetimes
from shapewise.torch.patches.internals import (
    branches_on_data,
    eager_behaviour,
    fake_mode,
    leaves_of,
    recurrent_loops,
    require_equal,
)
from shapewise.torch.reader import read_program
from shapewise.torch.renaming import move_module, rename_tensors


class Calling(torch.nn.Module):
    """Wraps any module, so that it takes one list of tensors and returns only tensors."""

    def __init__(self, module: torch.nn.Module, arguments: Arguments | None = None) -> None:
        super().__init__()
        self.module: Any = module
        self.arguments = arguments
        self.axes: Sequence[Mapping[int, str]] = ()
        self.watching: Callable[[list[torch.Tensor]], AbstractContextManager[object]] = nullcontext

    def forward(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        sizes: dict[str, Any] = {}
        for tensor, names in zip(tensors, self.axes):
            for axis, name in names.items():
                require_equal(sizes.setdefault(name, tensor.shape[axis]), tensor.shape[axis])
        with self.watching(tensors), stamping_lifetimes():
            result = self.call(tensors)
        return [each for each in leaves_of(result) if isinstance(each, torch.Tensor)]

    def call(self, tensors: list[torch.Tensor]) -> Any:
        return self.arguments.call(self.module, tensors) if self.arguments else self.module(*tensors)


@working_on("Tracing with torch.export")
def exported(
    calling: Calling, inputs: Mapping[str, Input], sizes: Mapping[str, int], device: Any, fixed: Container[str] = ()
) -> Source:
    """The names in `fixed` are traced as the numbers that `sizes` gives them."""
    with fake_mode():
        tensors = empty_inputs(inputs, sizes, device)
    calling.axes = axes = [each.named_axes for each in inputs.values()]
    dynamic = [{axis: torch.export.Dim.AUTO for axis, name in each.items() if name not in fixed} for each in axes]
    title = f"cannot export {type(calling.module).__name__}"
    with blaming_its_line(title), torch.no_grad(), recurrent_loops(), eager_behaviour():
        program = torch.export.export(calling, (tensors,), dynamic_shapes=(dynamic,), strict=False)
    drop_failed_calls(program.graph)
    source = read_program(program, axes)
    graph = source.proto.graph
    rename_tensors(graph, {value.name: name for value, name in zip(graph.input, inputs)})
    for node in graph.node:
        move_module(node, "module", "")
    return source


def drop_failed_calls(graph: Any) -> None:
    """Remove the calls whose error the module caught. torch leaves them in the graph, without a result."""
    for node in list(graph.nodes):
        returns = getattr(getattr(node.target, "_schema", None), "returns", ())
        result = node.meta.get("val")
        if returns and not node.users and (result is None or (isinstance(result, list | tuple) and not result)):
            graph.erase_node(node)


def empty_inputs(inputs: Mapping[str, Input], sizes: Mapping[str, int], device: Any) -> list[torch.Tensor]:
    shapes = [[sizes[dim] if isinstance(dim, str) else dim for dim in each.shape] for each in inputs.values()]
    return [
        torch.empty(shape, dtype=each.dtype, device=device, requires_grad=each.requires_grad)
        for shape, each in zip(shapes, inputs.values())
    ]


class ModuleError(ModelError):
    """A module's code raised. `line` is as `own_line` gives it, and `detail` the message after what was being done."""

    def __init__(self, message: str, *, line: str = "", detail: str = "") -> None:
        super().__init__(message)
        self.line, self.detail = line, detail


@contextmanager
def blaming_its_line(what: str) -> Iterator[None]:
    """Turn any error into one short message with the innermost line outside torch, which prints whole graphs."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(StringIO()):
            yield
    except MemoryError:
        raise
    except Exception as error:  # a model's own code may raise anything
        note_error(error)
        stack = traceback.extract_tb(error.__traceback__)
        # On its way to `Calling.forward`, an export passes through code that torch generates, which has no file.
        start = max((at for at, each in enumerate(stack) if each.filename == __file__), default=0)
        line = own_line(stack[start:])
        reason = str(error).strip().partition("\n")[0][:300] or type(error).__name__
        if branches_on_data(error):
            reason = "what it does there depends on a tensor's values, and not on sizes alone"
        detail = f", at {line}: {reason}" if line else f": {reason}"
        raise ModuleError(what + detail, line=line, detail=detail) from error
    finally:
        logging.disable(level)
