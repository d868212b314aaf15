"""A model that generates text with a KV cache, traced for one step: transformers' own code, on the meta device.

A probe, which is one run on a short prompt, shows what the cache holds and which layers are alike. The trace then
starts from such a cache at any length. Towers for images or sound do not run, so their weights stay unread.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import torch
from onnx import helper

from shapewise.dims import Size, Substitution, le, symbol
from shapewise.errors import ModelError
from shapewise.io.source import Source
from shapewise.torch.arguments import Input
from shapewise.torch.checkpoints.branches import Point, Products, drop_harmless_guards
from shapewise.torch.checkpoints.building import context_limit
from shapewise.torch.checkpoints.caches import (
    CACHE,
    CACHE_NAMES,
    State,
    cache_keyword,
    caches_at_any_length,
    held_by,
    new_cache,
    refilled,
    states_of,
    states_on_modules,
)
from shapewise.torch.checkpoints.experts import Experts
from shapewise.torch.checkpoints.layers import Layers, NotRepeatableError
from shapewise.torch.checkpoints.marks import is_mark, mark, marks_in, replace_nodes
from shapewise.torch.checkpoints.probing import has_table_for
from shapewise.torch.checkpoints.values import TooLargeError, Values
from shapewise.torch.exporting import Calling, blaming_its_line, exported
from shapewise.torch.patches.internals import (
    experts_in_any_type,
    fake_mode,
    masks_by_broadcasting,
    size_at,
    transformers_attributes,
    transformers_patches,
    visible_tolist,
    without_stack_traces,
)
from shapewise.torch.renaming import rename_tensors
from shapewise.torch.translate import guard_node

_SIZES = {"batch": 2, "seq": 3, "past": 5}
# Batches, new tokens and past tokens, on both sides of any window.
_SAMPLES = ((1, 1, 1), (2, 3, 6), (3, 2, 1001), (5, 1003, 2), (1, 7, 2**24))


def trace_decoder(model: Any) -> Source:
    """A graph whose inputs are the tokens and the KV cache, and whose outputs are the logits and the new cache."""
    with (
        transformers_patches(),
        experts_in_any_type(),
        masks_by_broadcasting(),
        visible_tolist(),
        without_stack_traces(),
        caches_at_any_length(),
        _fixed_rotary_tables(model),
    ):
        try:
            return _DecodingStep(model, Layers(model)).trace()
        except (ModelError, NotRepeatableError) as error:
            if not isinstance(error.__cause__ or error, NotRepeatableError):
                raise
        return _DecodingStep(model, None).trace()


class _Work(NamedTuple):
    """Of one step: the sizes that it was given, and the shapes of its products' operands and of the new cache."""

    sizes: dict[str, Any]
    products: list[list[Any]]
    cache: list[list[Any]]


