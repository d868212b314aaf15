"""Comparing every tensor's derived shape with the one that onnxruntime computes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from shapewise.analysis import SizedModel
from shapewise.analysis.branches import branches_of
from shapewise.analysis.samples import small_sizes
from shapewise.dims import Dim, Size, Substitution
from shapewise.graph.dtypes import UNDEFINED
from shapewise.opkit.tensor import Tensor
from shapewise.opkit.trace import Trace
from shapewise.progress import working_on
from shapewise.runtime.feeds import make_feeds
from shapewise.runtime.session import RunRefused, Session, open_session


@dataclass(frozen=True)
class Difference:
    tensor: str
    formula: str
    derived: str
    actual: str


@dataclass(frozen=True)
class CheckedRun:
    sizes: Mapping[str, Size]
    agreed: int = 0
    unchecked: tuple[str, ...] = ()  # tensors for which we have no whole shape to compare
    differences: tuple[Difference, ...] = ()
    refusal: str | None = None  # why onnxruntime did not run sizes that we accept
    is_inputs_fault: bool = False  # it refused a made-up value, such as an index, and not a size
    branch: str | None = None  # the value that picks it
    in_bodies: int = 0  # tensors inside Ifs, loops and functions, which onnxruntime cannot output

    @property
    def passed(self) -> bool:
        return not self.differences and self.refusal is None


@working_on("Running the model in onnxruntime")
def checked_runs(analysis: SizedModel, count: int) -> list[CheckedRun]:
    """Run the model at `count` sizes that meet its requirements."""
    analysis.source.require_onnx("checking")
    if branches := [(each.option, each.model) for each in branches_of(analysis) if each.model]:
        return [replace(run, branch=option) for option, model in branches for run in checked_runs(model, count)]
    samples = small_sizes(analysis, count)
    make_feeds(analysis.at(samples[0]), 1)  # an input that we cannot make is refused before the model is loaded
    source, graph = analysis.source, analysis.trace.graph
    names = [name for node in graph.nodes for name in node.outputs if name] or graph.outputs
    with open_session(source.proto, source, names) as session:
        return [_checked_run(analysis, session, sizes) for sizes in samples]


def _checked_run(analysis: SizedModel, session: Session, sizes: dict[str, int]) -> CheckedRun:
    sized = analysis.at(sizes)
    refusals = []
    for integers in (1, 0):  # 1 suits masks and lengths, and 0 is an index into any table
        try:
            actual = session.types_and_shapes(make_feeds(sized, integers))
        except RunRefused as refusal:
            refusals.append(str(refusal))
        else:
            return _compared(analysis, sizes, actual, sized.sizes)
    return CheckedRun(sized.sizes, refusal=refusals[0], is_inputs_fault=_is_about_values(analysis, refusals))


def _is_about_values(analysis: SizedModel, refusals: list[str]) -> bool:
    """Whether each refusal is of an index that comes from the inputs' values, and not from their shapes."""
    from_values = set(analysis.inputs)
    nodes = analysis.trace.graph.nodes
    for node in nodes:
        if node.op_type not in ("Shape", "Size") and not from_values.isdisjoint(node.reads):
            from_values.update(node.outputs)
    picking = [
        node for node in nodes if node.op_type.startswith(("Gather", "Scatter")) and node.inputs[1] in from_values
    ]
    return all(any(f"{node.op_type} node. Name:'{node.own_name}'" in text for node in picking) for text in refusals)


def _compared(
    analysis: SizedModel,
    sizes: dict[str, int],
    actual: Mapping[str, tuple[int, tuple[int, ...]]],
    all_sizes: Mapping[str, Size],
) -> CheckedRun:
    """The formulas are evaluated, not derived again: they are what the user is asked to trust."""
    unknowns = {unknown.name for unknown in analysis.unknowns}
    known = dict(sizes)
    for name, (_, shape) in actual.items():  # read each unknown from the first axis that is exactly it
        for size, real in zip(analysis.shape(name) or (), shape):
            if isinstance(size, Dim) and str(size) in unknowns:
                known.setdefault(str(size), real)
    evaluate = Substitution(known)
    agreed, unchecked, differences = 0, [], []
    for name, (dtype, shape) in actual.items():
        formula = analysis.fact(name)
        ours = Tensor(formula.dtype, None if formula.dims is None else map(evaluate, formula.dims))
        if _contradicts(ours, dtype, shape):
            differences.append(Difference(name, repr(formula), repr(ours), repr(Tensor(dtype, shape))))
        elif ours.dims == shape and ours.dtype == dtype:
            agreed += 1
        else:
            unchecked.append(name)
    return CheckedRun(
        all_sizes, agreed, tuple(unchecked), tuple(differences), in_bodies=_in_bodies(analysis.at(sizes).trace)
    )


def _in_bodies(trace: Trace) -> int:
    bodies = ({body.trace.graph: body.trace for body in step.bodies}.values() for step in trace.steps)
    return sum(
        sum(len(node.outputs) for node in each.graph.nodes) + _in_bodies(each) for some in bodies for each in some
    )


def _contradicts(ours: Tensor, dtype: int, shape: tuple[int, ...]) -> bool:
    if ours.dtype not in (UNDEFINED, dtype):
        return True
    if ours.dims is None:
        return False
    return ours.rank != len(shape) or any(isinstance(a, int) and a != b for a, b in zip(ours.dims, shape))
