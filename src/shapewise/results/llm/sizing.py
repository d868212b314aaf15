"""What a language model needs, what fits, and how soon its tokens can come. docs/llm.md has the method."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from math import prod
from typing import Any

from shapewise.analysis import SizedModel
from shapewise.analysis.fitting import require_settled
from shapewise.cost.devices import Device, kind_of
from shapewise.errors import ShapeError, UsageError
from shapewise.graph.dtypes import FLOATS, name_of
from shapewise.results.breakdown import Breakdown
from shapewise.results.documents import document
from shapewise.results.latency import Latency
from shapewise.results.llm.decoder import Decoder
from shapewise.results.llm.formats import Format

_USUAL_CONTEXT = 4096
_NO_LIMIT = 2**40
_MOST_STEPS = 1000  # longer chunks than that needs only make the bound lower
_BATCHES, _CONTEXTS = (1, 4, 16, 64), (1024, 4096, 16384, 65536)


@dataclass(frozen=True)
class Phase:
    """Reading the prompt, or making one more token for each sequence. The time is a lower bound, and needs a device."""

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

    def __post_init__(self) -> None:
        for name in ("batch", "context", "chunk"):
            if (size := getattr(self, name)) is not None and (type(size) is not int or not 1 <= size < _NO_LIMIT):
                raise UsageError(f"{name} must be a whole number of at least 1, not {size!r}")
        if self.as_written and (self.weights or self.cache):
            raise UsageError("a graph that is counted as written keeps its own types of weights and cache")


class Llm:
    """`largest_context` is for the given batch, and `largest_batch` for the given context. Both go by memory alone."""

    def __init__(self, model: SizedModel, serving: Serving) -> None:
        self.inner, self.serving, self.decoder = model, serving, Decoder(model)
        self.batch, self.context_limit = serving.batch, self.decoder.context_limit
        self.context = serving.context or min(_USUAL_CONTEXT, self.context_limit or _USUAL_CONTEXT)
        self.memory = serving.memory if serving.memory is not None else serving.device and serving.device.memory
        work, self._cache_at = self.decoder.work, cache(self._cache_bytes)
        self.parameters = int(model.parameters)
        self.active_parameters = self.parameters - (work.weights - work.used)
        self.weight_bytes, self.scale_bytes = self._weight_bytes()
        self.cache_bytes = self._cache_at(self.batch, self.context)
        self.cache_bytes_per_token = self._cache_at(1, 2) - self._cache_at(1, 1)
        self.state_bytes = self._cache_at(1, 1) - self.cache_bytes_per_token  # for each sequence, at any length

    def __repr__(self) -> str:
        return f"<Llm {self.inner.source.name!r}: {self.parameters:,} parameters>"

    def to_dict(self) -> dict[str, Any]:
        keys = """
            parameters active_parameters weight_bytes scale_bytes cache_bytes cache_bytes_per_token state_bytes
            activation_bytes batch context context_limit memory fits largest_context largest_batch table prefill decode
        """
        serving = self.serving
        own = {"chunk": serving.chunk, "as_written": serving.as_written, "types": self.types}
        own |= {"device": serving.device and serving.device.to_dict(), "gaps": self.inner.gaps}
        return document({"model": self.inner.source.name, **{key: getattr(self, key) for key in keys.split()}, **own})

    # Memory

    @property
    def _own_type(self) -> int:
        return self.inner.derivation.widths.dtype(next(self.decoder.cache(1, 1))[0].dtype)

    @property
    def types(self) -> dict[str, str | None]:
        """None for weights that are counted as they are stored."""
        own, serving = name_of(self._own_type), self.serving
        own = "float32" if own == "float" else own
        return {
            "weights": serving.weights and serving.weights.name,
            "cache": serving.cache.name if serving.cache else own,
            "activations": own,
        }

    def _weight_bytes(self) -> tuple[int, int]:
        """With another type for every float matrix. Norms and biases keep theirs."""
        whole, scales, wanted = int(self.inner.weight_bytes), 0, self.serving.weights
        trace, widths = self.inner.trace, self.inner.derivation.widths
        constants = (node.outputs[0] for node in trace.graph.nodes if node.op_type == "Constant")
        for fact in (trace.facts[name] for name in (*trace.graph.initializers, *constants)):
            if wanted and fact.dtype in FLOATS and fact.dims and len(fact.dims) > 1:
                count = prod(map(int, fact.dims))
                whole += wanted.nbytes(count) - int(widths.nbytes(fact) or 0)
                scales += wanted.nbytes(count) - wanted._replace(has_scales=False).nbytes(count)
        return whole, scales

    def _cache_bytes(self, batch: int, context: int) -> int:
        wanted, widths = self.serving.cache, self.inner.derivation.widths
        return sum(
            wanted.nbytes(int(each.size), int(each.shape[-1])) if wanted and grows else int(widths.nbytes(each) or 0)
            for each, grows in self.decoder.cache(batch, context)
        )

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
        if not self.serving.as_written:
            # A step holds one chunk of prompts, or one token for each sequence.
            tokens = max(min(self.serving.chunk, batch * context), batch) if self.decoder.seq else batch
            return self.weight_bytes + self._cache_at(batch, context) + self.decoder.activation_bytes(tokens, batch)
        try:
            require_settled(peak := self._prompt(batch, context).peak_memory, "counting it as written")
        except ShapeError:
            return None
        return self.weight_bytes + int(peak)

    @property
    def activation_bytes(self) -> int | None:
        needed = self.needed(self.batch, self.context)
        return None if needed is None else needed - self.weight_bytes - self.cache_bytes

    def _fits(self, batch: int, context: int) -> bool | None:
        return (
            None
            if self.memory is None
            else (needed := self.needed(batch, context)) is not None and needed <= self.memory
        )

    @property
    def fits(self) -> bool | None:
        return self._fits(self.batch, self.context)

    def _largest(self, fits: Callable[[int], bool | None]) -> int | None:
        """0 where nothing fits, and None where there is no memory to go by, or no limit."""
        if self.memory is None or fits(_NO_LIMIT):
            return None
        return bisect_left(range(1, _NO_LIMIT), True, key=lambda size: not fits(size))

    @cached_property
    def largest_context(self) -> int | None:
        return self._largest(lambda context: self._fits(self.batch, context))

    @cached_property
    def largest_batch(self) -> int | None:
        return self._largest(lambda batch: self._fits(batch, self.context))

    @cached_property
    def table(self) -> list[Cell]:
        limit = self.context_limit or _NO_LIMIT
        contexts = sorted({self.context, *(min(each, limit) for each in _CONTEXTS)})
        pairs = ((batch, context) for batch in sorted({self.batch, *_BATCHES}) for context in contexts)
        return [Cell(*pair, self.needed(*pair), self._fits(*pair)) for pair in pairs]

    # Time

    def _phase(self, flops: int, traffic: int, at_least: float = 0) -> Phase:
        if (device := self.serving.device) is None:
            return Phase(flops, traffic)
        kinds = [kind_of(self._own_type), *(each.name for each in [self.serving.weights] if each)]
        computing, moving = flops / max(map(device.rate_for, kinds)), traffic / device.bytes_per_second
        return Phase(flops, traffic, max(computing, moving, at_least), "compute" if computing >= moving else "memory")

    def _step(self, new: int, past: int, *, has_logits: bool) -> Phase:
        """So many new tokens in each sequence. Each reads the weights that one token needs, and the cache, once."""
        work, middle = self.decoder.work, past + (new + 1) // 2
        keys = (self._cache_at(1, middle) - self.state_bytes) // max(
            self.cache_bytes_per_token, 1
        )  # windows hold fewer
        macs = self.batch * (new * (work.token + work.pair * keys) + work.head * has_logits)
        read = (work.used - work.head * (not has_logits)) * self.weight_bytes // max(self.parameters, 1)
        return self._phase(2 * macs, read + self._cache_at(self.batch, past + new))

    def _as_written(self, model: SizedModel) -> Phase:
        require_settled(model.flops + model.traffic, "counting it as written")
        bound = None if self.serving.device is None else Latency(Breakdown(model, "op"), self.serving.device)
        return Phase(int(model.flops), int(model.traffic), *((bound.seconds, bound.bound_by) if bound else ()))

    @cached_property
    def prefill(self) -> Phase:
        if self.serving.as_written:
            return self._as_written(self._prompt(self.batch, self.context))
        length = max(self.serving.chunk // self.batch, 1, self.context // _MOST_STEPS)
        starts = range(0, self.context, length)
        steps = [self._step(min(length, self.context - at), at, has_logits=at == starts[-1]) for at in starts]
        totals = (sum(each.flops for each in steps), sum(each.traffic for each in steps))
        return self._phase(*totals, sum(each.seconds or 0 for each in steps))

    @cached_property
    def decode(self) -> Phase:
        if self.serving.as_written:
            return self._as_written(self._graph_at(self.batch, 1, self.context - 1))
        return self._step(1, self.context - 1, has_logits=True)
