"""Telling a size that an export baked in from a real limit, by trying to free it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import TYPE_CHECKING

from onnx import ValueInfoProto

from shapewise.analysis import SizedModel
from shapewise.analysis.flow import Flow
from shapewise.analysis.requirements import clause_at
from shapewise.dims import Condition, Size, Substitution, eq, examples, ge, product, symbol, symbols_of
from shapewise.dims.expr.atoms import Symbol
from shapewise.dims.expr.core import atom_of
from shapewise.dims.solver.conditions import names_in
from shapewise.graph.records import Node
from shapewise.infer.inputs import declared_dims, read_inputs
from shapewise.infer.provenance import Place, shown
from shapewise.opkit.trace import Clause, binding
from shapewise.results.lint import Finding, Lint, other_notes
from shapewise.rewrite.reshaping.exported import LARGE, old_sizes
from shapewise.rewrite.reshaping.pins import pinning_parts
from shapewise.rewrite.reshaping.repairs import Change, Stuck, is_layer
from shapewise.rewrite.reshaping.request import Freed
from shapewise.rewrite.reshaping.trying.trials import Trials, freed_in

if TYPE_CHECKING:
    from shapewise.rewrite.reshaping.freeing import Freeing

_FIX = "run lint --fix, or export again with the size taken from the tensor's shape, and not made a Python number"
_SETTLE = "run lint --fix, and settle each doubt that it lists with --keep or --follow"
_GIVE_SIZES = "run lint --fix with the sizes of the export in --at, which the model does not show"
_EXPORT = "export again with the size taken from the tensor's shape, or declare the dimension as fixed"


@dataclass
class Suspect:
    """Symbols that are declared dynamic, though the model works at only one size of them."""

    trials: Trials
    kind: str
    problem: str
    node: Node
    sizes: Mapping[str, int]  # at which it was exported; empty where we cannot tell
    is_guessed: bool = False  # other sizes meet its requirements too
    may_be_meant: bool = False  # the constant may be a window size, and not a baked length

    @property
    def model(self) -> SizedModel:
        return self.trials.model

    @property
    def freed(self) -> dict[str, Freed]:
        return freed_in(self.model, self.sizes)

    @cached_property
    def attempt(self) -> Freeing | None:
        """What freezing the model at `sizes` and freeing the symbols again gives. None where that cannot be tried."""
        return self.trials.outcome(self.sizes)

    @property
    def can_be_freed(self) -> bool:
        """Whether no node is stuck. The user may still have to settle some doubts."""
        return self.attempt is not None and not self.attempt.stuck

    @property
    def is_baked(self) -> bool:
        """Whether a constant other than a weight holds the size."""
        return any(map(self._cause, self.attempt.changes if self.attempt else ()))

    @property
    def is_a_width(self) -> bool:
        """Whether only a layer's weights hold the size, as they do the channels."""
        nodes = [each.place.name for each in self.attempt.stuck if each.is_limit] if self.attempt else [self.node.name]
        return not self.is_baked and not self.trials.layers.isdisjoint(nodes)

    @property
    def obstacle(self) -> Stuck | None:
        """The first node whose weight or attribute keeps the symbols from being freed."""
        return next((each for each in self.attempt.stuck if each.is_limit), None) if self.attempt else None

    def limit(self) -> Finding | None:
        """The note for a size that a weight or an attribute really fixes. None where it is a defect."""
        if self.kind != "pinned":
            return None
        if self.attempt is None:
            is_real = self.node.op_type not in ("Reshape", "Expand")
            return Finding("limit", self.problem, self.node.name) if is_real else None
        stuck = self.obstacle
        if stuck is None or ((self.is_baked or self.attempt.doubts) and stuck.place.name not in self.trials.layers):
            return None
        return Finding("limit", self.problem, stuck.place.name, f"it {stuck.reason}")

    def defects(self) -> list[Finding]:
        changes, stuck = (self.attempt.changes, self.attempt.stuck) if self.attempt else ((), ())
        causes = {each.node.name: cause for each in changes if (cause := self._cause(each))}
        causes |= {each.place.name: f"it {each.reason}" for each in stuck}
        facts = self.model.trace.facts
        inputs = ", ".join(shown(facts[name]) for name in self.node.inputs if name in facts)
        doubts = self.attempt.doubts if self.attempt else []
        causes |= {x.node: f"it {x.constant}, which may or may not stand for the old size" for x in doubts}
        if not self.can_be_freed or self.is_guessed:
            remedy = _GIVE_SIZES if self.can_be_freed else _EXPORT
        else:
            remedy = _SETTLE if doubts or self.may_be_meant else _FIX
        causes = causes or {self.node.name: f"it works on {inputs}"}
        return [Finding(self.kind, self.problem, node, cause, remedy, remedy is _FIX) for node, cause in causes.items()]

    def _cause(self, change: Change) -> str | None:
        """Where the old size came from. None where the graph computes it, so that it only looked like a constant."""
        facts = self.model.trace.facts
        if change.constant is None or change.constant[0] not in facts:
            return f"it holds the old size in {change.what}"
        name, at = change.constant
        if name not in change.node.inputs or facts[name].values is None or len(facts[name].dims or ()) > 1:
            return f"its operand {name!r} was stored as {facts[name]!r}"
        causes = self.trials.provenance.causes([Place(name, at, True)])
        if any(each.node and each.node.op_type in ("Shape", "Size") for each in causes):
            return None
        origin = causes[0].node.name if causes[0].node else causes[0].place.tensor
        return f"its input {shown(facts[name])} has the constant {causes[-1].size}, from {origin!r}"


