"""What a language model needs, what fits, and how soon its tokens can come. docs/llm.md has the method."""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from functools import cache, cached_property
from typing import Any, NamedTuple

from shapewise.analysis import SizedModel
from shapewise.analysis.fitting import require_settled
from shapewise.cost.devices import Device, kind_of
from shapewise.dims import Size, Substitution, ceil_divide, maximum, minimum, total
from shapewise.errors import ShapeError, UsageError
from shapewise.graph.dtypes import name_of
from shapewise.memory.budget import Budget
from shapewise.results.breakdown import Breakdown
from shapewise.results.documents import document
from shapewise.results.latency import Latency
from shapewise.results.llm.decoder import BATCH, CONTEXT, Decoder
from shapewise.results.llm.formats import Format, read_format
from shapewise.results.llm.parallel import TensorParallel
from shapewise.results.llm.weights import WeightBytes

# The share of a device's memory for the driver, kernels' workspace and fragmentation. docs/llm.md has the source.
ENGINE_SHARE = Fraction(1, 10)
_USUAL_CONTEXT = 4096
NO_LIMIT = 2**40
_MOST_STEPS = 1000  # longer prompts get longer chunks, which only lowers the bound
_BATCHES, _CONTEXTS = (1, 4, 16, 64), (1024, 4096, 16384, 65536)


@dataclass(frozen=True)
class Phase:
    """Prefill, or one decode step. The time is a lower bound, and needs a device."""

    flops: int
    traffic: int
    seconds: float | None = None
    bound_by: str | None = None


@dataclass(frozen=True)
class Cell:
    batch: int
    context: int
    nbytes: int | None  # None where the graph does not run there
    fits: bool | None
    device_bytes: int | None  # the part of `nbytes` on one device


class Footprint(NamedTuple):
    """The bytes on one device, as formulas in `batch` and `context`."""

    weights: int
    cache: Size
    activations: Size


@dataclass(frozen=True)
class PerDevice:
    weight_bytes: int
    cache_bytes: int
    activation_bytes: int | None


@dataclass(frozen=True)
class Serving:
    batch: int = 1
    context: int | None = None
    memory: int | None = None
    device: Device | None = None
    weights: Format | None = None
    cache: Format | None = None
    chunk: int = 2048
    as_written: bool = False
    devices: int = 1
    headroom: Fraction | None = None

    def __post_init__(self) -> None:
        for name in ("batch", "context", "chunk", "devices"):
            size = getattr(self, name)
            if (size is not None or name != "context") and (type(size) is not int or not 1 <= size < NO_LIMIT):
                raise UsageError(f"{name} must be a whole number of at least 1, not {size!r}")
        if self.as_written and (self.weights or self.cache):
            raise UsageError("a graph that is counted as written keeps its own types of weights and KV cache")
        if self.as_written and self.devices > 1:
            raise UsageError("a graph that is counted as written runs on one device")

    @property
    def budget(self) -> Budget | None:
        """The budget of each device. The engine's share comes off a device's memory, but not off a given amount."""
        if self.memory is not None:
            return Budget(self.memory, self.headroom or Fraction(0))
        if self.device and self.device.memory is not None:
            return Budget(self.device.memory, ENGINE_SHARE if self.headroom is None else self.headroom)
        return None


