"""Which buffer each activation lives in, from which node to which, and what may be overwritten."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, NamedTuple

from shapewise.cost.load_time import fixed_tensors, varying_in
from shapewise.cost.widths import Widths
from shapewise.dims import Size, eq, maximum
from shapewise.graph.dtypes import BITS
from shapewise.graph.records import Node
from shapewise.opkit.tensor import Tensor
from shapewise.opkit.trace import Step, Trace


class Reuse(NamedTuple):
    """An output that takes over the buffer of an input, which is as large as it or greater."""

    output: int
    input: int
    kind: Literal["equal", "greater"]


@dataclass(eq=False, slots=True)
class Buffer:
    """A tensor and its views. It is live from node `start` to node `last`, both included."""

    names: list[str]
    nbytes: Size | None
    start: int
    last: int
    pinned: bool = False  # an input of the graph, which nothing may overwrite
    borrowed: bool = False  # an enclosing graph owns it, and counts it
    overwrites: Buffer | None = field(default=None, repr=False)  # the buffer that this one replaces at `start`
    scores: Tensor | None = None  # set where it holds a kernel's scores, and no tensor of the graph


class Lifetimes:
    """For one graph. Positions count its nodes in running order, and one more stands for the end of the run."""

    def __init__(
        self,
        trace: Trace,
        varying: Collection[str],
        widths: Widths,
        *,
        borrowed: Collection[str] = (),
        shared: Mapping[str, str] | None = None,
        allows: Callable[[Node, Step, Node], bool] = lambda *_: True,
    ) -> None:
        """`varying` are the inputs and captures that are not weights. `shared` maps an input to an output.

        `allows(node, step, producer)` says whether a node may overwrite what the producer wrote.
        """
        self.trace, self.widths, self._varying, self._allows = trace, widths, varying, allows
        self.end = len(trace.steps)
        self.fixed = fixed_tensors(trace, varying)
        self.buffer_of: dict[str, Buffer] = {}
        self.buffers: list[Buffer] = []
        self._overwrites: dict[int, Reuse] = {}
        self.bodies: dict[int, list[Lifetimes]] = {}
        self._last_read: dict[str, int] = {}
        self._fits: dict[Step, list[Reuse]] = {}
        for name in (*trace.graph.inputs, *trace.graph.captures):
            if name not in self.fixed and trace.facts.get(name) is not None:
                buffer = self._new_buffer(name, 0)
                buffer.last, buffer.pinned, buffer.borrowed = self.end, True, name in borrowed
        self._find_buffers()
        for source, target in (shared or {}).items():
            self._share(self.buffer_of[source], self.buffer_of.get(target))
        self._find_overwrites()

    def in_order(self, nodes: Sequence[Node]) -> Lifetimes:
        """The same main graph with its nodes run in this order."""
        steps = dict(zip(self.trace.graph.nodes, self.trace.steps))
        trace = replace(self.trace, graph=replace(self.trace.graph, nodes=nodes), steps=[steps[node] for node in nodes])
        return Lifetimes(trace, self._varying, self.widths, allows=self._allows)

    def _new_buffer(self, name: str, start: int) -> Buffer:
        buffer = self.buffer_of[name] = Buffer([name], self.widths.nbytes(self.trace.facts[name]), start, start)
        self.buffers.append(buffer)
        return buffer

    def _find_buffers(self) -> None:
        buffer_of, last_read, fixed = self.buffer_of, self._last_read, self.fixed
        for at, (node, step) in enumerate(zip(self.trace.graph.nodes, self.trace.steps)):
            for name in node.reads if node.signature.captures else node.inputs:
                last_read[name] = at
            for place, name in enumerate(node.outputs):
                if name in fixed:
                    continue
                if not place and step.operator and step.operator.view and node.inputs and node.inputs[0] in buffer_of:
                    buffer_of[name] = buffer_of[node.inputs[0]]
                    buffer_of[name].names.append(name)
                else:
                    self._new_buffer(name, at)
                last_read[name] = at
            if step.scores is not None and not fixed.issuperset(node.outputs):
                self.buffers.append(Buffer([], self.widths.nbytes(step.scores), at, at, scores=step.scores))
            if step.bodies and not fixed.issuperset(node.outputs):
                self.bodies[at] = self._of_bodies(node, step)
        last_read.update(dict.fromkeys(self.trace.graph.outputs, self.end))
        for name, buffer in buffer_of.items():
            buffer.last = max(buffer.last, last_read.get(name, 0))

    def _of_bodies(self, node: Node, step: Step) -> list[Lifetimes]:
        inner = []
        for body in step.bodies:
            graph = body.trace.graph
            borrowed = {*graph.captures, *(graph.inputs if body.is_call else ())}
            varying = varying_in(body, node, self.fixed)
            inner.append(Lifetimes(body.trace, varying, self.widths, borrowed=borrowed, allows=self._allows))
        return inner

    def _share(self, home: Buffer, guest: Buffer | None) -> None:
        """An output moves into an input's buffer, which is then as large as either."""
        if guest is None or guest.pinned:
            return
        home.nbytes = None if home.nbytes is None or guest.nbytes is None else maximum(home.nbytes, guest.nbytes)
        home.names += guest.names
        self.buffer_of.update(dict.fromkeys(guest.names, home))
        self.buffers.remove(guest)

    def _find_overwrites(self) -> None:
        buffer_of = self.buffer_of
        for at, (node, step) in enumerate(zip(self.trace.graph.nodes, self.trace.steps)):
            if not step.operator or not step.operator.inplace or step.operator.view or not node.outputs:
                continue
            output = buffer_of.get(node.outputs[0])
            if output is None or output.pinned:
                continue
            for reuse in self._fitting(step):
                old = buffer_of.get(node.inputs[reuse.input])
                if old is None or old.last != at or old.pinned or not self._only_safe_consumers(old, node, step):
                    continue
                if self._allows(node, step, self.trace.graph.nodes[old.start]):
                    output.overwrites, self._overwrites[at] = old, reuse
                    break

    @cached_property
    def reuses(self) -> list[Reuse | None]:
        """For each node, the input whose buffer its output takes over, if any.

        A view counts as taking its buffer over when no earlier name for that buffer is read afterwards.
        """
        reuses = [self._overwrites.get(at) for at in range(self.end)]
        made_at = {name: at for at, node in enumerate(self.trace.graph.nodes) for name in node.outputs}
        for buffer in self.buffers:
            read_until = 0
            for name in () if buffer.pinned else buffer.names:
                if buffer.start < made_at[name] >= read_until:
                    reuses[made_at[name]] = Reuse(0, 0, "equal")
                read_until = max(read_until, self._last_read.get(name, 0))
        return reuses

    def _fitting(self, step: Step) -> list[Reuse]:
        """The inputs that the operator may overwrite and that its output fits in, those of equal size first."""
        if step not in self._fits:
            output, found = step.outputs[0], []
            bits = BITS.get(self.widths.dtype(output.dtype))
            for at, fact in enumerate(step.inputs):
                if bits and _may_overwrite(step, at) and isinstance(fact, Tensor) and self._same_count(fact, output):
                    own = BITS.get(self.widths.dtype(fact.dtype), 0)
                    if own >= bits:
                        found.append(Reuse(0, at, "equal" if own == bits else "greater"))
            self._fits[step] = sorted(found, key=lambda reuse: reuse.kind)
        return self._fits[step]

    def _same_count(self, tensor: Tensor, other: object) -> bool:
        if not isinstance(other, Tensor) or tensor.dims is None or other.dims is None:
            return False
        if tensor.dims == other.dims or tensor.size == other.size:
            return True
        return tensor.rank == other.rank and all(map(self.trace.decide, map(eq, tensor.dims, other.dims)))

    def _only_safe_consumers(self, buffer: Buffer, node: Node, step: Step) -> bool:
        """False where the node also reads this buffer through an input that it may not overwrite."""
        return all(
            _may_overwrite(step, at) for at, name in enumerate(node.inputs) if self.buffer_of.get(name) is buffer
        )

    @cached_property
    def released(self) -> list[tuple[str, ...]]:
        """For each node, the intermediates that nothing reads after it: its inputs in order, then unread outputs."""
        graph = self.trace.graph
        kept = {*graph.inputs, *graph.captures, *self.fixed}
        return [
            tuple(
                name
                for name in dict.fromkeys((*node.reads, *node.outputs))
                if name not in kept and self._last_read[name] == at
            )
            for at, node in enumerate(graph.nodes)
        ]


def _may_overwrite(step: Step, input_index: int) -> bool:
    allowed = step.operator.inplace if step.operator else False
    return allowed if isinstance(allowed, bool) else input_index in allowed
