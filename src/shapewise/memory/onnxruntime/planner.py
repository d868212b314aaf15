"""The allocations of one run, in order, as onnxruntime's planner and its control-flow kernels make them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from shapewise.dims import Size, Substitution, minimum, total
from shapewise.graph.dtypes import BITS, DOUBLE
from shapewise.memory.onnxruntime.arena import ALWAYS_MAPPED, GRAIN
from shapewise.memory.onnxruntime.kernels import Kernel, KernelGraph, Value
from shapewise.memory.onnxruntime.tables import table_bytes
from shapewise.memory.onnxruntime.workspace import workspace
from shapewise.memory.peak import in_largest_iteration
from shapewise.opkit.containers import TensorSequence
from shapewise.opkit.tensor import Fact, Tensor
from shapewise.opkit.trace import Body

_VIEWS = frozenset(("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity", "ExpandDims"))
_IN_PLACE = frozenset({
    *("Relu", "Clip", "Sigmoid", "Tanh", "HardSigmoid", "LeakyRelu", "Elu", "Selu", "Softplus", "Softsign", "Celu"),
    *("ThresholdedRelu", "Softmax", "LogSoftmax", "Cast", "Trilu"),
})  # fmt: skip
_OUTPUTS_LAST = ("Where", "Einsum")  # they ask for their outputs while they hold their own buffers
# Bytes in the heap. A tensor has its record, its place in a list and its arena's chunk, and those lists double.
_TENSOR_RECORD, _PATTERN_ENTRY = 512, 64


@dataclass(eq=False, slots=True)
class Allocation:
    """It stands in a schedule once where it is made, and again where it is freed. An output stands there once."""

    nbytes: Size
    is_in_pattern: bool = False  # later runs find it in the block that the first has planned
    growing: Size | None = None  # its bytes by a loop's counter, where `nbytes` is what they grow to
    is_late: bool = False  # a Scan's output, which is allocated only when its body first makes a part of it
    part_of: Allocation | None = None  # that output, for an empty entry that marks the place in the body


class Subgraph(NamedTuple):
    """The runs of a body. What it leaves allocated is freed after the next iteration, unless it is `gathered`."""

    schedule: Schedule
    times: Size
    gathered: dict[Allocation, Allocation]  # an output of one iteration, and those of all together
    counter: str | None = None  # the iteration's symbol, where some allocation grows with it


Schedule: TypeAlias = list["Allocation | Subgraph"]


@dataclass(eq=False)
class _Buffer:
    allocation: Allocation
    readers: int = 0  # that are still to run
    last: int = 0  # the place of the last of them
    shape: Hashable = None


class Planner:
    def __init__(self) -> None:
        self.is_complete = True  # whether every size is known
        self.heap: set[Size] = set()  # the bytes outside the arena, while each kernel runs
        self._tables: set[Size] = {0}
        self._records: list[Size] = []  # of tensors and patterns that are as many as a size says

    def schedule(self, graph: KernelGraph) -> Schedule:
        self._records = []
        schedule, _ = self._plan(graph, None, {})
        # A table that was freed may stay in the heap, where a small block keeps the next from taking its place.
        self.heap |= {total([each, minimum(each, ALWAYS_MAPPED), *self._records]) for each in self._tables}
        return schedule

    def _plan(
        self, graph: KernelGraph, body: Body | None, placed: Mapping[Value, Allocation | None]
    ) -> tuple[Schedule, dict[Value, Allocation]]:
        """`placed` are outputs that are written into a buffer of the caller's, each with that buffer if it is late."""
        order = graph.in_running_order()
        homes = self._share_buffers(order, body, graph.has_pattern)
        freed: dict[int, list[Allocation]] = defaultdict(list)
        for buffer in dict.fromkeys(homes.values()):
            if buffer.readers == 0:
                freed[buffer.last].append(buffer.allocation)
        schedule: Schedule = []
        made = {homes[value].allocation for value in placed if value in homes}
        for at, kernel in enumerate(order):
            fresh = [homes[x].allocation for x in kernel.outputs if x in homes and homes[x].allocation not in made]
            made.update(fresh)
            scratch = [self._allocation(nbytes, body) for nbytes in workspace(kernel)]
            self._tables.add(self._allocation(table_bytes(kernel), body).nbytes)
            if (count := total(_tensors_in(value.fact) for value in kernel.outputs)) != 0:
                self._records.append(self._allocation(_TENSOR_RECORD * count, body).nbytes)
            for whole in filter(None, map(placed.get, kernel.outputs)):
                schedule += [Allocation(0, part_of=whole)] * 2
            if kernel.op_type == "Scan":
                schedule += [
                    *fresh,
                    *self._scan(kernel, {x: homes[x].allocation for x in kernel.outputs if x in homes}),
                ]
            elif kernel.bodies:
                schedule += self._with_bodies(kernel, fresh, body)
            elif kernel.op_type in _OUTPUTS_LAST:
                schedule += [*scratch, *fresh, *scratch[::-1]]
            else:
                schedule += [*fresh, *scratch, *scratch[::-1]]
            schedule += freed[at]
        outputs = {value: homes[value].allocation for value in graph.outputs if value in homes}
        return schedule, outputs

    def _allocation(self, nbytes: Size | None, body: Body | None, *, is_in_pattern: bool = False) -> Allocation:
        largest, growing = nbytes, None
        if nbytes is not None and body is not None and body.counter is not None:
            largest = in_largest_iteration(nbytes, body)
            growing = nbytes if largest != Substitution({str(body.counter): 0})(nbytes) else None
        self.is_complete &= largest is not None
        return Allocation(0) if largest is None else Allocation(largest, is_in_pattern, growing)

    def _share_buffers(self, order: list[Kernel], body: Body | None, has_pattern: bool) -> dict[Value, _Buffer]:
        """A dead buffer is kept for the next tensor of the same known shape, however much later that comes."""
        homes: dict[Value, _Buffer] = {}
        dead: dict[Hashable, list[_Buffer]] = defaultdict(list)
        for at, kernel in enumerate(order):
            for value in kernel.outputs:
                if value.is_absent:
                    continue
                if value.is_output:  # it is the caller's to free, so even a view is copied
                    buffer = _Buffer(self._allocation(_taken(value.fact), body), readers=1)
                elif kernel.op_type in _VIEWS:
                    if kernel.inputs[0] not in homes:
                        continue
                    buffer = homes[kernel.inputs[0]]
                elif overwritten := _overwritten(kernel, value, homes):
                    buffer = overwritten
                elif (shape := _planned_shape(value)) and dead[shape]:
                    buffer = dead[shape].pop()
                else:
                    is_in_pattern = has_pattern and isinstance(value.fact, Tensor)
                    buffer = _Buffer(
                        self._allocation(_taken(value.fact), body, is_in_pattern=is_in_pattern), shape=shape
                    )
                homes[value] = buffer
                buffer.readers += len(value.readers) + 1
            for value in (*kernel.inputs, *kernel.outputs):
                if used := homes.get(value):
                    used.readers, used.last = used.readers - 1, at
                    if used.readers == 0:
                        dead[used.shape].append(used)
        return homes

    def _with_bodies(self, kernel: Kernel, outputs: list[Allocation], outer: Body | None) -> Schedule:
        runs: Schedule = []
        gathered: list[Allocation] = []
        carried = len(kernel.node.inputs) - 2 if kernel.node and kernel.op_type == "Loop" else 0
        for body, graph in kernel.bodies:
            schedule, results = self._plan(graph, body, {})
            stacked = graph.outputs[1 + carried :] if kernel.op_type == "Loop" else ()
            pieces = {
                results[x]: Allocation(_in_grains(results[x].nbytes) * body.times) for x in stacked if x in results
            }
            grows = any(isinstance(each, Allocation) and each.growing is not None for each in schedule)
            counter = str(body.counter) if grows else None
            runs.append(Subgraph(schedule, 1 if kernel.op_type == "If" else body.times, pieces, counter))
            patterns = _TENSOR_RECORD + _PATTERN_ENTRY * len(graph.kernels()) if counter else 0  # one for each shape
            self._records.append(self._allocation(body.times * (_TENSOR_RECORD * len(pieces) + patterns), outer).nbytes)
            gathered += pieces.values()
        if kernel.op_type == "If":  # the branch's outputs become the node's
            for allocation in outputs:
                allocation.is_in_pattern &= all(value.size_names is not None for value in kernel.outputs)
        # A Loop copies its last state, and joins the outputs of its iterations, at the end.
        states = [Allocation(each.nbytes) for each in outputs[:carried]]
        return [*runs, *states, *outputs, *states, *gathered]

    def _scan(self, kernel: Kernel, outputs: Mapping[Value, Allocation]) -> Schedule:
        """A body writes into the Scan's outputs, and into two buffers for each state. Other axes than 0 take a copy."""
        scanned = kernel.attribute("num_scan_inputs", 0)
        states = len(kernel.node.inputs) - scanned if kernel.node else 0
        turned = [
            *(x for x, axis in zip(kernel.inputs[states:], kernel.attribute("scan_input_axes", ())) if axis),
            *(y for y, axis in zip(kernel.outputs[states:], kernel.attribute("scan_output_axes", ())) if axis),
        ]
        copies = [Allocation(value.nbytes) for value in (*kernel.inputs[:states] * 2, *turned)]
        runs: Schedule = []
        for body, graph in kernel.bodies:
            placed: dict[Value, Allocation | None] = dict.fromkeys(graph.outputs)
            for part, whole in zip(graph.outputs[states:], kernel.outputs[states:]):
                if part.producer and part.size_names != () and whole in outputs and not placed[part]:
                    placed[part], outputs[whole].is_late = outputs[whole], True
            runs.append(Subgraph(self._plan(graph, body, placed)[0], body.times, {}))
        return [*copies, *runs, *copies]