class Llm:
    """`largest_context` is for the given batch, and `largest_batch` for the given context."""

    def __init__(self, model: SizedModel, serving: Serving) -> None:
        self.inner, self.serving, self.decoder = model, serving, Decoder(model)
        self.batch, self.devices, self.context_limit = serving.batch, serving.devices, self.decoder.context_limit
        self.context = serving.context or min(_USUAL_CONTEXT, self.context_limit or _USUAL_CONTEXT)
        self._budget = budget = serving.budget
        self.memory = budget.memory if budget else None
        self.engine_bytes = budget.memory - budget.usable if budget else 0
        self.storage = model.derivation.widths.storage
        self.cache_format = self._cache_format()
        self._weights = WeightBytes(self.decoder, serving.weights)
        self._parallel = TensorParallel(self.decoder, self._weights)
        self._parallel.require(self.devices)
        self.footprint, self._read = cache(self._footprint), cache(self._weights.read_for_a_token)
        self.parameters = int(model.parameters)
        self.active_parameters = self.parameters - self.decoder.idle_parameters
        self.weight_bytes, self.scale_bytes = self._weights.total, self._weights.scale_bytes
        self.cache_bytes = self._cache_at(self.batch, self.context)
        self.cache_bytes_per_token = self._cache_at(1, 2) - self._cache_at(1, 1)
        self.state_bytes = self._cache_at(1, 1) - self.cache_bytes_per_token  # for each sequence, at any length

    def __repr__(self) -> str:
        return f"<Llm {self.inner.source.name!r}: {self.parameters:,} parameters>"

    def to_dict(self) -> dict[str, Any]:
        keys = """
            parameters active_parameters weight_bytes scale_bytes weights_source cache_bytes cache_bytes_per_token
            state_bytes activation_bytes batch context context_limit memory engine_bytes devices per_device fits
            devices_needed largest_context context_by_memory largest_batch table prefill decode notes
        """
        serving = self.serving
        own = {"chunk": serving.chunk, "as_written": serving.as_written, "types": self.types}
        own |= {"device": serving.device and serving.device.to_dict(), "gaps": self.inner.gaps}
        return document({"model": self.inner.source.name, **{key: getattr(self, key) for key in keys.split()}, **own})

    # Types

    def _cache_format(self) -> Format | None:
        if self.serving.cache or self.serving.as_written or not self.storage:
            return self.serving.cache
        if self.storage.cache_refusal:
            raise UsageError(f"{self.storage.cache_refusal}: give its type with --cache, such as float8")
        stored = read_format(self.storage.cache_type)
        return stored and stored._replace(has_scales=False)  # its scales are among the weights

    @property
    def _own_type(self) -> int:
        """Keys are in the type of the activations, and recurrent state may be wider."""
        caches = sorted(self.decoder.caches, key=lambda each: not each.grows)
        return self.inner.derivation.widths.dtype(caches[0].tensor.dtype)

    @property
    def types(self) -> dict[str, str | None]:
        """None for weights that are counted as they are stored."""
        own, weights = name_of(self._own_type), self.serving.weights
        own = "float32" if own == "float" else own
        return {
            "weights": weights and weights.name,
            "cache": self.cache_format.name if self.cache_format else own,
            "activations": own,
        }

    @property
    def weights_source(self) -> str:
        """What the bytes of the weights come from: "headers", "configuration" or "graph"."""
        if self.storage is None:
            return "graph"
        return "configuration" if self.serving.weights else self.storage.source

    @property
    def notes(self) -> tuple[str, ...]:
        """What we assumed where a checkpoint does not say, and why."""
        return self.storage.notes if self.storage else ()

    # Memory

    def _footprint(self, devices: int) -> Footprint:
        wanted, widths, parts = self.cache_format, self.inner.derivation.widths, list[Size]()
        for each, times in Counter(each._replace(name="") for each in self.decoder.caches).items():
            nbytes = widths.nbytes(each.tensor)
            if wanted and each.grows:
                nbytes = wanted.nbytes(each.tensor.size, each.token_size // each.heads)
            if nbytes is None:
                raise UsageError("sizing a language model needs the type and the shape of its whole KV cache")
            parts.append(times * ceil_divide(nbytes, self._parallel.parts(each, devices)))
        # A step holds one chunk of prompts, or one token for each sequence.
        tokens = maximum(minimum(self.serving.chunk, BATCH * CONTEXT), BATCH)
        activations = self.decoder.activation_bytes(tokens, BATCH)
        return Footprint(self._parallel.weight_bytes(devices), BATCH * total(parts), activations)

    def _cache_at(self, batch: int, context: int, devices: int = 1) -> int:
        return _put(self.footprint(devices).cache, batch, context)

    def _graph_at(self, batch: int, new: int, past: int) -> SizedModel:
        decoder = self.decoder
        if (decoder.seq is None and new > 1) or (decoder.batch is None and batch > 1):
            raise ShapeError("its graph takes one token, or one sequence, at a time")
        sizes = ((decoder.batch, batch), (decoder.seq, new), (decoder.past, past))
        return decoder.model.at({name: size for name, size in sizes if name})

    def _prompt(self, batch: int, context: int) -> SizedModel:
        return self._graph_at(batch, context, 0) if self.decoder.seq else self._graph_at(batch, 1, context - 1)

    def needed(self, batch: int, context: int) -> int | None:
        """The bytes for so many sequences of so many tokens. None where the graph, as written, does not run there."""
        return self._needed_on_each(batch, context, 1)

    def _needed_on_each(self, batch: int, context: int, devices: int) -> int | None:
        if not self.serving.as_written:
            return _put(total(list(self.footprint(devices))), batch, context)
        try:
            require_settled(peak := self._prompt(batch, context).peak_memory, "counting it as written")
        except ShapeError:
            return None
        return self.weight_bytes + int(peak)

    @property
    def activation_bytes(self) -> int | None:
        needed = self.needed(self.batch, self.context)
        return None if needed is None else needed - self.weight_bytes - self.cache_bytes

    @property
    def per_device(self) -> PerDevice:
        """Every device holds the whole hidden state and the logits, so the activations are not divided."""
        weights = self.footprint(self.devices).weights
        return PerDevice(weights, self._cache_at(self.batch, self.context, self.devices), self.activation_bytes)

    # The verdict

    def _has_room(self, batch: int, context: int, devices: int) -> bool:
        needed = self._needed_on_each(batch, context, devices)
        return self._budget is not None and needed is not None and needed <= self._budget.usable

    def _fits(self, batch: int, context: int) -> bool | None:
        if self.context_limit is not None and context > self.context_limit:
            return False
        return None if self._budget is None else self._has_room(batch, context, self.devices)

    @property
    def fits(self) -> bool | None:
        """False past the model's own limit, and otherwise None where there is no memory to go by."""
        return self._fits(self.batch, self.context)

    @property
    def device_counts(self) -> tuple[int, ...]:
        """The numbers of devices among which the heads can be divided."""
        return (1,) if self.serving.as_written else self._parallel.counts

    @cached_property
    def devices_needed(self) -> int | None:
        """The fewest on which it fits. None where no number does, or there is no memory to go by."""
        if self._budget is None or self.context > (self.context_limit or NO_LIMIT):
            return None
        return next((n for n in self.device_counts if self._has_room(self.batch, self.context, n)), None)

    def _largest(self, fits: Callable[[int], bool | None]) -> int | None:
        """0 where nothing fits, and None where there is no memory to go by, or no limit."""
        if self._budget is None or fits(NO_LIMIT):
            return None
        return bisect_left(range(1, NO_LIMIT), True, key=lambda size: not fits(size))

    @cached_property
    def context_by_memory(self) -> int | None:
        """The largest context that memory would hold, whatever the model's own limit."""
        return self._largest(lambda context: self._has_room(self.batch, context, self.devices))

    @cached_property
    def largest_context(self) -> int | None:
        limits = (self.context_by_memory, self.context_limit) if self._budget else ()
        return min((each for each in limits if each is not None), default=None)

    @cached_property
    def largest_batch(self) -> int | None:
        return self._largest(lambda batch: self._fits(batch, self.context))

    @cached_property
    def table(self) -> list[Cell]:
        limit = self.context_limit or NO_LIMIT
        contexts = sorted({self.context, *(min(each, limit) for each in _CONTEXTS)})
        pairs = ((batch, context) for batch in sorted({self.batch, *_BATCHES}) for context in contexts)
        return [Cell(*at, self.needed(*at), self._fits(*at), self._needed_on_each(*at, self.devices)) for at in pairs]

    # Time

    def _phase(self, flops: int, traffic: int, at_least: float = 0) -> Phase:
        if (device := self.serving.device) is None:
            return Phase(flops, traffic)
        stored = self.storage.narrow_types if self.storage else self.decoder.products.narrow_types
        kinds = [kind_of(self._own_type), *([self.serving.weights.name] if self.serving.weights else stored)]
        computing = flops / max(map(device.rate_for, kinds)) / self.devices
        moving = traffic / device.bytes_per_second / self.devices
        return Phase(flops, traffic, max(computing, moving, at_least), "compute" if computing >= moving else "memory")

    def _step(self, sequences: int, new: int, past: int, *, has_logits: bool) -> Phase:
        """One step of `new` tokens a sequence. It reads one token's weights and the KV cache once."""
        work, middle = self.decoder.work, past + (new + 1) // 2
        held = self._cache_at(1, middle) - self.state_bytes
        keys = held // max(self.cache_bytes_per_token, 1)  # windows hold fewer than `middle`
        macs = sequences * (new * (work.token + work.pair * keys) + work.head * has_logits)
        return self._phase(2 * macs, self._read(with_head=has_logits) + self._cache_at(sequences, past + new))

    def _as_written(self, model: SizedModel) -> Phase:
        require_settled(model.flops + model.traffic, "counting it as written")
        bound = None if self.serving.device is None else Latency(Breakdown(model, "op"), self.serving.device)
        return Phase(int(model.flops), int(model.traffic), *((bound.seconds, bound.bound_by) if bound else ()))

    @cached_property
    def prefill(self) -> Phase:
        if self.serving.as_written:
            return self._as_written(self._prompt(self.batch, self.context))
        # A step takes a chunk of one prompt, or as many whole prompts as a chunk holds.
        length = max(self.serving.chunk, self.context // _MOST_STEPS)
        together, starts = -(-length // self.context), range(0, self.context, length)
        flops, traffic, seconds = 0, 0, 0.0
        for sequences, times in ((together, self.batch // together), (self.batch % together, 1)):
            for at in starts if sequences else ():
                step = self._step(sequences, min(length, self.context - at), at, has_logits=at == starts[-1])
                flops, traffic = flops + times * step.flops, traffic + times * step.traffic
                seconds += times * (step.seconds or 0)
        return self._phase(flops, traffic, seconds)

    @cached_property
    def decode(self) -> Phase:
        if self.serving.as_written:
            return self._as_written(self._graph_at(self.batch, 1, self.context - 1))
        return self._step(self.batch, 1, self.context - 1, has_logits=True)


def _put(formula: Size, batch: int, context: int) -> int:
    return int(Substitution({str(BATCH): batch, str(CONTEXT): context})(formula))
