"""The graphs that run at the given sizes, the main graph and the bodies in it, and the bytes that are live in each."""

from __future__ import annotations

from collections.abc import Container, Iterator
from dataclasses import dataclass
from functools import cached_property

from shapewise.analysis import SizedModel
from shapewise.dims import Size, Substitution, maximum
from shapewise.graph.records import Node
from shapewise.memory.lifetimes import Buffer, Lifetimes
from shapewise.memory.peak import Profile, repeats
from shapewise.opkit.trace import Body, Trace

_CONTROL_FLOW = ("If", "Loop", "Scan")


@dataclass(eq=False)
class Run:
    """One walk of a graph. A short Loop has one for each iteration, and a branch that the sizes rule out has none."""

    model: SizedModel
    lifetimes: Lifetimes
    caller: tuple[Run, int] | None = None  # the graph around it, and the position of the node that runs it
    loops: tuple[Body, ...] = ()  # those around it whose iteration is a symbol, the innermost first

    @property
    def trace(self) -> Trace:
        return self.lifetimes.trace

    @cached_property
    def profile(self) -> Profile:
        return Profile(self.lifetimes) if self.caller else self.model.derivation.profile

    def at_ends(self, size: Size) -> list[Size]:
        """The size in the first and in the last iteration of each loop around it."""
        sizes = [self.model.figure(size)]
        for loop in self.loops:
            last = maximum(self.model.figure(loop.times) - 1, 0)
            sizes = [Substitution({str(loop.counter): end})(each) for each in sizes for end in (0, last)]
        return sizes

    def largest(self, size: Size | None) -> int:
        """The most of those, or 0 where it is unknown."""
        return max((each for each in self.at_ends(0 if size is None else size) if isinstance(each, int)), default=0)

    @cached_property
    def outside(self) -> int:
        """The bytes that the graphs around it hold while it runs."""
        return sum(nbytes for _, nbytes in self._held_outside())

    @cached_property
    def live(self) -> list[int]:
        """The bytes that are live while each node runs, those outside included."""
        return [self.outside + self.largest(size) for size in self.profile.by_node()]

    @cached_property
    def results(self) -> set[str]:
        """Its tensors that are the model's outputs, or become them as the outputs of an If."""
        if self.caller is None:
            return set(self.trace.graph.outputs)
        run, at = self.caller
        outer = () if repeats(run.trace.steps[at].bodies) else run.trace.graph.nodes[at].outputs
        return {name for name, becomes in zip(self.trace.graph.outputs, outer) if becomes in run.results}

    def unmade(self, position: int) -> int:
        """The bytes of the model's outputs that do not exist yet while this node runs."""
        outside = self.caller[0].unmade(self.caller[1]) if self.caller else 0
        return outside + sum(nbytes for start, nbytes in self._result_buffers if start > position)

    @cached_property
    def _result_buffers(self) -> list[tuple[int, int]]:
        buffers = {self.lifetimes.buffer_of[name] for name in self.results if name in self.lifetimes.buffer_of}
        return [(buffer.start, self.largest(buffer.nbytes)) for buffer in buffers]

    def tensors_at(self, position: int) -> list[tuple[str, int]]:
        """The name and the bytes of each tensor that is live there, but for those in the node's own bodies."""
        return [*self._held_outside(), *map(self._named, self.profile.live_at(position))]

    def _held_outside(self) -> list[tuple[str, int]]:
        if self.caller is None:
            return []
        run, at = self.caller
        # A body that runs once makes its node's outputs, so they count as its own.
        own = () if repeats(run.trace.steps[at].bodies) else run.trace.graph.nodes[at].outputs
        return [(name, nbytes) for name, nbytes in run.tensors_at(at) if name not in own]

    def _named(self, buffer: Buffer) -> tuple[str, int]:
        name = buffer.names[0] if buffer.names else scores_of(self.trace.graph.nodes[buffer.start])
        return name, self.largest(buffer.nbytes)

    def with_bodies(self, skipped: Container[str]) -> Iterator[Run]:
        yield self
        for at, bodies in self.lifetimes.bodies.items():
            node = self.trace.graph.nodes[at]
            if is_control_flow(node) and node.name not in skipped:
                for body, lifetimes in zip(self.trace.steps[at].bodies, bodies):
                    loops = self.loops if body.counter is None else (body, *self.loops)
                    yield from Run(self.model, lifetimes, (self, at), loops).with_bodies(skipped)


def runs_in(sized: SizedModel, skipped: Container[str] = ()) -> Iterator[Run]:
    """The main graph first. The bodies of the nodes that `skipped` names are left out."""
    return Run(sized, sized.derivation.lifetimes).with_bodies(skipped)


def peak_with_outputs_reserved(sized: SizedModel) -> int:
    """The peak if the model's outputs had their memory from the start."""
    runs = (run for run in runs_in(sized) if run.results)  # any other is part of its node's bytes
    return max((nbytes + run.unmade(at) for run in runs for at, nbytes in enumerate(run.live)), default=0)


def tensors_at_peak(sized: SizedModel) -> list[tuple[str, int]]:
    """The name and the bytes of each, the largest first, in whichever graph the peak falls."""
    moments = (
        (nbytes - run.largest(run.profile.inside.get(at, 0)), run, at)
        for run in runs_in(sized)
        for at, nbytes in enumerate(run.live or [0])
    )
    _, run, at = max(moments, key=lambda moment: moment[0])
    return sorted(run.tensors_at(at), key=lambda tensor: -tensor[1])


def is_control_flow(node: Node) -> bool:
    return node.signature.qualified_name in _CONTROL_FLOW


def scores_of(node: Node) -> str:
    """A name for an attention kernel's scores."""
    return f"{node.name}/scores"
