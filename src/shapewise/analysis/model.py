"""SizedModel: the inner interface, through which every later layer reads an analysis."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import cache, cached_property
from itertools import repeat
from numbers import Integral

from onnx import GraphProto, ModelProto

from shapewise.analysis.annotate import annotate
from shapewise.analysis.conflicts import find_conflicts
from shapewise.analysis.derivation import Derivation, WhatIf, first_derivation
from shapewise.analysis.fitting import require_settled
from shapewise.analysis.largest import largest_of
from shapewise.analysis.metadata import write_metadata
from shapewise.analysis.narrowing import Narrowing
from shapewise.analysis.nodes import main_nodes, with_bodies_opened
from shapewise.analysis.records import Conflict, Gap, NodeInfo, Requirement, Unknown, Worst
from shapewise.analysis.regions import Region
from shapewise.analysis.requirements import clause_at, merged
from shapewise.analysis.roles.inference import check_stated
from shapewise.analysis.roles.record import PAST, SEQUENCE, Roles
from shapewise.analysis.roles.symbols import possible_batches
from shapewise.analysis.sizes import (
    Aliased,
    is_range,
    new_symbols,
    read_float_type,
    read_input,
    read_ranges,
    read_sizes,
    sizes_from_shapes,
    spelt,
)
from shapewise.collector import collector_paused
from shapewise.cost.devices import accelerator_of
from shapewise.dims import Condition, Dim, Size, Substitution, at_least, le
from shapewise.dims.expr.atoms import has_extremes
from shapewise.dims.solver.groups import Groups
from shapewise.dims.solver.regions import contains
from shapewise.errors import ShapeError, UsageError, not_found
from shapewise.graph.dtypes import name_of
from shapewise.graph.name_list import NameList
from shapewise.infer.derive import Given
from shapewise.infer.program import Program
from shapewise.io.source import Source
from shapewise.io.training import Training
from shapewise.memory.caches import one_to_one, pairs_by_pattern
from shapewise.memory.plan import Plan, make_plan
from shapewise.opkit.tensor import Fact, Tensor
from shapewise.opkit.trace import Clause, Constraint
from shapewise.units import read_bytes


@collector_paused()
def model_of(source: Source, unknown_names: Mapping[str, str] | None = None) -> SizedModel:
    derivation = first_derivation(Program(source, unknown_names))
    return SizedModel(Narrowing.of(derivation), Region(derivation, source.traced) if source.traced else None)


class SizedModel:
    """A model at the sizes given so far. `Analysis` is its public wrapper, and documents their shared members."""

    def __init__(self, narrowing: Narrowing, traced_region: Region | None = None) -> None:
        self.narrowing, self.traced_region = narrowing, traced_region  # only a torch module has a region
        self.derivation, self.given, self.pending, _ = narrowing
        self.program, self.trace = self.derivation.program, self.derivation.trace
        self.source, self.sizes = self.program.source, self.given.sizes
        self.ranges: Mapping[str, range] = {}  # only a RangedModel has any
        self.is_proved = True  # that every size in them runs
        self.sample_sizes: dict[tuple[tuple[str, int], ...], dict[str, int]] = {}  # by the sizes given to SampleSizes

    @property
    def general(self) -> SizedModel:
        """The same with every symbol free. For a module it is the same trace, in which a size of 0 stays."""
        if not self.sizes:
            return self
        if self.traced_region:
            return SizedModel(self.traced_region.narrowing(Given(), self.derivation.what_if), self.traced_region)
        general = self.narrowing.general
        return SizedModel(Narrowing.of(Derivation(self.program, Given(), self.derivation.what_if, general.trace)))

    @property
    def as_written(self) -> SizedModel:
        """The same with no sizes, inputs or what-ifs."""
        is_plain = not (self.sizes or self.given.inputs) and self.derivation.what_if == WhatIf()
        if self.traced_region and not is_plain:
            first = self.traced_region.first
            return SizedModel(Narrowing.of(first.derivation), first)
        return self if is_plain else model_of(self.source)

    # Ranges

    @property
    def unranged(self) -> SizedModel:
        """The same with those symbols free that have a range."""
        return self

    @property
    def asked(self) -> dict[str, Size | range]:
        """The sizes and the ranges, as `at` takes them."""
        return {**self.unranged.sizes, **self.ranges}

    def worst(self, figure: Callable[[SizedModel], Size]) -> Worst:
        """The greatest value in the ranges. `figure` is only given models that have none."""
        return Worst(figure(self), {})

    def at_worst(self, figure: Callable[[SizedModel], Size]) -> SizedModel:
        """The model at the sizes in the ranges where the figure is greatest."""
        return self

    def require_no_ranges(self, purpose: str) -> None:
        if self.ranges:
            raise UsageError(f"{purpose} is for one size, and not for the range {spelt(self.ranges)}")

    # Tensors

    @cached_property
    def symbols(self) -> NameList:
        return NameList(name for name in self.narrowing.symbols if name not in self.sizes)

    @cached_property
    def _symbol_places(self) -> dict[str, int]:
        return {name: at for at, name in enumerate(self.symbols)}

    def symbols_among(self, names: Iterable[str]) -> list[str]:
        """Those of the names that are free symbols, in the model's order."""
        return sorted((name for name in names if name in self._symbol_places), key=self._symbol_places.__getitem__)

    @property
    def inputs(self) -> NameList:
        return self.derivation.inputs

    @cached_property
    def outputs(self) -> NameList:
        return NameList(self.trace.graph.outputs)

    def shape(self, tensor: str) -> tuple[Size, ...] | None:
        dims = self.walked(tensor).dims
        return None if dims is None else tuple(map(self.figure, dims))

    def dtype(self, tensor: str) -> int:
        return self.walked(tensor).dtype

    def walked(self, tensor: str) -> Fact:
        """What the walk found, before the pending sizes are put in."""
        if not isinstance(tensor, str) or tensor not in self.trace.facts:
            raise not_found("tensor", tensor, self.trace.facts)
        return self.trace.facts[tensor]

    def fact(self, tensor: str) -> Fact:
        return self.sized_fact(self.walked(tensor))

    def sized_fact(self, fact: Fact) -> Fact:
        return fact.map(self.figure) if self.pending.sizes or any(map(has_extremes, fact.dims or ())) else fact

    def sized(self, size: Size) -> Size:
        """A size from the walk, with the pending sizes put in."""
        try:
            return self.pending(size)
        except ZeroDivisionError:
            raise ShapeError(f"{size} divides by zero at these sizes") from None

    @cached_property
    def axes_by_size(self) -> dict[Size, list[tuple[str, int]]]:
        """The inputs and axes that have each size."""
        axes: dict[Size, list[tuple[str, int]]] = {}
        for name in self.inputs:
            for axis, size in enumerate(self.shape(name) or ()):
                axes.setdefault(size, []).append((name, axis))
        return axes

    @cached_property
    def input_axes(self) -> dict[str, tuple[str, int]]:
        """For a symbol, the first input and axis that has it as its size."""
        return {str(size): axes[0] for size, axes in reversed(self.axes_by_size.items())}

    @property
    def roles(self) -> Roles:
        """From the walk with every symbol free, since given sizes hide how a KV cache grows."""
        return self.narrowing.general.roles

    @cached_property
    def possible_batches(self) -> list[str]:
        """Symbols that may be a batch. It may list too many, which does not harm sample sizes or lint."""
        general = self.narrowing.general
        shapes = (general.trace.facts[name].dims or () for name in general.inputs)
        return possible_batches(self.roles, shapes, self.source.roles)

    def with_roles(self, roles: Mapping[str, str]) -> SizedModel:
        """The roles go into the source, so that every rewritten form of the model has them too."""
        general, roles = self.narrowing.general, {**self.source.roles, **roles}
        check_stated(general.trace, general.inputs, roles)
        model = model_of(replace(self.source, roles=roles), self.program.unknown_names)
        return model.supposing(self.derivation.what_if).with_given(self.given)

    # Cost

    def figure(self, figure: Size) -> Size:
        """As `sized`, in the shortest form that the requirements allow."""
        return self.sized(self.derivation.tidied(figure)) if isinstance(figure, Dim) else figure

    @property
    def macs(self) -> Size:
        return self.figure(self.derivation.work.total.macs)

    @property
    def flops(self) -> Size:
        return self.figure(self.derivation.work.total.flops)

    @property
    def traffic(self) -> Size:
        return self.figure(self.derivation.work.total.traffic)

    @property
    def parameters(self) -> Size:
        return self.sized(self.derivation.weights.total.parameters)

    @property
    def weight_bytes(self) -> Size:
        return self.sized(self.derivation.weights.total.nbytes)

    @property
    def load_macs(self) -> Size:
        return self.figure(self.derivation.work.total.load_macs)

    @property
    def load_flops(self) -> Size:
        return self.figure(self.derivation.work.total.load_flops)

    @property
    def load_bytes(self) -> Size:
        return self.sized(self.derivation.weights.load_bytes)

    @cached_property
    def nodes(self) -> tuple[NodeInfo, ...]:
        return main_nodes(self.derivation, self.figure, self.derivation.profile.by_node())

    @cached_property
    def nodes_without_memory(self) -> tuple[NodeInfo, ...]:
        """The nodes, for adding up cost. Their `peak_memory` is 0, since that is slow to compute."""
        return main_nodes(self.derivation, self.figure, repeat(0))

    @cached_property
    def innermost_nodes(self) -> tuple[NodeInfo, ...]:
        return tuple(with_bodies_opened(self.derivation.work, self.nodes_without_memory, self.figure))

    # Memory

    @property
    def peak_memory(self) -> Size:
        return self.derivation.profile.peak_at(self.figure)

    def plan(self, alignment: int = 64) -> Plan:
        self.source.require_inference("a plan for one arena")
        self.require_no_ranges("a plan")
        if not isinstance(alignment, Integral) or alignment < 1:
            raise UsageError(f"the alignment must be a whole number of at least 1, not {alignment!r}")

        @cache
        def sized(size: Size) -> int:
            require_settled(size := self.sized(size), "a plan")
            return int(size)

        protected = self.source.protected_files()
        return make_plan(self.derivation.lifetimes, sized(self.peak_memory), sized, int(alignment), protected)

    def largest(
        self, symbol: str, memory: int | str, count: Callable[[SizedModel], Size], at_most: int | None = None
    ) -> int | None:
        """`count` gives the bytes that a model needs. The search may leave out the sizes above `at_most`."""
        return largest_of(self, symbol, read_bytes(memory), count, at_most)

    def fits(self, sizes: Mapping[str, int], limit: int, count: Callable[[SizedModel], Size]) -> bool:
        try:
            sized = self.at(sizes)
        except ShapeError:
            return False
        return not sized.is_past_stated_limit and at_least(limit, sized.worst(count).value) is True

    def with_dtype(self, dtype: object) -> SizedModel:
        float_type = read_float_type(dtype)
        if step := self.source.step:  # norms and losses compute in float32 whatever the weights' type
            return self.with_training(replace(step.training, dtype=name_of(float_type)))
        return self.supposing(replace(self.derivation.what_if, float_type=float_type))

    @collector_paused()
    def with_training(self, training: Training, sizes: Mapping[str, int] | None = None) -> SizedModel:
        """The same step of training under other settings, at the same sizes but for these."""
        if (step := self.source.step) is None:
            raise UsageError("this analysis is of inference: give `train` with the module or the checkpoint itself")
        if training == step.training and not sizes:
            return self
        given = self.unranged.given
        model = model_of(replace(step.again(training), roles=self.source.roles))
        model = model.with_given(replace(given, sizes={**given.sizes, **(sizes or {})}))
        return model.at(self.ranges) if self.ranges else model

    def on_device(self, device: str) -> SizedModel:
        """A step of training with this device's kernels. The graph of inference is the same on any."""
        step = self.source.step
        if step is None or accelerator_of(device) == accelerator_of(step.training.device):
            return self
        return self.with_training(replace(step.training, device=device))

    def with_shared_cache(self, pairs: Mapping[str, str] | None = None) -> SizedModel:
        self.source.require_inference("a shared KV cache")
        is_named = isinstance(pairs, Mapping) and all(isinstance(name, str) for name in (*pairs, *pairs.values()))
        if not (pairs is None or is_named):
            raise UsageError("pairs come as a mapping, such as {'past.*': 'present.*'}")
        trace = self.narrowing.general.trace
        found = self.roles.cache if pairs is None else pairs_by_pattern(trace, self.inputs, pairs)
        if not found:
            raise UsageError("found no KV cache: name its inputs and outputs, as in 'past.*=present.*'")
        what_if = self.derivation.what_if
        return self.supposing(replace(what_if, shared=one_to_one([*what_if.shared.items(), *found.items()])))

    def without_overwriting(self) -> SizedModel:
        self.source.require_inference("forbidding overwrites")
        return self.supposing(replace(self.derivation.what_if, overwrites=False))

    def supposing(self, what_if: WhatIf) -> SizedModel:
        derivation = Derivation(self.program, self.given, what_if, self.trace)
        return SizedModel(self.narrowing._replace(derivation=derivation), self.traced_region)

    # Findings

    @cached_property
    def clauses(self) -> tuple[Clause, ...]:
        """What the free sizes must meet in every run."""
        return tuple(dict.fromkeys(clause_at(clause, self.pending) for clause in self.trace.findings.clauses))

    @cached_property
    def clause_groups(self) -> Groups:
        return Groups(self.clauses)

    @property
    def stated_limits(self) -> tuple[Clause, ...]:
        """The context that a decoder's configuration allows. Its graph may run past that, but an engine does not."""
        symbols, checkpoint = self.narrowing.symbols, self.source.checkpoint
        if checkpoint is None or checkpoint.context_limit is None:
            return ()
        if self.source.step:
            return ((le(self._all_given(symbols["seq"]), checkpoint.context_limit),),) if "seq" in symbols else ()
        if not (pasts := self.roles.symbols_for(PAST)):
            return ()
        sequences = self.roles.symbols_for(SEQUENCE)
        tokens = symbols[pasts[0]] + (symbols[sequences[0]] if sequences else 1)
        return ((le(self._all_given(tokens), checkpoint.context_limit),),)

    @property
    def is_past_stated_limit(self) -> bool:
        return any(Condition(clause).decide() is False for clause in self.stated_limits)

    @cached_property
    def needs(self) -> list[tuple[Condition, Constraint]]:
        """Each requirement, with the constraint that it comes from."""
        constraints = self.narrowing.constraints
        if self.traced_region is None:
            return merged(constraints, self.pending)
        of_unknowns = constraints[: len(constraints) - len(self.trace.findings.constraints)]
        return merged([*of_unknowns, *self.traced_region.limits.required], self._all_given)

    @cached_property
    def borders(self) -> list[tuple[Condition, Constraint]]:
        """As `needs`, for the conditions of the region."""
        return merged(self.traced_region.limits.region, self._all_given) if self.traced_region else []

    @property
    def _all_given(self) -> Substitution:
        return Substitution({**self.pending.sizes, **self.sizes})

    @cached_property
    def requirements(self) -> tuple[Requirement, ...]:
        return tuple(Requirement(condition, each.node.name, each.branch) for condition, each in self.needs)

    @property
    def region(self) -> tuple[str, ...]:
        return tuple(str(condition) for condition, _ in self.borders)

    @cached_property
    def unknowns(self) -> tuple[Unknown, ...]:
        about = {name: self.sized(size) for name, size in self.trace.findings.approximations.items()}
        return tuple(
            Unknown(str(size), node.name, None if bound is None else self.sized(bound), about.get(str(size)))
            for size, node, bound, _ in self.trace.findings.unknowns
            if str(size) not in self.pending.sizes
        )

    @property
    def gaps(self) -> tuple[Gap, ...]:
        gaps = (Gap(node.name, node.op_type, reason) for node, reason in self.trace.findings.gaps)
        return tuple(dict.fromkeys(gaps))

    @property
    def assumptions(self) -> tuple[str, ...]:
        notes = self.source.checkpoint.storage.notes if self.source.checkpoint else ()
        return tuple(dict.fromkeys((*notes, *self.narrowing.assumptions)))

    @cached_property
    def conflicts(self) -> tuple[Conflict, ...]:
        symbols = {**self.narrowing.symbols, **self.sizes}
        found = find_conflicts(self.source.proto.graph, self.trace, symbols, self.sized)
        return tuple(dict.fromkeys(found))

    # Narrowing

    def at(self, sizes: Mapping[str, object]) -> SizedModel:
        ranges, others = read_ranges(sizes, self.nameable)
        model = self._further(read_sizes(others, self.nameable), {}, {}) if others or not ranges else self
        if not ranges:
            return model
        from shapewise.analysis.ranges.model import over  # it builds on this class

        return over(model, ranges)

    def within(self, sizes: Mapping[str, int]) -> SizedModel:
        """As `at`, but raises ShapeError where this model's own formulas do not hold at these sizes."""
        sized = self.at(sizes)
        if sized.traced_region is not self.traced_region:
            if not contains(self.clauses, sizes) or 0 in sizes.values() or not sized.symbols:
                raise ShapeError(f"the formulas of {self.source.name} do not hold at {spelt(sizes)}")
            return SizedModel(self.narrowing.further(sizes, {}, {}), self.traced_region)
        return sized

    def with_given(self, given: Given) -> SizedModel:
        return self._further(given.sizes, given.inputs, given.symbols) if given.sizes or given.inputs else self

    def _further(self, sizes: Mapping[str, Size], inputs: Mapping[str, Fact], added: Mapping[str, Dim]) -> SizedModel:
        if self.traced_region is None or sizes.keys().isdisjoint(self.symbols):
            return SizedModel(self.narrowing.further(sizes, inputs, added), self.traced_region)
        given = self.narrowing.given_with(sizes, inputs, added)
        return SizedModel(*self.traced_region.at(given, self.derivation.what_if))

    def in_region(self, region: Region) -> SizedModel:
        """The same sizes and what-ifs, with the formulas of another of the module's traces."""
        return SizedModel(region.narrowing(self.given, self.derivation.what_if), region)

    def narrowed(self, sizes: Mapping[str, object], inputs: Mapping[str, object]) -> SizedModel:
        """Apply sizes and inputs: the symbols' sizes first, then the inputs, then ranges and the sizes of unknowns."""
        single = {name: size for name, size in sizes.items() if not is_range(size, self.free)}
        first = {name: size for name, size in single.items() if name in self.symbols or not inputs}
        model = self.at(first) if first else self
        model = model.with_inputs(inputs) if inputs else model
        last = {name: size for name, size in sizes.items() if name not in first}
        if settled := [name for name in last if name in self.symbols and name not in model.free]:
            raise UsageError(f"{settled[0]} has a range, and the shape of an input gives it one size")
        return model.at(last) if last else model

    def with_inputs(self, inputs: Mapping[str, object]) -> SizedModel:
        try:
            return self.with_declared_inputs(inputs)
        except ShapeError:
            if not self.program.name_assumptions:
                raise
        return self.without_formula_names().with_declared_inputs(inputs)

    def without_formula_names(self) -> SizedModel:
        """The analysis in which an axis whose name reads as a formula has a symbol of its own."""
        general = Derivation(self.program.without_formula_names(), Given(), self.derivation.what_if)
        given = self.given
        return SizedModel(Narrowing.of(general).further(given.sizes, given.inputs, given.symbols))

    def with_declared_inputs(self, inputs: Mapping[str, object]) -> SizedModel:
        """As `with_inputs`, but an axis whose name reads as a formula must have that size."""
        declared = {}
        for name in inputs:
            if name not in self.inputs and name not in self.program.graph.inputs:
                raise not_found("input", name, self.inputs)
            known = self.fact(name)
            # An input with a stored default takes any shape.
            declared[name] = known if name in self.inputs else Tensor(known.dtype, None)
        rankless = (inputs[name] for name, known in declared.items() if known.dims is None)
        added = new_symbols(rankless, {*self.free, *self.sizes, *self.pending.sizes})
        free = {**self.free, **added}
        pairs = {name: (known, read_input(name, inputs[name], known, free)) for name, known in declared.items()}
        sizes = sizes_from_shapes(pairs, free)
        beyond_shapes = {
            name: given
            for name, (known, given) in pairs.items()
            if known.dims is None or given.key() != Tensor(given.dtype, given.dims).key()
        }
        return self._further(sizes, beyond_shapes, added)

    @cached_property
    def free(self) -> Mapping[str, Dim]:
        """The symbols and unknowns that have no size yet."""
        unknowns = {str(unknown.symbol): unknown.symbol for unknown in self.trace.findings.unknowns}
        settled = {*self.sizes, *self.pending.sizes}
        return {name: size for name, size in (self.narrowing.symbols | unknowns).items() if name not in settled}

    @property
    def nameable(self) -> Aliased:
        """As `free`, but an unknown is also found by its node's name for it, such as `nonzero_12`."""
        return Aliased(self.free, {unknown.by_place: str(unknown.symbol) for unknown in self.trace.findings.unknowns})

    # Output

    def annotated(self, tags: bool, reuse: bool, cost: bool) -> ModelProto:
        """A copy whose weights stay where the source has them."""
        self.source.require_onnx("annotating")
        self.require_no_ranges("an annotated model")
        copy = ModelProto()
        copy.CopyFrom(self.source.proto)
        self.annotate_in_place(copy.graph)
        if tags or reuse or cost:
            write_metadata(copy.graph, self.derivation, self.figure, tags=tags, reuse=reuse, cost=cost)
        return copy

    def annotate_in_place(self, graph: GraphProto) -> None:
        annotate(graph, self.trace, self.program.inputs, self.sized_fact)
