"""torch's exporter, run under our patches and transformers'."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Set
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple
from unittest.mock import patch

import onnx_ir as ir
import torch

from shapewise.analysis.collector import collector_paused
from shapewise.dims import Substitution, parse
from shapewise.dims.solver.conditions import names_in
from shapewise.errors import ModelError, ShapeError
from shapewise.exporting.exportable import Exportable
from shapewise.exporting.repeats import RepeatedLayers, expand_repeats
from shapewise.exporting.storing import WRAPPER
from shapewise.opkit.trace import Clause
from shapewise.progress import working_on
from shapewise.torch.exporting import Calling, ModuleError, blaming_its_line, drop_failed_calls
from shapewise.torch.patches import torch_export_patches
from shapewise.torch.patches.internals import TurnedStatic, require_equal, without_stack_traces
from shapewise.torch.patches.lowering import is_transformers_model, lowering
from shapewise.torch.patches.python import sizes_as_integers
from shapewise.torch.recording import Recording


class BakedError(ShapeError):
    """The module's code at `line` turns one of these symbols into a number."""

    symbols: Set[str]
    line: str


class Converted(NamedTuple):
    model: ir.Model  # whose initializers share the module's memory
    outputs: list[str]
    branches: dict[Clause, str]  # the tests of sizes in the module's own code, each with its line
    guards: list[Clause]  # all that torch assumed of the sizes
    unreadable: set[str]  # the symbols in a test that has no formula


class _Traced(Calling):
    def __init__(self, exportable: Exportable) -> None:
        super().__init__(exportable.module)
        # Closures, since torch.export searches a module's attributes for constants and undoes changes to them.
        names: list[str] = []
        self.output_names: Callable[[], list[str]] = lambda: names
        self._exportable: Callable[[], Exportable] = lambda: exportable
        dims = [each.named_axes for each in exportable.inputs.values()]
        self.axes = [{axis: dim for axis, dim in each.items() if dim in exportable.example} for each in dims]

    def call(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        exportable = self._exportable()
        sizes = {name: x.shape[axis] for x, names in zip(tensors, self.axes) for axis, name in names.items()}
        for tensor, declared in zip(tensors, exportable.inputs.values()):
            for axis, dim in declared.named_axes.items():
                if dim not in sizes and (terms := _terms_of(dim, sizes)):
                    require_equal(tensor.shape[axis], sum(terms))
        outputs = exportable.call(dict(zip(exportable.inputs, tensors)))
        if not outputs:
            raise ModelError("it returns no tensor")
        self.output_names()[:] = outputs
        return list(outputs.values())


def _terms_of(formula: str, sizes: dict[str, Any]) -> list[Any]:
    """The formulas of inputs are sums, as `past+seq` is."""
    constant = Substitution(dict.fromkeys(sizes, 0))(parse(formula))
    return [constant, *(size for name, size in sizes.items() if name in formula.split("+"))]


def converted(exportable: Exportable, opset: int, layers: RepeatedLayers | None) -> Converted:
    """With `layers`, each distinct layer is traced once."""
    traced = _Traced(exportable)
    recording = Recording(traced.axes)
    traced.watching = recording.watching
    tensors = list(exportable.zeros_at(exportable.example).values())
    dynamic = [dict.fromkeys(each.named_axes, torch.export.Dim.AUTO) for each in exportable.inputs.values()]
    with ExitStack() as stack:
        for context in (exportable.untouched(), collector_paused(), _naming_baked_sizes(exportable)):
            stack.enter_context(context)
        stack.enter_context(blaming_its_line(f"cannot export {exportable.name}"))
        is_transformers = any(map(is_transformers_model, exportable.module.modules()))
        stack.enter_context(torch_export_patches(patch_transformers=is_transformers, stop_if_static=1))
        stack.enter_context(without_stack_traces())
        lower = stack.enter_context(lowering(for_transformers=is_transformers))
        if layers:
            stack.enter_context(patch.object(exportable, "repeating", layers.probing))
        with working_on("Tracing with torch.export"), sizes_as_integers(exportable.module):
            program = torch.export.export(traced, (tensors,), dynamic_shapes=(dynamic,), strict=False)
        drop_failed_calls(program.graph)
        with working_on("Converting to ONNX"):
            model = lower(program, opset)
            expand_repeats(model, WRAPPER)
    symbols = exportable.example.keys()
    branches = {clause: line for clause, line in recording.branches_by_line().items() if names_in(clause) <= symbols}
    guards = [clause for clause in recording.guards() if names_in(clause) <= symbols]
    return Converted(model, traced.output_names(), branches, guards, recording.unreadable)


@contextmanager
def _naming_baked_sizes(exportable: Exportable) -> Iterator[None]:
    try:
        yield
    except ModuleError as error:
        static = error.__cause__
        while static is not None and not isinstance(static, TurnedStatic):
            static = static.__cause__
        if static is None or len(static.position) < 2:
            raise
        name, declared = list(exportable.inputs.items())[static.position[0]]
        dim = declared.shape[static.position[1]]
        baked = BakedError(
            f"{exportable.name} bakes in {dim}={static.size} (axis {static.position[1]} of {name!r})"
            f"{f', at {error.line}' if error.line else ''}: an export would hold at that size alone."
            f" Change that code, or fix the size with --fix {dim}=N"
        )
        baked.symbols, baked.line = {str(dim)}, error.line
        raise baked from None