def suspects(model: SizedModel, exported: Mapping[str, int] | None = None) -> list[Suspect]:
    """`exported` has any sizes that the user knows the model to have been exported at."""
    trials = Trials(model)
    found = [*_pinned(trials, exported or {}), *_mixing(trials)]
    distinct = list({tuple(each.sizes) or each.node: each for each in reversed(found)}.values())[::-1]
    trials.expect([each.sizes for each in distinct if each.kind == "pinned"])
    return distinct


def _pinned(trials: Trials, exported: Mapping[str, int]) -> Iterator[Suspect]:
    model = trials.model
    symbols, large = set(model.symbols), Substitution(dict.fromkeys(model.symbols, LARGE))
    region = model.traced_region  # a module runs outside it
    for constraint in binding(region.limits.required if region else model.trace.findings.constraints):
        if not names_in(constraint.clause) <= symbols or Condition(constraint.clause).map(large).decide():
            continue
        for clause in pinning_parts(constraint.clause, symbols):
            names = sorted(names_in(clause))
            if not examples([clause, *((ge(symbol(name), LARGE),) for name in names)], names, 1):
                subject = f"{' and '.join(names)} {'are' if names[1:] else 'is'}"
                problem = f"{subject} declared dynamic, but the model needs {Condition(clause)}"
                sizes, is_guessed = old_sizes(model, constraint, names, exported)
                yield Suspect(trials, "pinned", problem, constraint.node, sizes, is_guessed)


