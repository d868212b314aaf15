"""Writes a tape while a step runs: each ATen call below autograd, and the moment at which each storage is freed."""

from __future__ import annotations

import weakref
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from math import prod
from typing import Any

import torch

from shapewise.errors import ModelError
from shapewise.graph.dtypes import NAMES
from shapewise.io.checkpoint import Stored
from shapewise.io.training import ACTIVATIONS, FORWARD
from shapewise.memory.eager_kernels import SHRUNK_FROM_INPUT
from shapewise.ops.aten.call import words
from shapewise.torch.patches.autograd import next_node_number, running_node_number, schema_of
from shapewise.torch.patches.internals import is_fake, storage_identity
from shapewise.torch.patches.modes import DispatchMode
from shapewise.torch.training.tape import Block, Call, Gradient, Ref, Tape, Weight

STORED = "shapewise_stored"  # an attribute of a weight that is not stored as its type says: a `Stored`
_UNDECLARED_VIEWS = words("_unsafe_view unsafe_split unsafe_split_with_sizes unsafe_chunk")
_NO_WORK = words("""
    prim.device prim.layout sym_size sym_numel sym_stride sym_storage_offset sym_is_contiguous is_contiguous dim size
    stride numel is_same_size is_strides_like_format is_non_overlapping_and_dense _assert_async _assert_tensor_metadata
    _assert_scalar sym_constrain_range sym_constrain_range_for_size _has_same_storage_numel
    profiler._record_function_enter_new profiler._record_function_exit
""")
_PLAIN = bool, int, float, str, torch.SymInt
_OTHER_NAMES = {"float32": "float", "float64": "double"}


@cache
def element_type(dtype: torch.dtype) -> int:
    """As ONNX numbers it: 0 where ONNX has none."""
    name = str(dtype).removeprefix("torch.").replace("_", "")
    return next((number for number, each in NAMES.items() if each in (name, _OTHER_NAMES.get(name))), 0)


