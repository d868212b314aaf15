"""Analysis: what a model needs, as formulas in the sizes that are still free."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import fields, replace
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from onnx import ModelProto

from shapewise.analysis import Conflict, Gap, NodeInfo, Requirement, Roles, SizedModel, Unknown, model_of
from shapewise.analysis.branches import branches_of
from shapewise.analysis.followers import completed
from shapewise.analysis.loading import load_any, load_step
from shapewise.analysis.records import Worst
from shapewise.analysis.roles.stated import require_texts
from shapewise.cost.devices import read_device
from shapewise.dims import Size
from shapewise.errors import UsageError, not_found
from shapewise.io.save import save
from shapewise.io.text import TEXT_SUFFIXES
from shapewise.io.trace_cache import trace_cache_allowed
from shapewise.io.training import Training
from shapewise.memory.budget import Budget
from shapewise.memory.plan import Plan
from shapewise.render.wording import region_of
from shapewise.results.breakdown import Breakdown
from shapewise.results.documents import TOTALS, summary_of
from shapewise.results.lint import Lint
from shapewise.units import read_bytes, read_share

if TYPE_CHECKING:  # each method imports its own result, so that a command loads no other's
    from shapewise.api.report import Report
    from shapewise.results.check import Check
    from shapewise.results.fit import Fit
    from shapewise.results.latency import Latency
    from shapewise.results.llm.sizing import Llm
    from shapewise.results.memory import MemoryUse
    from shapewise.results.why import Why


def analyze(
    model: object,
    inputs: object = None,
    *,
    roles: Mapping[str, str] | None = None,
    train: str | Training | None = None,
    trace_cache: bool = True,
) -> Analysis:
    """Analyse a path, bytes, a ModelProto, an onnx_ir.Model, a checkpoint, or torch's ExportedProgram or nn.Module.

    The model is never changed. A module needs `inputs`: by name, a shape such as `("batch", 3, "height", "width")`,
    a shape and a dtype, or an example tensor; dicts, lists and tuples of those; and plain values.
    `roles` corrects what `Analysis.roles` infers: `{"n": "batch", "x": "mask:1", "state": "cache:new_state"}`.
    With `train`, an optimiser's name or a `Training`, the analysis is of one step of training a module or a checkpoint.
    A checkpoint's trace is kept in the user's cache folder. `trace_cache=False` neither reads nor writes it there.
    """
    stated = {} if roles is None else require_texts(roles)
    training = None if train is None else Training.read(train)
    if isinstance(model, Analysis) and inputs is None:
        analysis = Analysis(model.inner.with_training(training)) if training else model
    else:
        with trace_cache_allowed(trace_cache):
            source = load_step(model, inputs, training) if training else load_any(model, inputs)
        analysis = Analysis(model_of(source))
    return Analysis(analysis.inner.with_roles(stated)) if stated else analysis


def _least_with_tiling(model: SizedModel, budget: Budget) -> int:
    from shapewise.rewrite.optimizer import least_with_tiling  # it takes long to import, and only a "no" needs it

    return least_with_tiling(model, budget)


class Analysis:
    """The shapes, cost and requirements of a model. `analyze` makes one; `at` and `with_inputs` narrow it."""

    def __init__(self, inner: SizedModel) -> None:
        self.inner = inner

    def __repr__(self) -> str:
        where = f" where {region_of(self.inner)}" if self.region else ""
        under = f" under {self.training}" if self.training else ""
        return f"<Analysis of {self.inner.source.name!r}{under} in ({', '.join(self.symbols)}){where}>"

    def _repr_html_(self) -> str:
        from shapewise.render.notebook import html_table

        return html_table(self.inner)

    def to_dict(self) -> dict[str, Any]:
        """The inputs, outputs, totals and findings."""
        from shapewise.results.training.memory import step_entry

        return summary_of(self.inner) | step_entry(self.inner)

    # Tensors

    @property
    def symbols(self) -> tuple[str, ...]:
        """The input dimensions that are still free."""
        return tuple(self.inner.symbols)

    @property
    def inputs(self) -> tuple[str, ...]:
        """The names of the inputs, but for those that keep a stored default."""
        return tuple(self.inner.inputs)

    @property
    def outputs(self) -> tuple[str, ...]:
        return tuple(self.inner.outputs)

    def shape(self, tensor: str) -> tuple[Size, ...] | None:
        """None where the rank is unknown, or it is no tensor."""
        return self.inner.shape(tensor)

    def dtype(self, tensor: str) -> int:
        """The element type, as its number in `onnx.TensorProto`: 0 where it is unknown."""
        return self.inner.dtype(tensor)

    @property
    def roles(self) -> Roles:
        """What each symbol, input and output is for, as the graph uses it. `analyze` takes corrections."""
        return self.inner.roles

    @property
    def training(self) -> Training | None:
        """The settings, where this is a step of training."""
        return step.training if (step := self.inner.source.step) else None

    # Figures

    @property
    def macs(self) -> Size:
        """Multiply-accumulates in contractions, without bias."""
        return self.inner.macs

    @property
    def flops(self) -> Size:
        """All arithmetic."""
        return self.inner.flops

    @property
    def traffic(self) -> Size:
        """Bytes read and written in one run."""
        return self.inner.traffic

    @property
    def parameters(self) -> Size:
        return self.inner.parameters

    @property
    def weight_bytes(self) -> Size:
        return self.inner.weight_bytes

    @property
    def load_macs(self) -> Size:
        """The part of `macs` that depends on no input, which a runtime does once."""
        return self.inner.load_macs

    @property
    def load_flops(self) -> Size:
        """The part of `flops` that depends on no input."""
        return self.inner.load_flops

    @property
    def load_bytes(self) -> Size:
        """The bytes that load-time work makes and keeps, beside the weights."""
        return self.inner.load_bytes

    @property
    def peak_memory(self) -> Size:
        """The most activation bytes that are live at once, the inputs and outputs included."""
        return self.inner.peak_memory

    @property
    def nodes(self) -> tuple[NodeInfo, ...]:
        """The main graph's nodes, in running order."""
        return self.inner.nodes

    # Findings

    @property
    def requirements(self) -> tuple[Requirement, ...]:
        return self.inner.requirements

    @property
    def region(self) -> tuple[str, ...]:
        """For a module that tests its sizes: the conditions under which the formulas hold. `at` goes beyond them."""
        return self.inner.region

    @property
    def unknowns(self) -> tuple[Unknown, ...]:
        return self.inner.unknowns

    @property
    def gaps(self) -> tuple[Gap, ...]:
        return self.inner.gaps

    @property
    def assumptions(self) -> tuple[str, ...]:
        return self.inner.assumptions

    @property
    def conflicts(self) -> tuple[Conflict, ...]:
        return self.inner.conflicts

    @property
    def branches(self) -> dict[str, Analysis]:
        """For a model that is one If on an input: each branch that can run, by the value that picks it."""
        return {each.option: Analysis(each.model) for each in branches_of(self.inner) if each.model}

    # Narrowing

    def at(self, sizes: Mapping[str, object] | None = None, /, **named: object) -> Analysis:
        """The analysis at these sizes, each a whole number or a formula in the other symbols.

        A size may also be a range, as `"1..4096"` or `range(1, 4097)`. Figures and shapes are then the worst cases.
        Raises ShapeError where the model cannot run at them, or at some size in a range.
        """
        if not isinstance(sizes, Mapping | None):
            raise UsageError(f"sizes come as keywords or as a mapping, not as {type(sizes).__name__}")
        return Analysis(self.inner.at({**(sizes or {}), **named}))

    def worst(self, figure: str) -> Worst:
        """For a figure such as "peak_memory": its `value`, the `sizes` in the ranges that give it, and `is_exact`."""
        if not isinstance(figure, str) or figure not in TOTALS:
            raise not_found("figure", figure, TOTALS)
        return self.inner.worst(attrgetter(figure))

    def with_inputs(self, inputs: Mapping[str, object]) -> Analysis:
        """The analysis for these inputs: a tuple is a shape, and an array gives its value too."""
        if not isinstance(inputs, Mapping):
            raise UsageError(f"inputs come as a mapping from names, not as {type(inputs).__name__}")
        return Analysis(self.inner.with_inputs(inputs))

    def with_dtype(self, dtype: object) -> Analysis:
        """The analysis with float weights and activations sized as this type. Shapes and `dtype` stay as they are."""
        return Analysis(self.inner.with_dtype(dtype))

    def with_training(self, **changes: Any) -> Analysis:
        """The same step of training at the same sizes, with these fields of `Training` changed: `lora=16`."""
        settings = [each.name for each in fields(Training)]
        if unknown := [name for name in changes if name not in settings]:
            raise not_found("setting", unknown[0], settings)
        return Analysis(self.inner.with_training(replace(self.training or Training(), **changes)))

    def with_shared_cache(self, pairs: Mapping[str, str] | None = None) -> Analysis:
        """The analysis with each KV cache output in its input's buffer.

        `pairs` maps inputs to outputs, by name or by pattern: `{"past.*": "present.*"}`. Without it, they are found.
        """
        return Analysis(self.inner.with_shared_cache(pairs))

    def without_overwriting(self) -> Analysis:
        """The analysis in which no output takes the place of an input. Views still share their input's buffer."""
        return Analysis(self.inner.without_overwriting())

    # Results

    def breakdown(self, by: str = "op", *, sort: str = "flops", depth: int | None = None) -> Breakdown:
        """The cost by "op", "module" or "node". `depth` is the number of levels of a module's path to keep."""
        return Breakdown(self.inner, by, sort, depth)

    def latency(self, device: str | None = None, by: str = "op", *, depth: int | None = None) -> Latency:
        """A lower bound, for a preset such as "h100", two rates such as "100TFLOPS,2TB/s", or "local".

        A step of training gets that device's kernels, and its own device is the default.
        """
        from shapewise.results.latency import Latency

        if (device := self._named_or_own(device)) is None:
            raise UsageError("a bound on time needs a device, such as 'h100'")
        rates = read_device(device)
        return Latency(Breakdown(completed(self.inner.on_device(device)), by, depth=depth), rates)

    def _named_or_own(self, device: object) -> str | None:
        if device is not None:
            return str(device)
        return self.training.device if self.training else None

    def memory(self, *, plan: bool = False, alignment: int = 64, runtime: str | None = None) -> MemoryUse:
        """Where the peak falls and what is live there. With `plan`, the arena too.

        `runtime="onnxruntime"` adds an estimate of what that takes.
        """
        from shapewise.results.memory import MemoryUse

        return MemoryUse(self.inner, self.plan(alignment) if plan else None, runtime)

    def plan(self, alignment: int = 64) -> Plan:
        """An offset for each activation in one arena. Every size must have been given."""
        return self.inner.plan(alignment)

    def largest(self, symbol: str, memory: int | str, *, runtime: str | None = None) -> int | None:
        """The largest size of a symbol at which the model runs, and fits in `memory` as `fit` counts it.

        None where there is no limit. Raises ShapeError where nothing fits.
        """
        from shapewise.results.fit import largest_in
        from shapewise.results.needs import runtime_for

        return largest_in(self.inner, symbol, Budget(read_bytes(memory), runtime=runtime_for(self.inner, runtime)))

    def fit(
        self,
        memory: int | str | None = None,
        solve: str | None = None,
        *,
        device: str | None = None,
        headroom: float | str = 0,
        weights: bool = True,
        runtime: str | None = None,
    ) -> Fit:
        """Whether it fits, and the largest size of `solve` that does. That is by default the only free symbol.

        `headroom`, such as "10%", stays free. `weights=False` leaves them out. The verdict is for onnxruntime's
        process, or for eager torch where the model is a torch program. `runtime="arena"` counts only the weights and
        the peak, and is the default with a what-if that the model's own runtime cannot follow.
        For a step of training, `device` picks the kernels and the margin, and its memory is the default.
        """
        from shapewise.results.fit import Fit
        from shapewise.results.needs import memory_for

        device = self._named_or_own(device)
        budget = Budget.read(memory_for(memory, device, is_step=self.training is not None), headroom, weights)
        model = self.inner if device is None else self.inner.on_device(device)
        return Fit(model, budget, solve, runtime, _least_with_tiling)

    def llm(
        self,
        memory: int | str | None = None,
        *,
        batch: int = 1,
        context: int | None = None,
        device: str | None = None,
        weights: object = None,
        cache: object = None,
        dtype: object = None,
        chunk: int = 2048,
        as_written: bool = False,
        devices: int = 1,
        headroom: float | str | None = None,
    ) -> Llm:
        """Size a decoder with a KV cache as a serving engine runs it, or `as_written`.

        `weights` and `cache` are types such as "int4", and `dtype` is that of all other floats. `devices` share the
        model by tensor parallelism, and `memory` is for each. `headroom` stays free for the engine: by default 10% of
        a device's memory, and nothing of `memory`.
        """
        from shapewise.results.llm.formats import read_format
        from shapewise.results.llm.sizing import Llm, Serving

        self.inner.source.require_inference("sizing for a serving engine")
        self.inner.require_no_ranges("sizing for a serving engine")
        serving = Serving(
            batch,
            context,
            None if memory is None else read_bytes(memory),
            None if device is None else read_device(str(device)),
            read_format(weights),
            read_format(cache),
            chunk,
            bool(as_written),
            devices,
            None if headroom is None else read_share(headroom),
        )
        return Llm(self.inner if dtype is None else self.inner.with_dtype(dtype), serving)

    def lint(self) -> Lint:
        """Sizes that the export baked in, and other defects of the model as it is written; and notes on its limits."""
        from shapewise.rewrite.reshaping.diagnosis import lint_of

        self.inner.source.require_inference("lint")
        return lint_of(self.inner.as_written)

    def why(self, subject: str, axis: int | None = None) -> Why:
        """The nodes behind a tensor's axes, an unknown, a requirement, or all that is required of a symbol."""
        from shapewise.results.why import Why

        return Why(self.inner.unranged, str(subject), axis)

    def check(self, runs: int = 3, *, memory: bool = False) -> Check:
        """Run the model in onnxruntime at a few small sizes, and compare every tensor with its formula.

        `memory` also measures what onnxruntime takes. Every symbol must then have a size.
        """
        from shapewise.results.check import Check

        self.inner.require_no_ranges("a check")
        return Check(self.inner, runs, memory)

    def report(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        at: Mapping[str, object] | None = None,
        runtime: str | None = None,
    ) -> Report:
        """One web page with a slider for each free size, written to `path` if given.

        The sliders start `at` these sizes. The page's verdict on memory is for `runtime`, as in `fit`.
        """
        from shapewise.api.report import Report

        report = Report(self.inner.unranged, {**self.inner.ranges, **(at or {})}, runtime)
        if path is not None:
            report.save(path)
        return report

    # Files

    def annotated(self, *, tags: bool = False, reuse: bool = False, cost: bool = False) -> ModelProto:
        """A copy of the model, weights included, with the type and shape of every tensor filled in.

        The flags add metadata: tags for nodes and values, in-place reuse and releases, and each node's cost.
        """
        return self.inner.source.with_weights(self.inner.annotated(tags, reuse, cost))

    def save(
        self, path: str | os.PathLike[str], *, tags: bool = False, reuse: bool = False, cost: bool = False
    ) -> None:
        """Write the annotated model, streaming its weights instead of loading them."""
        if (tags or reuse or cost) and os.fsdecode(path).lower().endswith(TEXT_SUFFIXES):
            raise UsageError("ONNX text drops the metadata for tags, reuse and cost: name a .onnx file")
        save(self.inner.annotated(tags, reuse, cost), self.inner.source, path)