def _mixing(trials: Trials) -> Iterator[Suspect]:
    """Reshapes that mix the rows of a batch. A -1 takes whatever is left, and so hides a wrong constant beside it."""
    model, symbols = trials.model, set(trials.model.symbols)
    batches = symbols.intersection(model.possible_batches)
    harmful = cache(partial(_batches_whose_mixing_affects_output, model))
    needed: dict[Node, list[Clause]] = {}
    for constraint in binding(model.trace.findings.constraints):
        needed.setdefault(constraint.node, []).append(constraint.clause)
    seen, from_data = set(), _from_data(model)
    for node, step in zip(model.trace.graph.nodes, model.trace.steps):
        entries = step.inputs[1].values if node.op_type == "Reshape" and step.inputs[1:] and step.inputs[1] else None
        key = step, node.inputs[0] in from_data if entries else None
        if key in seen or not entries or -1 not in entries or not (dims := step.outputs[0].dims):
            continue
        seen.add(key)
        rows, rest, shape = entries[0], dims[entries.index(-1)], model.shape(node.inputs[0]) or ()
        for batch in symbols_of(rest) & batches if symbols_of(rest) <= symbols else ():
            problem = f"at some sizes, the rows of {batch} are mixed with another axis"
            if node.inputs[0] not in from_data and batch not in symbols_of(product(shape)):
                problem = f"a stored tensor is dealt out among the rows of {batch}"
                sizes = {batch: 1} if shape[:1] == (1,) else {}
                yield Suspect(trials, "mixes", f"{problem}, so a row depends on the batch's size", node, sizes)
            elif _needs_other_rows(model, needed.get(node, ()), batch):
                yield _with_baked_length(trials, problem, node, sorted(symbols_of(rest) - {batch}), entries)
            elif shape[:1] == (symbol(batch),) and isinstance(rows, int) and rows > 0 and batch in harmful():
                yield Suspect(trials, "mixes", problem, node, {batch: rows}, may_be_meant=rows != 1)


def _from_data(model: SizedModel) -> set[str]:
    """The tensors that the inputs' values reach, and not only their shapes."""
    found = set(model.inputs)
    for node in model.trace.graph.nodes:
        if node.op_type not in ("Shape", "Size") and not found.isdisjoint(node.reads):
            found.update(node.outputs)
    return found


def _needs_other_rows(model: SizedModel, needed: Iterable[Clause], batch: str) -> bool:
    """Whether there are sizes at which a node with these needs takes a batch, but would not take one row of it."""
    for clause in (each for each in needed if batch in names_in(each)):
        alone = [(each.negated(),) for each in clause_at(clause, Substitution({batch: 1}))]
        related = model.clause_groups.around(names_in(clause))
        if examples([*related.clauses, *alone], model.symbols_among(related.names), 1):
            return True
    return False


def _with_baked_length(trials: Trials, problem: str, node: Node, names: list[str], entries: Sequence[Size]) -> Suspect:
    """Finds the baked length: the one constant in the target that frees the model when it is made dynamic."""
    tried = (
        Suspect(trials, "mixes", problem, node, {name: size})
        for name in names
        for size in set(entries)
        if isinstance(size, int) and size > 1 and len(names) == 1
    )
    good = [each for each in tried if each.can_be_freed and _changes_its_node(each)]
    if len(good) != 1:
        return Suspect(trials, "mixes", problem, node, {})
    return replace(good[0], may_be_meant=_may_cut_windows(trials.model, node, *good[0].sizes))


def _may_cut_windows(model: SizedModel, node: Node, length: str) -> bool:
    """Whether the constant may be a window's size, and not a baked length.

    It may be where the Reshape would change nothing with the length in its place. It may also be where other Reshapes
    read the length from a shape, unless one of them does so for these same shapes.
    """
    before, after = (model.shape(name) or () for name in (node.inputs[0], node.outputs[0]))
    if len(after) <= len(before) and before[len(before) - len(after) + 2 :] == after[2:]:
        return True
    reshapes = (each for each in model.trace.graph.nodes if each.op_type == "Reshape")
    measured = [each for each in reshapes if symbol(length) in (model.trace.facts[each.inputs[1]].values or ())]
    twin = before, (*before[:2], *after[2:])
    return bool(measured) and all((model.shape(x.inputs[0]), model.shape(x.outputs[0])) != twin for x in measured)


def _changes_its_node(suspect: Suspect) -> bool:
    return any(each.node.name == suspect.node.name for each in (suspect.attempt.changes if suspect.attempt else ()))


