"""What onnxruntime takes where one session runs at many sizes, as a server's does."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from math import ceil
from typing import NamedTuple

from shapewise.analysis import SizedModel
from shapewise.dims import Size, symbols_of
from shapewise.dims.solver.boxes import count_of
from shapewise.memory.onnxruntime.arena import ALWAYS_MAPPED, Request, pattern_bytes, resident_bytes
from shapewise.memory.onnxruntime.planner import Allocation, Schedule, Subgraph
from shapewise.memory.onnxruntime.runs import requests_of

# No one order of sizes is the worst for every model. Where another beat the rising one, searches found it to take up
# to 1.49 of the figure for one size.
ANY_ORDER = 3 / 2
_ALLOWANCE = 1 + 1 / 4  # for the buffers that the model of the runtime misses, and for orders near those replayed
_STEPS = 12  # sizes in a replay
_SCALES = 1, 0.91, 1.15, 1.4  # of the regions: as we count them, and where the rounding falls otherwise
_MOST_SHAPES = 4096
_SLOT_BYTES, _PATTERN_BYTES = 25, 512  # of a pattern's hash table; of a pattern beside that


class ManySizes(NamedTuple):
    shapes: int  # of the inputs. The session keeps a memory pattern for each
    shares_patterns: bool  # a run may be given the block of another size, which it holds and cannot use

    @staticmethod
    def of(model: SizedModel) -> ManySizes | None:
        """None without ranges. onnxruntime finds a pattern by the XOR of the inputs' dimensions."""
        if not model.ranges:
            return None
        free = model.unranged
        of_inputs = {name: sizes for name, sizes in model.ranges.items() if name in free.symbols}
        axes = [size for name in free.inputs for size in free.shape(name) or () if symbols_of(size) & of_inputs.keys()]
        return ManySizes(min(count_of(of_inputs), _MOST_SHAPES), len(axes) != 1 or len(model.ranges) != 1)

    def patterns_bytes(self, schedule: Schedule) -> int:
        return self.shapes * _kept_for_one_shape(schedule)

    def arena_bytes(self, schedule: Schedule, evaluate: Callable[[Size], int], has_pattern: bool, is_kept: bool) -> int:
        """After runs at rising sizes, up to these. Each fills regions that are too small for the next."""
        requests = requests_of(schedule, evaluate, has_pattern, is_kept)
        dropping = requests_of(schedule, evaluate, has_pattern)  # the same until it releases the first outputs
        order = _rising(requests, next((at for at, (a, b) in enumerate(zip(requests, dropping)) if a != b), 0))
        if has_pattern and self.shares_patterns:
            planned = (each for each in schedule if isinstance(each, Allocation) and each.is_in_pattern)
            block = pattern_bytes((each, nbytes) for each in planned if (nbytes := evaluate(each.nbytes)))
            beside_block = [("block", block), *requests_of(schedule, evaluate, False, is_kept), ("block", 0)]
            order += beside_block if block else []
        replays = (
            resident_bytes(order, scale, ascends_below=ALWAYS_MAPPED * (at % 2)) for at, scale in enumerate(_SCALES)
        )
        return ceil(_ALLOWANCE * max(replays))


def _rising(requests: Sequence[Request], first_run: int) -> list[Request]:
    """Smaller copies of the requests stand for smaller sizes, which saves analysing the model at each.

    The outputs that are held from one size are released after the `first_run` requests of the next.
    """
    held: set[Hashable] = set()
    for buffer, _ in requests:
        held ^= {buffer}
    joined: list[Request] = []
    for step in range(1, _STEPS + 1):
        smaller: list[Request] = [((step, buffer), -(-nbytes * step // _STEPS)) for buffer, nbytes in requests]
        released: list[Request] = [((step - 1, buffer), 0) for buffer in held if step > 1]
        joined += [*smaller[:first_run], *released, *smaller[first_run:]]
    return joined + [((_STEPS, buffer), 0) for buffer in held]


def _kept_for_one_shape(schedule: Schedule) -> int:
    buffers = len({each for each in schedule if isinstance(each, Allocation) and each.is_in_pattern})
    slots = 1 << (buffers * 8 // 7).bit_length()  # the table is at most seven eighths full
    bodies = (_kept_for_one_shape(each.schedule) for each in schedule if isinstance(each, Subgraph))
    return _PATTERN_BYTES + _SLOT_BYTES * slots + sum(bodies)