class _DecodingStep(Calling):
    """The model, with a cache that is made within the trace, where a length can be any formula in `past`."""

    def __init__(self, module: Any, layers: Layers | None) -> None:
        super().__init__(module)
        self._layers, self._experts = layers, Experts(module)
        self._title = f"cannot trace {type(module).__name__}"
        self._keyword = cache_keyword(module)
        with blaming_its_line(self._title), torch.no_grad():
            kept = self._probe()
            if self._layers and len(kept) > 1:
                raise NotRepeatableError  # the layers that were left out would have kept states too
            self._states = states_of(kept, _SIZES["batch"], _SIZES["past"])
            if not self._states:
                raise ModelError("it gives no cache that could be passed to its next step")
        # Held in closures, since torch.export searches a module's attributes for constants and undoes changes to them.
        self._probed: Callable[[], Any] = lambda: kept
        work: list[_Work] = []
        self._record, self._last_work = work.append, work.pop

    def _probe(self) -> dict[str, Any]:
        with fake_mode():
            ids = torch.zeros(_SIZES["batch"], _SIZES["past"], dtype=torch.int64, device="meta")
            empty = new_cache(self.module)
            with self._experts, self._layers.probing(empty) if self._layers else nullcontext():
                return self._run(ids, {CACHE: empty})[1]

    def _run(self, ids: torch.Tensor, kept: dict[str, Any]) -> tuple[torch.Tensor, dict[str, Any]]:
        """The logits, and what is kept for the next step: the cache, and any states in the modules' attributes."""
        with states_on_modules(self.module, kept) as new:
            result = self.module(input_ids=ids, use_cache=True, return_dict=True, **{self._keyword: kept[CACHE]})
        returned = (result[name] for name in CACHE_NAMES if name in result)
        return result["logits"], {CACHE: next(returned, kept[CACHE]), **new}

    def trace(self) -> Source:
        grows = [each.axis is not None for each in self._states]
        # A recurrence over several tokens is a Python loop, or works in chunks of a fixed length.
        example = {"batch": _SIZES["batch"]} | ({"seq": _SIZES["seq"]} if all(grows) else {})
        if any(grows):  # torch would take a compressed length of 1 for a constant
            example["past"] = _SIZES["past"] * max(each.group for each in self._states)
        source, different = self._export(example)
        if longer := [point["past"] for point in different if point.get("past", 0) > example.get("past", 0)]:
            example["past"] = max(longer)  # memory runs out at long contexts, so the formulas are for those
            source, different = self._export(example)
        for point in different:
            if "past" not in point or point["past"] >= example["past"]:
                sizes = ", ".join(f"{name}={size}" for name, size in point.items())
                raise ModelError(f"{self._title}: its code works in another way at {sizes}, so no one formula holds")
        graph, limit = source.proto.graph, self._end_of_positions() if "past" in example else None
        if self._layers:
            self._layers.fill_in(graph)
        with blaming_its_line(self._title):
            _expose_cache(source, self._states)
        if limit:
            tokens = symbol("past", 0) + (symbol("seq", 0) if "seq" in example else 1)
            graph.node.append(guard_node("positions", [(le(tokens, limit),)], source.formulas))
        return source

    def _end_of_positions(self) -> int | None:
        """The stated limit, if the position after it is outside a table of positions.

        A trace has no values, so it records no guard for that.
        """

        def runs(past: int) -> bool:
            try:
                self._dry_run({"batch": 1, "past": past}, Values(checks_indices=True).following())
            except ModelError as error:
                return isinstance(error.__cause__, TooLargeError)
            return True

        limit = context_limit(self.module)
        return limit if limit and has_table_for(self.module, limit) and not runs(limit) and runs(limit - 1) else None

    def _dry_run(self, point: Point, watching: AbstractContextManager[None]) -> _Work:
        with blaming_its_line(self._title), fake_mode(), torch.no_grad():
            ids = torch.zeros(point["batch"], point.get("seq", 1), dtype=torch.int64, device="meta")
            with watching:
                self.call([ids, ids.new_empty(point.get("past", _SIZES["past"]))])
        return self._last_work()

    def _export(self, example: Point) -> tuple[Source, list[Point]]:
        """The trace, and the points at which the model runs differently from it."""
        inputs = {"input_ids": Input(("batch", "seq" if "seq" in example else 1), torch.int64)}
        if "past" in example:
            inputs["past"] = Input(("past",), torch.int64)  # a dummy, which brings `past` into the trace
        source = exported(self, inputs, example, "meta")
        traced = self._last_work()

        @cache
        def agrees(*sizes: int) -> bool | None:
            point = dict(zip(example, sizes))
            try:
                run = self._dry_run(point, nullcontext())
            except ModelError:
                return None
            tokens = point.get("past", 0) + point.get("seq", 1)
            if run.cache != [each.shape(point["batch"], tokens) for each in self._states]:
                raise ModelError(
                    f"{self._title}: its cache has another form at {tokens} tokens, so no one formula holds"
                )
            values = [(traced.sizes[name], size) for name, size in point.items()]
            return [[size_at(size, values) for size in shape] for shape in traced.products] == run.products

        return source, drop_harmless_guards(source, example, lambda point: agrees(*point.values()))

    def call(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        ids, past = tensors[0], tensors[1].shape[0] if len(tensors) > 1 else _SIZES["past"]
        forms = [replace(each, path=()) for each in self._states]
        empty = {form: ids.new_empty(form.shape(ids.shape[0], past), dtype=form.dtype) for form in dict.fromkeys(forms)}
        old = [empty[form].detach() for form in forms]  # which torch traces much faster than any other operator
        mark("cache", old)
        kept = refilled(self._probed(), self._states, old, past)
        repeating = self._layers.tracing(kept[CACHE]) if self._layers else nullcontext()
        with Products() as products, self._experts.only_the_chosen(), repeating:
            logits, kept = self._run(ids, kept)
        new = held_by(kept, self._states)
        sizes = {"batch": ids.shape[0], "seq": ids.shape[1], "past": past}
        self._record(_Work(sizes, products.shapes, [list(each.shape) for each in new]))
        # A state that was left alone, or written in place, needs a name of its own as an output.
        return [logits, *(torch.ops.aten.alias(each) if each is given else each for each, given in zip(new, old))]


def _expose_cache(source: Source, states: list[State]) -> None:
    """The tensors that stood for the cache become inputs."""
    graph = source.proto.graph
    start = dict(marks_in(graph))["cache"]
    old = list(graph.node[start].input)
    new = [value.name for value in graph.output[1:]]
    if len(new) != len(old):
        raise ModelError("its layers share a cache in a way that is not understood")
    types = _types_of(source, {*old, *new})
    tokens = [dim.dim_param or dim.dim_value for dim in graph.input[0].type.tensor_type.shape.dim]
    names = {graph.output[0].name: "logits"} | {value.name: graph.input[0].name for value in graph.input[1:]}
    del graph.input[1:]
    for state, before, after in zip(states, old, new):
        dtype, shape = types[before]
        _require_growth(state, shape, types[after][1], takes_several="seq" in tokens)
        dims = [size if isinstance(size, int) else source.formulas.add_size(size) for size in shape]
        graph.input.append(helper.make_tensor_value_info(before, dtype, dims))
        names |= {before: f"past.{state.name}", after: f"present.{state.name}"}
    guards = [node for node in graph.node[:start] if not node.output]
    replace_nodes(graph, [*guards, *(node for node in graph.node[start:] if not is_mark(node))])
    rename_tensors(graph, names)


def _types_of(source: Source, wanted: set[str]) -> dict[str, tuple[int, list[Size]]]:
    at_least_one, types = Substitution({name: symbol(name) for name in _SIZES}), {}
    for node in (node for node in source.proto.graph.node if not wanted.isdisjoint(node.output)):
        labels = next(each.strings for each in node.attribute if each.name == "results")
        for name, label in zip(node.output, labels):
            dtype, shape = source.formulas.results[label.decode()]
            types[name] = dtype, list(map(at_least_one, shape))
    return types


def _require_growth(state: State, old: list[Size], new: list[Size], *, takes_several: bool) -> None:
    """Check that the new cache has the shape that the next step expects. By induction, every step then does."""
    for batch, seq, past in _SAMPLES:
        put = Substitution({"batch": batch, "seq": seq, "past": past})
        expected = state.shape(batch, past), state.shape(batch, past + (seq if takes_several else 1))
        if (list(map(put, old)), list(map(put, new))) != expected:
            raise ModelError(f"its cache's {state.name} goes from {old} to {new} in a step, which is not understood")


@contextmanager
def _fixed_rotary_tables(model: torch.nn.Module) -> Iterator[None]:
    """Some tables are computed anew past a certain position. That changes their values, and no size."""

    def fixed(kind: Any) -> Any:
        if isinstance(kind, dict):
            return {key: fixed(each) for key, each in kind.items()}
        return "linear" if "dynamic" in str(kind) or kind == "longrope" else kind

    tables = (each for each in model.modules() if "rope_type" in vars(each))
    with transformers_attributes(*((each, "rope_type", fixed(each.rope_type)) for each in tables)):
        yield
