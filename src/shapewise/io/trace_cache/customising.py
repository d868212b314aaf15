"""Whether the user's program has changed torch or transformers in memory, which no key on disk can describe."""

from __future__ import annotations

import linecache
import re
import sys
from collections.abc import Iterator
from functools import partial
from types import FunctionType
from typing import Any

_WATCHED = re.compile(r"torch\.nn(\.functional|\.modules\..*)?|transformers(?!.*(tokeniz|process|trainer|pipelines)).*")
# Whose classes and functions those modules hold as they are installed. A mock comes from unittest.
_STOCK = (sys.stdlib_module_names - {"unittest"}) | {
    *("torch", "transformers", "huggingface_hub", "accelerate", "kernels", "timm", "torchvision", "safetensors"),
    *("tokenizers", "numpy", "scipy", "PIL", "jinja2", "packaging", "regex", "tqdm", "typing_extensions"),
    *("_regex", "pybind11_builtins"),
}
_PLAIN = {str, int, bool, float, tuple, list, type(None)}
_REGISTRIES = ("_extra_content", "_local_mapping")  # where `register` puts a class or an attention function

_imported: set[tuple[str, str]] = set()  # foreign code that came with transformers' own imports


def is_customised() -> bool:
    """A registered or replaced class or function, a hook on all modules, or a default or mode of torch's."""
    return _has_other_defaults() or not _imported.issuperset(_foreign_code())


def accept_imported_code() -> None:
    """For the end of a trace that began with nothing customised, since none of the user's code runs in one."""
    _imported.update(_foreign_code())


def _has_other_defaults() -> bool:
    if (torch := sys.modules.get("torch")) is None:
        return False
    attention = torch.backends.cuda.flash_sdp_enabled(), torch.backends.cuda.math_sdp_enabled()
    return bool(
        torch.get_default_dtype() != torch.float32
        or torch.is_autocast_enabled("cpu")
        or torch.are_deterministic_algorithms_enabled()
        or torch.overrides.has_torch_function((torch.empty(0),))  # a mode, such as a default device
        or not (torch.is_grad_enabled() and torch.backends.mkldnn.enabled and all(attention))
    )


def _foreign_code() -> Iterator[tuple[str, str]]:
    """Each place in those modules that holds another package's code or a replacement, with the name of that."""
    for name, module in list(sys.modules.items()):
        if _WATCHED.fullmatch(name):
            for key, value in list(getattr(module, "__dict__", {}).items()):
                if not key.startswith("__"):
                    packages = {_package_of(each) for each in _held_by(value, name) if type(each) not in _PLAIN}
                    yield from ((f"{name}.{key}", package) for package in packages - _STOCK)
                    if name.startswith("transformers.models.") and _is_replaced(module, key, value):
                        yield f"{name}.{key}", value.__name__


def _is_replaced(module: Any, key: str, value: Any) -> bool:
    """Whether a name that the module defines holds another class or function, as in `LlamaRMSNorm = nn.RMSNorm`."""
    if not issubclass(type(value), type | FunctionType) or value.__name__ == key:
        return False
    lines = linecache.getlines(vars(module).get("__file__") or "")
    return any(line.startswith((f"class {key}(", f"class {key}:", f"def {key}(")) for line in lines)


def _held_by(value: Any, module: str) -> Iterator[object]:
    """The value, and what it holds if it is a table, a registry or a class that this module defines."""
    yield value
    kind = type(value)  # isinstance would ask a lazy object for its `__class__`
    if issubclass(kind, type):
        for member in list(vars(value).values()) if value.__module__ == module else ():
            yield from dict.values(member) if type(member) is dict else [member]
        return
    if issubclass(kind, dict):
        yield from list(dict.values(value))
    if kind.__module__.startswith("transformers.") and hasattr(value, "__dict__"):
        for name in _REGISTRIES:
            yield from list(vars(value).get(name, {}).values())


def _package_of(value: Any) -> str:
    kind = type(value)
    if kind in (staticmethod, classmethod):
        return _package_of(value.__func__)
    if kind is property:
        return _package_of(value.fget)
    if kind is partial:
        return _package_of(value.func)
    if kind is FunctionType:  # `functools.wraps` copies `__module__`, but not the globals
        home = value.__globals__.get("__name__", "builtins")
        home = "collections" if home.startswith("namedtuple_") else home
    else:
        home = (value if issubclass(kind, type) else kind).__module__
    return str(home).partition(".")[0]
