"""What a step of training takes beyond its tensors. docs/training.md gives the source of each figure."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable

from shapewise.cost.widths import Widths
from shapewise.dims import Size, ceil_divide, maximum, minimum, total
from shapewise.io.training import BACKWARD, GRADIENTS, STATE, TrainingStep
from shapewise.memory.eager import LARGEST_IN_HEAP, most_beside
from shapewise.memory.eager_kernels import workspace
from shapewise.memory.lifetimes import Lifetimes
from shapewise.memory.training import part_of
from shapewise.opkit.trace import Trace

_MIB, _GIB = 2**20, 2**30
# What the driver keeps back (0.85 GiB on an A100), the CUDA context with its kernels (up to 0.92 GiB), and workspaces.
_CONTEXT = 2 * _GIB
_NCCL = 2 * _GIB
_TENSOR_BYTES_PER_WASTED_BYTE = 10  # by the caching allocator, in rounding and in holes
_IN_CUDNN = frozenset({"convolution", "convolution_backward", "_cudnn_rnn", "_cudnn_rnn_backward"})

_LIBRARIES = 48 * _MIB  # the code of the CPU's kernels, and the buffers of BLAS and its threads
_HOLES = 3, 4  # three quarters of a byte in malloc's heap, for each that is allocated there. Up to 0.7 was measured
_WITH_WORKSPACE = frozenset({"convolution", "convolution_backward", "mm", "addmm", "bmm", "baddbmm"})


def gpu_margin(allocated: Size, devices: int) -> Size:
    """What each GPU needs beside `allocated`, the most bytes that its tensors take, weights included."""
    fixed = _CONTEXT + (_NCCL if devices > 1 else 0)
    return fixed + ceil_divide(allocated, _TENSOR_BYTES_PER_WASTED_BYTE)


def cudnn_workspace(trace: Trace, widths: Widths) -> list[Size]:
    """An allowance for each call of cuDNN, which publishes no sizes: a copy of its operands and its results.

    torch copies an operand that is not contiguous. A convolution that finds no memory for its workspace then tries
    other plans, but a recurrent layer has only one.
    """
    steps = {id(step): step for node, step in zip(trace.graph.nodes, trace.steps) if node.op_type in _IN_CUDNN}
    tensors = ([each for each in (*step.inputs, *step.outputs) if each] for step in steps.values())
    return list(dict.fromkeys(total(widths.nbytes(each) or 0 for each in call) for call in tensors))


def gpu_margin_in_words(devices: int) -> str:
    nccl = f" {_NCCL // _GIB} GiB for NCCL," if devices > 1 else ""
    return (
        f"The GPU's margin is {_CONTEXT // _GIB} GiB for the driver, the CUDA context and workspaces,{nccl}"
        " room for cuDNN's convolutions and recurrent layers if there are any,"
        f" and {100 // _TENSOR_BYTES_PER_WASTED_BYTE}% of the tensors for the allocator,"
        " which may waste more without PYTORCH_ALLOC_CONF=expandable_segments:True."
    )


class CpuMargin:
    """What a process with glibc grows by, over repeated steps, beyond the most that its tensors take.

    What the forward pass saves lies among what it frees, so the holes in the heap grow with all that it allocates, and
    checkpointing does little about them. A block too large for the heap leaves none. It still counts as the largest
    that does, so that a smaller size never needs more.
    """

    def __init__(self, lifetimes: Lifetimes, step: TrainingStep) -> None:
        nodes, steps = lifetimes.trace.graph.nodes, lifetimes.trace.steps
        backward = next(at for at, node in enumerate(nodes) if node.name == step.starts[BACKWARD])
        self._blocks = Counter(
            each.nbytes
            for each in lifetimes.buffers
            if each.nbytes is not None and not each.pinned and (part := part_of(each, step)) != STATE
            if each.start < backward or part == GRADIENTS
            if not (isinstance(each.nbytes, int) and each.nbytes > LARGEST_IN_HEAP)
        )
        # Like nodes share their step.
        kernels = {id(step): (node, step) for node, step in zip(nodes, steps) if node.op_type in _WITH_WORKSPACE}
        self._workspaces = dict.fromkeys(total(workspace(*each, lifetimes.widths)) for each in kernels.values())

    def beside(self, held: Size, figure: Callable[[Size], Size]) -> Size:
        """`held` is the peak with the weights, and `figure` puts the given sizes into a formula."""
        in_heap = total(count * minimum(figure(nbytes), LARGEST_IN_HEAP) for nbytes, count in self._blocks.items())
        holes = _HOLES[0] * ceil_divide(in_heap, _HOLES[1])
        whole = _LIBRARIES + holes + maximum(0, *map(figure, self._workspaces))
        return minimum(whole, most_beside(held))


CPU_MARGIN_IN_WORDS = (
    f"The process's margin is {_LIBRARIES // _MIB} MiB for torch's code, a kernel's workspace, and the holes in"
    " malloc's heap."
)
