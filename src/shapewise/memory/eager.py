"""What eager torch holds while it runs a program on the CPU, under `no_grad`. docs/torch.md has the method."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from copy import copy
from dataclasses import replace
from functools import cache, partial

from shapewise.cost.placeholders import known_part
from shapewise.cost.widths import Widths
from shapewise.dims import Size, le, maximum, minimum, total
from shapewise.memory.eager_kernels import SHRUNK_FROM_INPUT, workspace
from shapewise.memory.eager_scopes import held_until
from shapewise.memory.lifetimes import Buffer, Lifetimes
from shapewise.memory.peak import Profile
from shapewise.opkit.trace import Trace

_MIB = 2**20
LARGEST_IN_HEAP = 32 * _MIB  # glibc maps a larger block on its own, and returns it to the system when it is freed
# An aligned request asks for a little more than its size, so it does not fit the hole that an equal tensor left. No
# useful bound follows from that. This is the most seen, in bytes of holes for each byte that is live in the heap.
_HOLES = 2
# The kernels' code, which a first run pages in, and the buffers of BLAS and its threads. Both are measured.
_LIBRARIES, _CONVOLUTIONS = 28 * _MIB, 8 * _MIB
# No process keeps to a budget of a few KiB, so such a budget is for the tensors. The rest comes in steeply above this.
_TOY, _STEEPNESS = _MIB, 16


class EagerRun:
    """`figure` puts the given sizes into a formula. No result includes the weights."""

    def __init__(self, trace: Trace, inputs: Collection[str], widths: Widths, shared: Mapping[str, str]) -> None:
        self._lifetimes = Lifetimes(trace, inputs, widths, shared=shared, allows=lambda *_: False)
        _as_python_runs_it(self._lifetimes)
        self._profile = Profile(self._lifetimes)
        outputs = (self._lifetimes.buffer_of.get(name) for name in trace.graph.outputs)
        made = {id(each): each.nbytes for each in outputs if each and not each.pinned and each.nbytes is not None}
        self._kept = total(made.values())  # in a loop, `y = module(x)` holds the last result during the next run
        self._libraries = _LIBRARIES + _CONVOLUTIONS * any("conv" in node.op_type for node in trace.graph.nodes)

    def allocated(self, figure: Callable[[Size], Size]) -> Size:
        """The most that the inputs, the activations and a kernel's workspace take at once."""
        return self._profile.peak_at(figure)

    def resident(self, figure: Callable[[Size], Size], weight_bytes: Size) -> Size:
        """The most that the process grows by, over repeated runs."""
        allocated = self.allocated(figure)
        if known_part(allocated) != allocated:
            return allocated

        @cache
        def share(nbytes: Size, is_input: bool, of_heap: bool) -> Size:
            """An input is made once, and leaves no holes."""
            nbytes = figure(nbytes)
            if is_input:
                return 0 if of_heap else nbytes
            is_small = le(nbytes, LARGEST_IN_HEAP)
            return nbytes * (is_small if of_heap else is_small.negated()).indicator()

        def peak(*, of_heap: bool) -> Size:
            part = Profile(_resized(self._lifetimes, partial(share, of_heap=of_heap))).peak
            return part if known_part(part) == part else allocated  # where too many nodes compete for a formula

        # The heap stays at its largest while mapped blocks come and go, so the two peaks add up.
        whole = peak(of_heap=False) + (1 + _HOLES) * peak(of_heap=True) + self._libraries + figure(self._kept)
        return minimum(whole, allocated + most_beside(allocated + weight_bytes))


def most_beside(held: Size) -> Size:
    """The most that is counted for a process beside its tensors and weights: nothing, where those are tiny."""
    return _STEEPNESS * maximum(held - _TOY, 0)


def _resized(lifetimes: Lifetimes, size: Callable[[Size, bool], Size]) -> Lifetimes:
    """`size` is given a buffer's bytes, and whether it is an input."""
    resized = copy(lifetimes)
    resized.buffers = [
        replace(each, nbytes=size(each.nbytes, each.pinned)) for each in lifetimes.buffers if each.nbytes is not None
    ]
    resized.buffer_of = {name: buffer for buffer in resized.buffers for name in buffer.names}
    resized.bodies = {at: [_resized(body, size) for body in bodies] for at, bodies in lifetimes.bodies.items()}
    return resized


def _as_python_runs_it(lifetimes: Lifetimes) -> None:
    """Nothing is computed ahead of the run, tensors live while they have a name, and kernels need room."""
    trace, buffer_of = lifetimes.trace, lifetimes.buffer_of
    for at, (node, step) in enumerate(zip(trace.graph.nodes, trace.steps)):
        is_view = bool(step.operator and step.operator.view)
        for name in filter(None, node.outputs):
            if name not in buffer_of and not is_view:
                buffer_of[name] = Buffer([name], lifetimes.widths.nbytes(trace.facts[name]), at, at)
                lifetimes.buffers.append(buffer_of[name])
            elif name not in buffer_of and node.inputs[0] in buffer_of:
                buffer_of[name] = buffer_of[node.inputs[0]]
        if node.op_type in SHRUNK_FROM_INPUT and (held := buffer_of[node.outputs[0]]).nbytes is not None:
            held.nbytes = maximum(held.nbytes, lifetimes.widths.nbytes(trace.facts[node.inputs[0]]) or 0)
        blocks = workspace(node, step, lifetimes.widths)
        lifetimes.buffers += [Buffer([], nbytes, at, at) for nbytes in blocks if nbytes != 0]
    lifetimes.buffers[:] = (each for each in lifetimes.buffers if each.scores is None)  # the workspace has them
    for name, last in held_until(trace.graph).items():
        if name in buffer_of:
            buffer_of[name].last = max(buffer_of[name].last, last)
    for bodies in lifetimes.bodies.values():
        for body in bodies:
            _as_python_runs_it(body)
