"""A model's padded batch: what could be skipped of it, at what price, and the model that does so."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from functools import cached_property, partial

from shapewise.analysis import SizedModel
from shapewise.analysis.flow import Flow
from shapewise.analysis.lazy import opset_of
from shapewise.analysis.samples import SampleSizes
from shapewise.dims import Condition, Size, exact_quotient, symbol, symbols_of, total
from shapewise.dims.solver.conditions import names_in
from shapewise.graph.records import Node
from shapewise.infer.derive import certain_trace
from shapewise.infer.inputs import fresh_name
from shapewise.rewrite.engine.editor import Editor
from shapewise.rewrite.engine.model_checks import Rejected, keeping_checks
from shapewise.rewrite.padding.grid import Grid, Place
from shapewise.rewrite.padding.kernels import kernel_of
from shapewise.rewrite.padding.needs import Needs
from shapewise.rewrite.padding.packing import pack
from shapewise.rewrite.padding.plan import Plan, planned
from shapewise.rewrite.padding.zeros import places_to_zero

_LEAST_SHARE = 0.1  # of the FLOPs that must be packed, since gathering the tokens costs something too


class Batch:
    """The input `like` has its shape. `masks` say where its padding is, each with the value that means padding."""

    def __init__(self, model: SizedModel, like: str, masks: Mapping[str, str | None]) -> None:
        self.model, self.like, self.masks = model, like, masks
        self.symbols = tuple(sorted({name for size in model.shape(like) or () for name in symbols_of(size)}))
        self.flow = Flow(certain_trace(model.program, self.symbols))
        self.grid = Grid(self.flow, like, masks, ranges_may_change=True)
        taken = set(model.nameable)
        self.size_names = fresh_name("tokens", taken), fresh_name("row_tokens", taken)

    # Plans

    @cached_property
    def _strict_grid(self) -> Grid:
        has_ranges = any(map(self.grid.takes_a_range, self.flow.nodes))
        return Grid(self.flow, self.like, self.masks, ranges_may_change=False) if has_ranges else self.grid

    @cached_property
    def _strict_needs(self) -> Needs:
        return self._needs(self._strict_grid, {})

    @cached_property
    def exact(self) -> Plan | None:
        """The plan that changes no output."""
        return self._if_worth_it(planned(self._strict_grid, self._strict_needs))

    @cached_property
    def permitted(self) -> Plan | None:
        """The plan if the outputs that are `shown` become 0, and quantisers see other tokens."""
        return self._if_worth_it(planned(self.grid, self._needs(self.grid, self.shown)))

    @cached_property
    def shown(self) -> dict[str, dict[Place, str]]:
        """The outputs that have an axis of tokens, and that need work to be done at padded positions."""
        outputs = (name for name in self.model.outputs if name in self.grid.activations)
        places = {
            name: found
            for name in outputs
            if (found := places_to_zero(self.grid, self._strict_needs, self.masks, name))
        }

        def contractions(ignored: Mapping[str, Collection[Place]]) -> set[Node]:
            plan = planned(self.grid, self._needs(self.grid, ignored))
            return {node for node in (plan.packed if plan else ()) if self.flow.steps[node].contractions}

        most = contractions(places) if places else set()
        return {x: places[x] for x in places if contractions({y: places[y] for y in places if y != x}) != most}

    def _needs(self, grid: Grid, ignored: Mapping[str, Collection[Place]]) -> Needs:
        return Needs(grid, {name: ignored.get(name, ()) for name in self.model.outputs}, opset_of(self.model))

    def _if_worth_it(self, plan: Plan | None) -> Plan | None:
        """Most of the products on the tokens must be packed. The keys and values alone always could be."""
        if plan is None or self.share(plan) < _LEAST_SHARE:
            return None
        grid, products = self.grid, (node for node in self.flow.nodes if self.flow.steps[node].contractions)
        by_token = [node for node in products if grid.has_matrix(node.outputs[0]) and not kernel_of(self.flow, node)]
        own, whole = (self._sample(self._flops_per_token(nodes)) for nodes in (plan.packed, by_token))
        return plan if 2 * own > whole else None

    # What to tell the user

    def share(self, plan: Plan | None) -> float:
        """Of the FLOPs at sample sizes, those of the packed nodes."""
        flops = self._flops_per_token(plan.packed if plan else ()) * self._positions
        return self._sample(flops) / max(self._sample(self.model.flops), 1)

    def saved_flops(self, plan: Plan) -> Size:
        return self._flops_per_token(plan.packed) * (self._positions - symbol(self.size_names[0], 1))

    def changes_ranges(self, plan: Plan) -> bool:
        return any(map(self.grid.takes_a_range, plan.packed))

    @property
    def has_fused_attention(self) -> bool:
        kernels = (node for node in self.flow.nodes if kernel_of(self.flow, node))
        return any(self.grid.places.get(node.inputs[0]) or self.grid.places.get(node.inputs[1]) for node in kernels)

    @property
    def obstacle(self) -> str:
        """Why there is no exact plan."""
        if self.permitted is None:
            return self.reader
        if shown := list(self.shown):
            return f"{' and '.join(shown)} show{'' if shown[1:] else 's'} the padded positions"
        return "dynamic quantisation takes its ranges from the padded positions too"

    @property
    def reader(self) -> str:
        """Why there is no plan at all."""
        if (node := self._needs(self.grid, self.shown).obstacle) is None:
            return f"too little of its work is known to go token by token, along the axes of {self.like}"
        return f"it is unproved that node {node.name!r} ({node.op_type}) ignores the padded positions"

    @cached_property
    def _sample(self) -> SampleSizes:
        return SampleSizes(self.model)

    @cached_property
    def _positions(self) -> Size:
        batch, seq = self.model.shape(self.like) or ()
        return batch * seq

    def _flops_per_token(self, nodes: Collection[Node]) -> Size:
        packed, work = {node.index for node in nodes}, self.model.derivation.work
        flops = (each.flops for node, each in zip(work.trace.graph.nodes, work.by_node) if node.index in packed)
        quotients = (exact_quotient(each, self._positions) for each in flops)
        return total(each for each in quotients if each is not None)

    # The result

    def packed(self, *, is_exact: bool, metadata: Mapping[str, str]) -> tuple[SizedModel, Plan]:
        """A node that alone enforces a requirement on the batch's sizes stays as it is."""
        grid = self._strict_grid if is_exact else self.grid
        needs, barred = self._needs(grid, {}), set[int]()

        def attempt() -> tuple[SizedModel, Plan]:
            if not (plan := planned(grid, needs, barred)):
                raise Rejected("its nodes would no longer check the sizes of their inputs")
            editor = Editor(self.model, self.flow.trace)
            pack(editor, grid, plan, self.size_names)
            editor.metadata.update(metadata)
            return editor.finish(partial(_refuse_limits_on, self.size_names)), plan

        return keeping_checks(attempt, barred)


def _refuse_limits_on(names: Collection[str], result: SizedModel) -> None:
    """A batch may have any number of real tokens."""
    for clause in result.clauses:
        if names_in(clause).intersection(names):
            raise Rejected(f"the result would need {Condition(clause)}")
