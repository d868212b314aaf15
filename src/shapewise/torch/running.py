"""Running a module on real inputs, and recording each tensor that it computes. The module is left as it was."""

from __future__ import annotations

import inspect
import sys
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import count, takewhile
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from shapewise.graph.recording import Origin, Recording, Store
from shapewise.torch.outputs import named_outputs, tensors_in
from shapewise.torch.snapshot import Snapshot, copy_state


def as_array(tensor: torch.Tensor) -> Any:
    """Floats that numpy lacks become float32. None for what has no plain elements, such as a sparse tensor."""
    tensor = tensor.detach()
    if tensor.is_floating_point() and tensor.dtype not in (torch.float16, torch.float64):
        tensor = tensor.float()
    try:
        return tensor.numpy(force=True)
    except (TypeError, RuntimeError):
        return None


class ModuleRunner:
    """It runs the module in evaluation mode, without gradients. `settings` are the arguments that are no tensors."""

    def __init__(self, module: torch.nn.Module, settings: Mapping[str, object]) -> None:
        self._module, self._settings, self._snapshot = module, settings, Snapshot(module)
        self._seeds = count()
        parameters = _parameters_of(module)
        self.keywords = [
            each.name for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)
        ]
        self._positional = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
        self._required = [x.name for x in parameters if x.name in self._positional and x.default is x.empty]
        self._takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters)
        self._takes_many = any(each.kind is each.VAR_POSITIONAL for each in parameters)
        weights = [*module.parameters(), *module.buffers()]
        self._device = next((each.device for each in weights), torch.device("cpu"))
        self._float_type = next((each.dtype for each in module.parameters() if each.is_floating_point()), None)
        self.float_bytes = self._float_type.itemsize if self._float_type else 8

    def parameters_for(self, names: Sequence[str]) -> dict[str, str | None]:
        """The keyword for each of an export's inputs: its own name, or the next free one. None passes it in order."""
        roots = [name.partition(".")[0] for name in names]
        free = [name for name in self._positional if name not in (*roots, *self._settings)]
        found: dict[str, str | None] = {}
        for name, root in zip(names, roots):
            if root in self.keywords:  # `batch.image` is a path into that argument
                found[name] = name
            elif free and (free[0] in self._required or not self._takes_any):
                found[name] = keyword if (keyword := free.pop(0)) in self.keywords else None
            else:
                found[name] = name if self._takes_any and not self._takes_many else None
        return found

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        outputs = self._call(feeds, self._tensors(feeds), nullcontext())
        return {name: np.array(as_array(each)) for name, each in outputs.items()}

    def record(self, feeds: Mapping[str, Any], store: Store) -> Recording:
        recorder, tensors = _Recorder(self._module, Recording(store)), self._tensors(feeds)
        for name, tensor in tensors_in(tensors):
            recorder.add(name, None, tensor)
        outputs = self._call(feeds, tensors, recorder)
        for name, tensor in outputs.items():
            if (made := recorder.name_of(tensor)) is None:
                recorder.add(made := f"output {name}", None, tensor)
            recorder.recording.outputs[name] = made
        return recorder.recording

    def _tensors(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        def converted(array: Any) -> Any:
            if isinstance(array, list):
                return list(map(converted, array))
            tensor = torch.tensor(array, device=self._device)  # a copy, since `forward` may write to it
            return tensor.to(self._float_type) if tensor.is_floating_point() and self._float_type else tensor

        return {name: converted(array) for name, array in feeds.items()}

    def _call(
        self, feeds: Mapping[str, Any], tensors: Mapping[str, Any], mode: AbstractContextManager[Any]
    ) -> dict[str, torch.Tensor]:
        keywords = self.parameters_for(list(feeds))
        in_order = [tensors[name] for name, keyword in keywords.items() if keyword is None]
        by_keyword = {keyword: tensors[name] for name, keyword in keywords.items() if keyword}
        for root in {name.partition(".")[0] for name in by_keyword if "." in name}.intersection(self.keywords):
            by_keyword[root] = _nested({x: by_keyword.pop(x) for x in list(by_keyword) if x.startswith(f"{root}.")})
        if in_order:  # then those before them cannot have keywords
            in_order[:0] = [by_keyword.pop(name) for name in self._positional if name in by_keyword]
        else:  # an exported program takes its arguments only in order
            in_order = [by_keyword.pop(name) for name in takewhile(by_keyword.__contains__, self._required)]
        with self._snapshot.restored(), torch.no_grad(), torch.random.fork_rng(devices=[]):
            copy_state(self._module)
            torch.default_generator.manual_seed(next(self._seeds))  # a module that draws then shows it
            with mode:
                result = self._module(*in_order, **by_keyword, **self._settings)
            return named_outputs(result, feeds)


def _parameters_of(module: torch.nn.Module) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(module.forward).parameters.values())
    except ValueError:  # a traced module has no signature
        return [inspect.Parameter("arguments", inspect.Parameter.VAR_POSITIONAL)]


def _nested(by_path: Mapping[str, Any]) -> Any:
    """The container whose tensors have these paths, which all start alike. Numbered entries make a list."""
    parts: dict[str, dict[str, Any]] = {}
    for path, tensor in by_path.items():
        if not (rest := path.partition(".")[2]):
            return tensor
        parts.setdefault(rest.partition(".")[0], {})[rest] = tensor
    entries = {key: _nested(each) for key, each in parts.items()}
    return list(entries.values()) if list(entries) == list(map(str, range(len(entries)))) else entries


class _Recorder(TorchFunctionMode):
    def __init__(self, module: torch.nn.Module, recording: Recording) -> None:
        super().__init__()
        self.recording, self._counts = recording, Counter[str]()
        self._paths = {id(each): path for path, each in module.named_modules()}
        self._names: Any = WeakTensorKeyDictionary()

    def name_of(self, tensor: torch.Tensor) -> str | None:
        name: str | None = self._names.get(tensor)
        return name

    def add(self, name: str, origin: Origin | None, tensor: torch.Tensor) -> None:
        self._names[tensor] = name
        self.recording.add(name, origin, as_array(tensor))

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **kwargs or {})
        called = getattr(function, "__name__", "call")
        made = [each for _, each in tensors_in(args[0] if called == "__setitem__" else result)]
        if made:
            reads = tuple(filter(None, (self.name_of(each) for _, each in tensors_in([args, kwargs]))))
            module, line = self._place(sys._getframe(1))  # noqa: SLF001
            op_type = called.strip("_")
            self._counts[name := f"{module}/{op_type}".lstrip("/")] += 1
            name += f"_{self._counts[name]}" if self._counts[name] > 1 else ""
            origin = Origin(name, op_type, reads, module, line)
            for at, tensor in enumerate(made):
                self.add(f"{name}[{at}]" if len(made) > 1 else name, origin, tensor)
        return result

    def _place(self, frame: FrameType | None) -> tuple[str, str]:
        """The innermost submodule, and the innermost line that is not torch's own."""
        module, line = None, ""
        while frame and frame.f_globals is not globals() and (module is None or not line):
            if module is None and "self" in frame.f_code.co_varnames:
                module = self._paths.get(id(frame.f_locals.get("self")))
            if not line and str(frame.f_globals.get("__name__")).partition(".")[0] != "torch":
                line = f"{frame.f_code.co_filename}:{frame.f_lineno}"
            frame = frame.f_back
        return module or "", line