class Recorder(DispatchMode):
    """It holds no activation, so that each is freed just when it would be in a real step."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.tape, self.phase = Tape(), FORWARD
        self._blocks: dict[int, Block] = {}  # by the identity of each storage that is alive
        self._watchers: dict[int, Any] = {}  # like the next, for each storage that is alive and that a step made
        self._wholes: dict[int, Ref] = {}
        self._stored: list[Any] = []  # the weights' storages, whose identities no other may take over
        self._weight_blocks: set[Block] = set()
        self._hooks: list[tuple[str, weakref.ref[torch.Tensor], Any]] = []  # of the weights that train
        self._replaceable: dict[Block, str] = {}  # the weights to which each step gives new memory
        self._replaced: list[Block] = []
        self._weights: Callable[[], Mapping[str, torch.Tensor]] = dict
        self._is_finished = False
        self._modules = [""]  # the paths of those that are running
        self._node_numbers, self._node_modules = [0], [""]  # from each number on, autograd's nodes are that module's
        self._is_paused = False
        self.anchor()

    # Tensors

    def ref(self, tensor: torch.Tensor) -> Ref:
        """A tensor that the step did not make, and that is no input or weight, is a constant."""
        if storage_identity(tensor) not in self._blocks:
            return self.add_weight(f"constant_{len(self.tape.weights)}", tensor)
        return Ref(self._blocks[storage_identity(tensor)], element_type(tensor.dtype), tuple(tensor.shape))

    def new_ref(self, tensor: torch.Tensor, block: Block | None = None) -> Ref:
        if tensor.layout != torch.strided:
            raise ModelError("it makes a sparse tensor, whose size depends on the data")
        is_empty = any(type(size) is int and not size for size in tensor.shape)
        self._blocks[identity := storage_identity(tensor)] = block or Block(is_empty=is_empty)
        self._watchers[identity] = weakref.ref(tensor.untyped_storage(), partial(self._freed, identity))
        self._wholes[identity] = ref = self.ref(tensor)
        return ref

    def _freed(self, identity: int, _: object) -> None:
        del self._wholes[identity]
        if (block := self._blocks.pop(identity, None)) in self._replaceable:
            self._replaced.append(block)
        elif block and not self._is_finished:
            block.last = self.tape.calls[-1]

    def add_weight(self, path: str, tensor: torch.Tensor) -> Ref:
        self.tape.weights[path] = weight = weight_of(tensor)
        if self._blocks.get(storage_identity(tensor)) in self._weight_blocks and not hasattr(tensor, STORED):
            self.tape.weights[path] = weight._replace(stored=Stored(0, 0, tensor.numel(), 0))  # another has its memory
        self._weight_blocks.add(weight.ref.block)
        self._blocks[storage_identity(tensor)] = weight.ref.block
        if storage_identity(tensor) in self._wholes:
            self._replaceable[weight.ref.block] = path
        else:
            self._stored.append(tensor.untyped_storage())
        if is_fake(tensor) and tensor.requires_grad and tensor.is_leaf:
            hook = tensor.register_post_accumulate_grad_hook(partial(self._note_gradient, path))  # type: ignore[no-untyped-call]
            self._hooks.append((path, weakref.ref(tensor), hook))
        return weight.ref

    def _note_gradient(self, path: str, weight: torch.Tensor) -> None:
        if weight.grad is not None:
            self.tape.gradients[path] = Gradient(self.ref(weight.grad), self.tape.calls[-1])

    def _follow_replaced(self) -> None:
        """After `weight.data = new`, the old memory is freed and the new is the weight's."""
        while self._replaced:
            block = self._replaced.pop()
            new = self._weights().get(path := self._replaceable[block])
            if new is not None and _has_numbers(new) and new.shape == self.tape.weights[path].ref.shape:
                self.ref(new).block.last = self.tape.calls[-1]
                self._blocks[storage_identity(new)] = block

    # Steps

    def finish(self) -> None:
        """What is still alive stays so until the end of the step."""
        self._follow_replaced()
        self._is_finished = True

    def start_again(self, weights: Callable[[], Mapping[str, torch.Tensor]]) -> None:
        """Drops the step so far, but for what it left alive, which the next holds from its start."""
        trained = {path: tensor for path, weak, _ in self._hooks if (tensor := weak()) is not None}
        for tensor in trained.values():
            tensor.grad = None
        for *_, hook in self._hooks:
            hook.remove()
        tape, old = self.tape, self._weight_blocks
        self._blocks = {identity: block for identity, block in self._blocks.items() if block not in old}
        tape.weights, tape.gradients, tape.entries, tape.calls = {}, {}, Counter(), []
        self.phase, self._is_finished, self._hooks = FORWARD, False, []
        self.anchor()
        self._weights = weights
        for path, tensor in weights().items():
            if _has_numbers(tensor):
                self.add_weight(path, tensor)
        for path, tensor in trained.items():  # the optimiser still holds a parameter that the module has replaced
            if storage_identity(tensor) not in self._blocks:
                self.add_weight(f"{path}.replaced", tensor)
        inputs = {each.block for each in tape.inputs.values()}
        for identity, whole in self._wholes.items():
            if self._blocks.get(identity) is whole.block and whole.block not in inputs:
                whole.block.name, whole.block.part = "from_last_step", ACTIVATIONS
                tape.calls.append(Call("reserve", (), [whole], {}, "", ""))
                tape.notes.append(
                    "The module keeps tensors between steps: this is its second, after one of equal sizes."
                )

    # Calls

    def anchor(self) -> Call:
        """A place on the tape, which gives no node."""
        self.tape.calls.append(call := Call("", (), (), {}, "", self.phase))
        return call

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if (operator := _name_of(func)) in _NO_WORK or self._is_paused:
            return result
        self._follow_replaced()
        schema = schema_of(func)
        given = {**{each.name: value for each, value in zip(schema.arguments, args)}, **(kwargs or {})}
        returned = list(result) if len(schema.returns) > 1 else [result][: len(schema.returns)]
        is_view = func.is_view or operator in _UNDECLARED_VIEWS or torch.Tag.inplace_view in func.tags
        if is_view and operator != "resize_":
            self._follow_view(operator, args[0], _tensors(returned))
            return result
        operands = [(role, self.ref(each)) for role, value in given.items() for each in _tensors([value])]
        results: list[Ref] = []
        for at, declared in enumerate(schema.returns):
            if declared.alias_info:
                results += self._written(_tensors([returned[at]]), _aliased(schema, declared, given), operands)
            else:
                returned[at] = self._made(returned[at], results)
        if operator in SHRUNK_FROM_INPUT:
            results = [self._with_slack(returned[0], args[0])]
        if operands or results:
            arguments = {name: value for name, value in given.items() if _is_plain(value)}
            self.tape.calls.append(Call(operator, operands, results, arguments, self._module(), self.phase))
        return tuple(returned) if len(returned) > 1 else returned[0] if returned else result

    def _follow_view(self, operator: str, base: torch.Tensor, views: Sequence[torch.Tensor]) -> None:
        """The view of a real tensor is fake, and so has another storage."""
        for view in (each for each in views if storage_identity(each) not in self._blocks):
            if operator == "lift_fresh":  # what `torch.tensor` has just made
                self.tape.calls.append(
                    Call("lift_fresh_copy", (), [self.new_ref(view)], {}, self._module(), self.phase)
                )
            else:
                self.new_ref(view, self.ref(base).block)

    def _made(self, value: Any, results: list[Ref]) -> Any:
        """A kernel's result has its own memory, although the code that fakes it may return one tensor twice."""
        if isinstance(value, list | tuple):
            return [self._made(each, results) for each in value]
        if isinstance(value, torch.Tensor):
            if value.layout == torch.strided and storage_identity(value) in self._blocks:
                value = torch.empty_like(value)
            results.append(self.new_ref(value))
        return value

    def _with_slack(self, result: torch.Tensor, x: torch.Tensor) -> Ref:
        """All of a result's memory, where that is at least as large as the input."""
        whole = self.ref(result)._replace(shape=(torch.sym_max(result.numel(), x.numel()),))  # type: ignore[no-untyped-call]
        self._wholes[storage_identity(result)] = whole
        return whole

    def _written(
        self, tensors: Sequence[torch.Tensor], targets: Sequence[torch.Tensor], operands: list[tuple[str, Ref]]
    ) -> Iterator[Ref]:
        """An empty tensor that a call resizes, as it does one given for `out`, gets its memory there."""
        for tensor, target in zip(tensors, targets):
            old = self.ref(target)
            if not old.block.is_empty:
                yield old
            else:
                operands[:] = (each for each in operands if each[1].block is not old.block)
                yield self.new_ref(tensor)

    # Modules

    def follow(self, path: str, module: torch.nn.Module) -> None:
        module.register_forward_pre_hook(lambda *_: self._call(path), prepend=True)
        module.register_forward_hook(lambda *_: self._enter(self._modules[:-1]), always_call=True)

    def _call(self, path: str) -> None:
        self.tape.entries[path] += self.phase == FORWARD
        self._enter([*self._modules, path])

    def _enter(self, modules: list[str]) -> None:
        self._modules = modules
        self._node_numbers.append(next_node_number())
        self._node_modules.append(modules[-1])

    def _module(self) -> str:
        """In the backward pass, it is the module that made the node which autograd is running."""
        if len(self._modules) > 1 or (number := running_node_number()) is None:
            return self._modules[-1]
        return self._node_modules[bisect_right(self._node_numbers, number) - 1]