def _tensors_in(fact: Fact) -> Size:
    return total(count for count, _ in fact.runs) if isinstance(fact, TensorSequence) and fact.runs else 0


def _taken(fact: Fact) -> Size | None:
    """Each tensor of a sequence is a request of its own."""
    if not isinstance(fact, TensorSequence) or fact.nbytes is None:
        return fact.nbytes
    return total(count * _in_grains(each) for count, item in fact.runs or () if (each := item.nbytes) is not None)


def _in_grains(nbytes: Size) -> Size:
    return -(-nbytes // GRAIN) * GRAIN if isinstance(nbytes, int) else nbytes + GRAIN


def _planned_shape(value: Value) -> Hashable:
    return None if value.size_names is None else (value.fact.dims, value.size_names, BITS.get(value.fact.dtype))


def _overwritten(kernel: Kernel, result: Value, homes: dict[Value, _Buffer]) -> _Buffer | None:
    """A few kernels may overwrite their input, and a convolution what it adds to, if their shape is known."""
    if kernel.op_type.endswith("Softmax") and result.fact.dtype == DOUBLE:
        return None
    operands = kernel.inputs[2:3] if kernel.op_type == "BlockedConv" else kernel.inputs[: kernel.op_type in _IN_PLACE]
    for value in operands:
        if value in homes and homes[value].readers == 1 and result.size_names is not None:
            return homes[value] if _planned_shape(value) == _planned_shape(result) else None
    return None
