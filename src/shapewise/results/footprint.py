"""What a process takes to run the model in onnxruntime, with its default settings. docs/memory.md has the method."""

from __future__ import annotations

from dataclasses import dataclass

from shapewise.analysis import SizedModel
from shapewise.dims import Size, maximum
from shapewise.errors import UsageError, not_found
from shapewise.io.tensors import is_external

_SESSION_BYTES = 12 * 2**20
_WITH_GAPS = 130  # percent of a peak that the arena typically takes, with its gaps
_SLACK = 2**22  # for threads' stacks and small allocations


@dataclass(frozen=True)
class Footprint:
    """In bytes. `rise` is what runs add to a loaded session, and lies between `rise_low` and `rise_high`."""

    name: str
    session: Size  # the weights, what is made of them at load, and the runtime's own
    loading: Size  # the brief peak while the model loads
    rise: Size
    rise_low: Size
    rise_high: Size
    rise_without_pattern: Size  # with `enable_mem_pattern = False`

    @property
    def at_most(self) -> Size:
        return maximum(self.loading, self.session + self.rise_high)


@dataclass(frozen=True)
class Measured:
    session: int
    loading: int
    rise: int


def footprint_of(model: SizedModel, runtime: str) -> Footprint:
    if runtime != "onnxruntime":
        raise not_found("runtime", runtime, ["onnxruntime"])
    model.source.require_onnx("an estimate for onnxruntime")
    if model.derivation.what_if.shared:
        raise UsageError("the estimate for onnxruntime is for its default settings, in which no KV cache is shared")
    first, planned = (profile.peak_at(model.figure) for profile in model.derivation.runtime_profiles)
    both, session = first + planned, _SESSION_BYTES + model.weight_bytes + model.load_bytes
    # Weights inside the file are read whole, and then copied. A data file is mapped.
    is_mapped = any(is_external(each) for each in model.source.proto.graph.initializer) and model.source.skipped is None
    loading = session if is_mapped else session + model.weight_bytes
    return Footprint(
        runtime, session, loading, both * _WITH_GAPS // 100, first // 2, 2 * both + _SLACK, first * _WITH_GAPS // 100
    )
