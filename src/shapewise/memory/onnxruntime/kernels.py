"""The graph of kernels that a session runs. It holds only what bears on memory, and is rewritten in place."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from shapewise.dims import Size, product
from shapewise.graph.dtypes import BITS
from shapewise.graph.records import Node
from shapewise.opkit.tensor import Fact, Shape, Tensor
from shapewise.opkit.trace import Body, Step


@dataclass(eq=False, slots=True)
class Value:
    fact: Fact
    size_names: tuple[str, ...] | None = None  # of its free sizes, where onnxruntime knows its shape before the run
    home: KernelGraph | None = None  # for a constant, the graph that stores it
    is_mapped: bool = False  # a constant that stays in its data file
    is_output: bool = False
    is_absent: bool = False  # an optional input or output that the node leaves out
    producer: Kernel | None = None
    readers: list[Kernel] = field(default_factory=list)  # once for each input through which they read it

    @property
    def is_constant(self) -> bool:
        return self.home is not None

    @property
    def dims(self) -> Shape:
        """Empty where the rank is unknown."""
        return self.fact.dims or ()

    @property
    def is_scalar(self) -> bool:
        return self.is_constant and all(size == 1 for size in self.dims)

    @property
    def nbytes(self) -> Size:
        """0 where it is unknown."""
        nbytes = self.fact.nbytes
        return 0 if nbytes is None else nbytes

    @property
    def count(self) -> Size:
        """Of its elements. 0 for a scalar, and where the rank is unknown."""
        return product(self.dims) if self.dims else 0

    @property
    def width(self) -> int:
        """The bytes of an element."""
        return max(BITS.get(self.fact.dtype, 0) // 8, 1)

    @property
    def only_reader(self) -> Kernel | None:
        return self.readers[0] if len(self.readers) == 1 and not self.is_output else None

    def made_by(self, *op_types: str) -> Kernel | None:
        return self.producer if self.producer and self.producer.op_type in op_types else None

    def like(self, dims: Iterable[Size] | None = None, dtype: int | None = None) -> Value:
        """A new value of another shape or type."""
        fact = Tensor(dtype or self.fact.dtype, self.fact.dims if dims is None else dims)
        return Value(fact, self.size_names)


@dataclass(eq=False, slots=True)
class Kernel:
    op_type: str
    inputs: list[Value]  # an absent one counts as a constant
    outputs: list[Value]
    index: int  # onnxruntime's, by which it orders the run. A node that a rewrite adds gets the next one
    node: Node | None = None  # the node that it stands for, or the main one of a fusion
    step: Step | None = None
    bodies: Sequence[tuple[Body, KernelGraph]] = ()
    has_activation: bool = False

    def attribute(self, name: str, default: Any = None) -> Any:
        return self.node.attribute(name, default) if self.node else default

    def has_input(self, at: int) -> bool:
        return at < len(self.inputs) and not self.inputs[at].is_absent


class KernelGraph:
    def __init__(self) -> None:
        self.inputs: list[Value] = []
        self.outputs: list[Value] = []
        self.constants: list[Value] = []  # each that loading makes, whether or not it is still read
        self.stored: list[Value] = []  # those that the file has
        self.folded: list[list[Value]] = []  # the inputs of each node that was folded
        self.attribute_bytes = 0  # that its nodes' attributes take, in all their copies
        self.has_pattern = True  # whether later runs take one block for its tensors
        self._kernels: dict[Kernel, None] = {}
        self._indices = count()

    def __contains__(self, kernel: Kernel) -> bool:
        return kernel in self._kernels

    def kernels(self, *op_types: str) -> list[Kernel]:
        """All, or those of some operators."""
        return [each for each in self._kernels if not op_types or each.op_type in op_types]

    def in_running_order(self) -> list[Kernel]:
        """Depth first from the last nodes, with the input of the highest index first."""
        last = (each for each in self._kernels if not any(value.readers for value in each.outputs))
        stack = [(kernel, False) for kernel in sorted(last, key=_index)]
        seen, order = set[Kernel](), []
        while stack:
            kernel, is_ready = stack.pop()
            if is_ready:
                order.append(kernel)
            elif kernel not in seen:
                seen.add(kernel)
                before = sorted((value.producer for value in kernel.inputs if value.producer), key=_index)
                stack += [(kernel, True), *((each, False) for each in before)]
        return order

    def constant(self, fact: Fact, *, is_mapped: bool = False) -> Value:
        self.constants.append(value := Value(fact, size_names=(), home=self, is_mapped=is_mapped))
        return value

    def add(
        self, op_type: str, inputs: Iterable[Value], outputs: Iterable[Value], like: Kernel | None = None
    ) -> Kernel:
        kernel = Kernel(op_type, list(inputs), list(outputs), next(self._indices))
        if like:
            kernel.node, kernel.step, kernel.has_activation = like.node, like.step, like.has_activation
        self._kernels[kernel] = None
        for value in kernel.inputs:
            value.readers.append(kernel)
        for value in kernel.outputs:
            value.producer = kernel
        return kernel

    def remove(self, *kernels: Kernel) -> None:
        for kernel in kernels:
            del self._kernels[kernel]
            for value in kernel.inputs:
                value.readers.remove(kernel)

    def remove_if_unread(self, kernel: Kernel | None) -> None:
        if kernel and kernel in self and not any(value.readers or value.is_output for value in kernel.outputs):
            self.remove(kernel)

    def fuse(self, op_type: str, parts: Sequence[Kernel], inputs: Iterable[Value]) -> Kernel:
        """A new kernel in place of these. It has the first one's attributes, and the last one's outputs."""
        fused = self.add(op_type, inputs, parts[-1].outputs, parts[0])
        self.remove(*parts)
        return fused

    def absorb(self, kernel: Kernel, follower: Kernel) -> None:
        """The kernel does its follower's work too, and keeps its own index."""
        self.remove(follower)
        set_output(kernel, 0, follower.outputs[0])

    def bypass(self, kernel: Kernel, sources: Sequence[Value]) -> None:
        """Remove a kernel, whose readers read these instead. One that makes an output of the graph stays."""
        if any(value.is_output for value in kernel.outputs):
            return
        self.remove(kernel)
        for value, source in zip(kernel.outputs, sources):
            for reader in list(value.readers):
                set_input(reader, reader.inputs.index(value), source)


def set_input(kernel: Kernel, at: int, value: Value) -> None:
    kernel.inputs[at].readers.remove(kernel)
    kernel.inputs[at] = value
    value.readers.append(kernel)


def set_output(kernel: Kernel, at: int, value: Value) -> None:
    kernel.outputs[at], value.producer = value, kernel


def follower(kernel: Kernel | None, *op_types: str) -> Kernel | None:
    """The only reader of a kernel's result, if it is one of these operators."""
    reader = kernel.outputs[0].only_reader if kernel and kernel.outputs else None
    return reader if reader and reader.op_type in op_types else None


def other_operand(kernel: Kernel, before: Kernel) -> Value:
    """What a binary operator combines with the result of `before`."""
    return kernel.inputs[-1] if kernel.inputs[0].producer is before else kernel.inputs[0]


def _index(kernel: Kernel) -> int:
    return kernel.index