def _batches_whose_mixing_affects_output(model: SizedModel) -> set[str]:
    """Merging a batch with another axis is harmless until a node works along it, or an output lacks its batch."""
    flow, found = Flow(model.trace), set[str]()
    for node in flow.nodes:
        if is_layer(flow, node) or node.op_type.startswith(("Softmax", "LogSoftmax", "Reduce", "Arg", "CumSum")):
            apart = {link.inputs.get(0) for link in flow.node_map(node).links}
            along = [size for axis, size in enumerate(flow.shape(node.inputs[0]) or ()) if axis not in apart]
            found.update(name for size in along for name in symbols_of(size) if size != symbol(name))
    for name, dims in _declared(model.source.proto.graph.output).items():
        if dims and isinstance(dims[0], str) and (model.shape(name) or ())[:1] == (1,):
            found.add(dims[0])
    return found


def _declared(values: Iterable[ValueInfoProto]) -> dict[str, list[int | str | None]]:
    return {value.name: declared_dims(value.type) or [] for value in values}


def misnamed_inputs(model: SizedModel) -> list[tuple[str, int, str]]:
    """Input axes whose names are formulas that the graph does not require, as (input, axis, name)."""
    trusting = read_inputs(model.source, model.program.graph.initializers)
    if model.program.name_assumptions or not trusting.assumptions:
        return []
    named = _declared(model.source.proto.graph.input)
    return [
        (name, axis, str(named[name][axis]))
        for name in model.inputs
        for axis, sizes in enumerate(zip(trusting.facts[name].dims or (), model.shape(name) or ()))
        if sizes[0] != sizes[1]
    ]


def _names(model: SizedModel) -> Iterator[Finding]:
    remedy = "run lint --fix, which declares what the graph does"
    for name, axis, text in misnamed_inputs(model):
        own = (model.shape(name) or ())[axis]
        needs = [each for each in model.requirements if not symbols_of(own).isdisjoint(each.symbols)]
        cause = f"the graph needs {needs[0].condition}" if needs else "taken at its word, it would pin a symbol"
        problem = f"axis {axis} of {name} is named {text!r}, which it need not be"
        yield Finding("name", problem, needs[0].node if needs else name, cause, remedy, True)
    declared = _declared(model.source.proto.graph.output)
    for conflict in model.conflicts:
        pairs = zip(declared.get(conflict.tensor, ()), model.shape(conflict.tensor) or ())
        named = [(str(dim), size) for dim, size in pairs if dim in model.symbols]
        wrong = [(dim, size) for dim, size in named if not model.trace.decide(eq(symbol(dim), size))]
        if wrong:
            problem = f"output {conflict.tensor} has a dimension named {wrong[0][0]}, which is really {wrong[0][1]}"
            yield Finding("name", problem, conflict.tensor, str(conflict), remedy, True)
        else:
            cause = "the file's declaration is out of date"
            yield Finding("stale", str(conflict), conflict.tensor, cause, "run annotate")


def _nodes_by_pin(model: SizedModel) -> dict[tuple[str, int], list[str]]:
    """The nodes that require `symbol == size`, by symbol and size."""
    nodes: dict[tuple[str, int], list[str]] = {}
    for requirement in model.requirements:
        match requirement.relations:
            case [(pinned, "==", int(size))] | [(int(size), "==", pinned)]:
                if isinstance(atom := atom_of(pinned), Symbol):
                    nodes.setdefault((atom.name, size), []).append(requirement.node)
    return nodes


def lint_of(model: SizedModel) -> Lint:
    defects, notes, explained = list[Finding](), list[Finding](), set[str]()
    pinning = _nodes_by_pin(model)
    for suspect in suspects(model):
        explained.update([suspect.node.name], *(pinning.get(each, ()) for each in suspect.sizes.items()))
        if limit := suspect.limit():
            notes.append(limit)
        else:
            defects += suspect.defects()
    mixes = any(each.kind == "mixes" for each in defects)
    for finding in _names(model):
        is_echo = finding.kind == "name" and mixes
        (notes if finding.kind == "stale" else defects).extend([] if is_echo else [finding])
    unexplained = (each for each in model.requirements if each.node not in explained)
    notes += [Finding("limit", f"the model needs {each}", each.node, requirement=each) for each in unexplained]
    notes += other_notes(model)
    return Lint(model, defects, notes)
