"""The pass that computes only the rows that are read, as one row of the last layer for a class token."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from shapewise.analysis import SizedModel
from shapewise.analysis.flow import Flow, Member
from shapewise.analysis.lazy import opset_of
from shapewise.dims import Size
from shapewise.errors import LimitError
from shapewise.graph.dtypes import FLOAT16, FLOATS
from shapewise.infer.derive import certain_trace
from shapewise.results.pass_report import Kind, Section, Tally
from shapewise.rewrite.engine.driver import excuse_for_pass
from shapewise.rewrite.engine.editor import Editor
from shapewise.rewrite.engine.model_checks import Rejected, keeping_checks
from shapewise.rewrite.engine.nonempty import emptying
from shapewise.rewrite.engine.registry import rule
from shapewise.rewrite.engine.size_builder import SizeBuilder
from shapewise.rewrite.options import FIRST_OPSET
from shapewise.rewrite.request import Done, Request
from shapewise.rewrite.rules.input_sizes import follows_from_inputs
from shapewise.rewrite.unread.cuts import Cut
from shapewise.rewrite.unread.empty_inputs import MOST_SYMBOLS, require_same_when_empty
from shapewise.rewrite.unread.planning import Planner, Policy
from shapewise.rewrite.unread.savings import Savings
from shapewise.rewrite.unread.writing import write

_NAME = "UnreadElements"
_MOST_EDITS = 8  # each cuts along one axis of a tensor, or unmerges one projection
# These round each element alike, wherever it lies in a kernel's vectors and blocks.
_ALWAYS_ALIKE = frozenset(["Add", "Sub", "Mul", "Neg", "Abs", "Relu", "Where", "Cast", "Min", "Max", "Clip"])


@dataclass(frozen=True)
class Kept:
    """The rows of a tensor that are still computed."""

    tensor: str
    axis: int
    length: Size
    start: int  # counted from the end where it is negative
    count: int
    nodes: int  # that compute only these rows


@dataclass(frozen=True)
class Unread(Tally):
    kept: Sequence[Kept] = field(default_factory=tuple)

    def entries(self, after: SizedModel) -> Mapping[str, object]:
        return {"unread": self.kept} if self.kept else {}

    def sections(self, after: SizedModel) -> Iterator[Section]:
        columns: list[tuple[str, Kind]] = [("Tensor", "name"), ("Axis", "number"), ("Keeps", "prose")]
        rows = [(each.tensor, str(each.axis), _in_words(each), f"{each.nodes:,}") for each in self.kept]
        if rows:
            yield Section("Unread elements", "are no longer computed", [*columns, ("Nodes", "number")], rows)


def _in_words(kept: Kept) -> str:
    if kept.start > 0:
        return f"{kept.count:,} of {kept.length}, from {kept.start:,}"
    return f"the {'last' if kept.start else 'first'} {kept.count:,} of {kept.length}"


def cut_unread(model: SizedModel, request: Request) -> Done | None:
    """Users select this pass like a rule. `--last-token` uses it for the logits, whatever they select."""
    selection, logits = request.selection, request.logits
    policy = Policy(selection.get(_NAME) is not None, _NAME in selection.named, logits.name if logits else None)
    if not (policy.paying or logits) or opset_of(model) < FIRST_OPSET:
        return None
    nonempty = set(emptying(request.before.shape(logits.name) or ())) if logits else set()
    savings, kept, skipped = Savings(model, request.sizes), list[Kept](), {}
    try:
        for _ in range(_MOST_EDITS):
            if not (done := unread_elements.function(model, savings, policy, nonempty)):
                break
            model = done[0]
            kept += done[1]
    except (Rejected, LimitError) as refusal:
        skipped[_NAME] = str(refusal)
    except Exception as error:
        if not (excuse := excuse_for_pass(unread_elements, error)):
            raise
        skipped[_NAME] = excuse
    return Done(model, Unread({_NAME: len(kept)} if kept else {}, skipped, kept)) if kept or skipped else None


@rule(_NAME, whole_graph=True, rounds=True)
def unread_elements(
    model: SizedModel, savings: Savings, policy: Policy, nonempty: set[str]
) -> tuple[SizedModel, list[Kept]] | None:
    """Compute only the rows or channels that a Slice, a Gather or a Split goes on to read."""
    glance = Planner(model.trace, savings, policy)  # most models have nothing to cut, and are spared a second walk
    if not glance.seeds:
        return None
    glance.excuse_measures(lambda _: True)
    if not glance.reach:
        return None
    certain = Planner(certain_trace(model.program, nonempty), savings, policy)
    certain.excuse_measures(lambda _: True)
    if not certain.reach >= glance.reach:
        shapes = (model.shape(name) or () for node in glance.reach for name in node.outputs if name)
        symbols = {name for shape in set(shapes) for name in emptying(shape)}.intersection(model.symbols) - nonempty
        if 0 < len(symbols) <= MOST_SYMBOLS:
            planner = Planner(certain_trace(model.program, nonempty | symbols), savings, policy)
            with suppress(Rejected):
                if done := _edited(model, planner, partial(require_same_when_empty, model, symbols, nonempty)):
                    return done
    return _edited(model, Planner(certain.flow.trace, savings, policy)) if certain.reach else None


def _edited(
    model: SizedModel, planner: Planner, check: Callable[[SizedModel], None] | None = None
) -> tuple[SizedModel, list[Kept]] | None:
    """A node that enforces a requirement which its copy would not is left whole, and the cuts are planned again."""
    flow = planner.flow
    editors = [Editor(model, flow.trace)]  # the first serves the first attempt too, since each copies the model
    sizes = SizeBuilder(editors[0])
    planner.excuse_measures(lambda node: follows_from_inputs(sizes, flow.tensor(node.outputs[0])))

    def attempt() -> tuple[SizedModel, list[Kept]] | None:
        editor = editors.pop() if editors else Editor(model, flow.trace)
        if not (cuts := planner.plan(partial(_may_round_differently, editor, flow))):
            return None
        write(editor, flow, cuts, planner.measures)
        is_unmerging = len(cuts) > 1 and cuts[0].region is cuts[1].region
        return editor.finish(check), [] if is_unmerging else list(map(_kept, cuts))

    return keeping_checks(attempt, flow.barred)


def _may_round_differently(editor: Editor, flow: Flow, member: Member) -> bool:
    """Kernels round differently at other numbers of rows, and onnxruntime may round float16 only at a copy."""
    step = flow.steps[member.node]
    computes = bool(step.contractions or step.arithmetic or (step.operator and step.operator.flops))
    exposed = [name for name, _ in member.makes] if computes and member.node.op_type not in _ALWAYS_ALIKE else []
    exposed += [name for name, _ in (*member.takes, *member.makes) if flow.facts[name].dtype == FLOAT16]
    return all(editor.may_round(editor.value(name)) for name in exposed if flow.facts[name].dtype in FLOATS)


def _kept(cut: Cut) -> Kept:
    pick = cut.picks[0]
    return Kept(pick.tensor, pick.part.axis, pick.part.length, cut.rows.start, cut.rows.most, len(cut.region.members))
