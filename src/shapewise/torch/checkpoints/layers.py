"""Tracing each distinct layer once, and filling in the others from the one that each is like: its template."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from onnx import GraphProto, NodeProto

from shapewise.memory.eager_scopes import HELD_KEY
from shapewise.torch.checkpoints.likeness import Answers, describe, form_of, indices_of, watching_indices
from shapewise.torch.checkpoints.marks import mark, marks_in, replace_nodes
from shapewise.torch.checkpoints.trees import contents, copied, tensors_in
from shapewise.torch.renaming import move_module, rename_in


class NotRepeatableError(Exception):
    """Layers that seemed alike are not, so that every one must be traced."""


class LayerCall(NamedTuple):
    path: str
    layer: torch.nn.Module
    indices: Sequence[int]
    given: Any  # its arguments, except the KV cache
    run: Callable[[], Any]


class Template(NamedTuple):
    """A layer that has run. Its slots are its own parts of the cache."""

    call: LayerCall
    result: Any
    slots: dict[int, Any]


class Layers:
    """A layer is an entry of a ModuleList that the model calls, outside any other such entry.

    The probe finds the templates. In the trace, marks enclose each template and each layer that is left out.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model
        self.templates: dict[str, str] = {}  # by the path of each layer that is left out
        self._calls = Counter[str]()
        self._probed: dict[object, list[tuple[Template, Answers]]] = {}  # by their form, and what they were given
        self._traced: dict[tuple[object, ...], Template] = {}  # by their path, and what they were given
        self._cache: Any = None
        self._is_inside = False

    @contextmanager
    def probing(self, cache: Any) -> Iterator[None]:
        with self._intercepting(self._probe, cache):
            yield
        if any(self._calls[path] > 1 for pair in self.templates.items() for path in pair):
            raise NotRepeatableError

    @contextmanager
    def tracing(self, cache: Any) -> Iterator[None]:
        with self._intercepting(self._trace, cache):
            yield

    @contextmanager
    def _intercepting(self, handler: Callable[[LayerCall], Any], cache: Any) -> Iterator[None]:
        def intercept(path: str, layer: Any, position: int, forward: Any, /, *arguments: Any, **named: Any) -> Any:
            if self._is_inside:
                return forward(*arguments, **named)
            given = {key: each for key, each in (*enumerate(arguments), *named.items()) if each is not cache}
            call = LayerCall(path, layer, indices_of(layer, position), given, partial(forward, *arguments, **named))
            self._is_inside = True
            try:
                return handler(call)
            finally:
                self._is_inside = False

        self._cache, wrapped = cache, []
        for path, stack in self._model.named_modules():
            for position, layer in enumerate(stack) if isinstance(stack, torch.nn.ModuleList) else ():
                if layer is not None and "forward" not in vars(layer):
                    layer.forward = partial(intercept, f"{path}.{position}", layer, position, layer.forward)
                    wrapped.append(layer)
        try:
            yield
        finally:
            self._cache, self._probed, self._traced = None, {}, {}
            for layer in wrapped:
                del layer.forward

    def _slots(self, call: LayerCall) -> dict[int, Any]:
        """The layer's entries in the KV cache, keyed by place in `call.indices`. A shared block's index is -1."""
        slots = getattr(self._cache, "layers", ())
        return {which: slots[index] for which, index in enumerate(call.indices) if 0 <= index < len(slots)}

    def _probe(self, call: LayerCall) -> Any:
        self._calls[call.path] += 1
        slots = self._slots(call)
        key = form_of(call.layer, call.indices), *map(type, slots.values()), *describe([call.given, slots])
        alike = self._probed.setdefault(key, [])
        for template, answers in alike:
            if answers(call.indices) == answers(template.call.indices):
                self.templates[call.path] = template.call.path
                return self._imitate(template, call)
        before = self._outside(call)
        with watching_indices(call.layer, call.indices) as answers:
            result = call.run()
        after = self._outside(call)
        if before.keys() == after.keys() and all(before[path] is after[path] for path in before):
            alike.append((self._template(call, result), answers))
        return result

    def _outside(self, call: LayerCall) -> dict[Any, Any]:
        """What a template must leave as it is: the containers among its arguments, and the rest of the cache."""
        own = {("layers", index) for index in call.indices}
        cached = {path: leaf for path, leaf in contents(self._cache) if path[:2] not in own}
        return cached | dict(contents(call.given, ("given",)))

    def _trace(self, call: LayerCall) -> Any:
        if call.path not in self.templates and call.path not in self.templates.values():
            return call.run()
        given = [call.given, self._slots(call)]
        key = self.templates.get(call.path, call.path), *describe(given)
        mark(f"enter {call.path}", tensors_in(given))
        if call.path not in self.templates:
            self._traced[key] = self._template(call, result := call.run())
        elif key in self._traced:
            result = self._imitate(self._traced[key], call)
        else:  # sizes that were equal in the probe have different formulas
            raise NotRepeatableError
        mark(f"leave {call.path}", self._made(result, self._slots(call)))
        return result

    def _template(self, call: LayerCall, result: Any) -> Template:
        return Template(call, copied(result, {id(self._cache): self._cache}), copied(self._slots(call)))

    def _made(self, result: Any, slots: Mapping[int, Any]) -> list[torch.Tensor]:
        returned = [each for each in result if each is not self._cache] if isinstance(result, tuple) else result
        return tensors_in([returned, slots])

    def _imitate(self, template: Template, call: LayerCall) -> Any:
        """A result and slots like the template's, whose tensors stand in for those that the layer would make."""
        made = {id(each): each for each in self._made(template.result, template.slots)}
        stand_ins = dict(zip(made, self._stand_ins(list(made.values()), template, call)))
        for which, slot in copied(template.slots, stand_ins).items():
            self._cache.layers[call.indices[which]] = slot
        return copied(template.result, {id(self._cache): self._cache, **stand_ins})

    def _stand_ins(self, made: list[torch.Tensor], template: Template, call: LayerCall) -> Sequence[torch.Tensor]:
        return [each.detach() for each in made]

    def fill_in(self, graph: GraphProto) -> None:
        """Each layer that was left out becomes a copy of its template's nodes, which reads its own weights."""
        marks, traced, weights = dict(marks_in(graph)), list(graph.node), _initializers(graph, self._model)
        nodes: list[NodeProto] = []
        made: dict[str, str] = {}  # for each stand-in, the tensor that takes its place
        done = 0
        for path, template in self.templates.items():
            start, end, first, last = (
                marks[f"{side} {each}"] for each in (path, template) for side in ("enter", "leave")
            )
            body = [node for node in traced[first + 1 : last] if node.output]
            if any(each.name == "unknowns" for node in body for each in node.attribute):
                raise NotRepeatableError  # each layer's sizes that depend on the data are its own
            suffix = path.removeprefix(template.rpartition(".")[0])  # the position, within one stack
            names = {name: name + suffix for node in body for name in node.output if name}
            names |= {weights[template + key]: weights[path + key] for key in _keys_below(path, weights)}
            names |= zip(traced[first].input, (made.get(name, name) for name in traced[start].input), strict=True)
            made |= zip(traced[end].input, (names.get(name, name) for name in traced[last].input), strict=True)
            nodes += traced[done:start]
            done = end + 1
            for node in body:
                nodes.append(copy := NodeProto())
                copy.CopyFrom(node)
                copy.name += suffix
                rename_in(copy, names)
                move_module(copy, template, path)
                # Where the holder is outside the template, no node has this name, and the module calls decide.
                if holder := next((each for each in copy.metadata_props if each.key == HELD_KEY), None):
                    holder.value += suffix
        nodes += traced[done:]
        for node in nodes:
            if not made.keys().isdisjoint(node.input):
                rename_in(node, made)
        for value in graph.output:
            value.name = made.get(value.name, value.name)
        replace_nodes(graph, nodes)


def _initializers(graph: GraphProto, model: torch.nn.Module) -> dict[str, str]:
    """The initializer at each path of the model. Tied weights have one."""
    tensors = dict((*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)))
    paths = {each.external_data[0].value.removeprefix("module."): each.name for each in graph.initializer}
    names = {id(tensors[path]): name for path, name in paths.items() if path in tensors}
    return {path: names[id(tensor)] for path, tensor in tensors.items() if id(tensor) in names}


def _keys_below(path: str, weights: Mapping[str, str]) -> Iterator[str]:
    return (key.removeprefix(path) for key in weights if key.startswith(f"{path}."))