def weight_of(tensor: torch.Tensor) -> Weight:
    count = tensor.numel()
    nbytes = tensor.element_size() * prod(size for size, step in zip(tensor.shape, tensor.stride()) if step or not size)
    stored = getattr(tensor, STORED, None) or Stored(nbytes, 0, count, nbytes)
    ref = Ref(Block(), element_type(tensor.dtype), tuple(tensor.shape))
    return Weight(ref, isinstance(tensor, torch.nn.Parameter), stored)


def _has_numbers(tensor: torch.Tensor) -> bool:
    return all(type(size) is int for size in tensor.shape)


@cache
def _name_of(func: Any) -> str:
    """`addmm` for aten.addmm.default. Any other library's operator keeps its namespace."""
    return str(schema_of(func).name).removeprefix("aten::").replace("::", ".")


def _tensors(values: Sequence[Any]) -> list[torch.Tensor]:
    flat = (each for value in values for each in (value if isinstance(value, list | tuple) else (value,)))
    return [each for each in flat if isinstance(each, torch.Tensor)]


def _aliased(schema: Any, declared: Any, given: Mapping[str, Any]) -> list[torch.Tensor]:
    """The tensors of the argument that a result is declared to be."""
    sets = declared.alias_info.before_set
    return _tensors([given[x.name] for x in schema.arguments if x.alias_info and x.alias_info.before_set == sets])


def _is_plain(value: object) -> bool:
    return all(type(each) in _PLAIN for each in (value if isinstance(value, list | tuple) else (value,)))
