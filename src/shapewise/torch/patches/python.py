"""Symbolic sizes in a module's own Python code: they pass for integers, and each test of one is reported."""

from __future__ import annotations

import math
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import ShapeEnv, has_free_unbacked_symbols

_SQUARE_ROOT = math.sqrt
_TRACING = "torch", "sympy", "shapewise"  # the packages that must tell a symbolic size from a number


@contextmanager
def reporting_tests(report: Callable[[Any, Any, Any], None]) -> Iterator[None]:
    """`report` gets the ShapeEnv, the expression and the outcome, whenever this thread evaluates a symbolic value."""
    original, thread = ShapeEnv.evaluate_sym_node, threading.get_ident()

    def evaluate(shape_env: Any, node: Any, *args: Any, **kwargs: Any) -> Any:
        expression, outcome = node.expr, original(shape_env, node, *args, **kwargs)
        if threading.get_ident() == thread:
            report(shape_env, expression, outcome)
        return outcome

    ShapeEnv.evaluate_sym_node = evaluate  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        ShapeEnv.evaluate_sym_node = original  # type: ignore[method-assign]


@contextmanager
def sizes_as_integers(module: torch.nn.Module) -> Iterator[None]:
    """`isinstance(n, int)` is true of a symbolic size, a comparison is a bool, and `len(x)` is free."""
    with ExitStack() as undo:
        torch.SymInt.__getattribute__ = _attribute  # type: ignore[method-assign]
        undo.callback(delattr, torch.SymInt, "__getattribute__")
        for name in ("__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__"):
            undo.callback(setattr, torch.SymInt, name, original := getattr(torch.SymInt, name))
            setattr(torch.SymInt, name, _deciding(original))
        undo.callback(setattr, math, "sqrt", math.sqrt)
        math.sqrt = _square_root
        for names in _namespaces(module):
            if "len" not in names:
                names["len"] = _length
                undo.callback(names.pop, "len")
        yield


def is_called_by_tracing() -> bool:
    """Whether the caller's caller is torch's own machinery, which shows where a call bypasses function modes."""
    frame = sys._getframe(2)
    while frame.f_globals.get("__name__") == "torch._ops" and frame.f_back:
        frame = frame.f_back
    return str(frame.f_globals.get("__name__")).startswith(("torch._subclasses", "torch.fx.experimental"))


def _attribute(size: Any, name: str) -> Any:
    """`isinstance` asks for `__class__` where the real type does not match."""
    if name == "__class__":
        frame = sys._getframe(1)
        while frame.f_globals.get("__name__") == "abc" and frame.f_back:
            frame = frame.f_back
        if not _is_tracing(frame.f_globals):
            return int
    return object.__getattribute__(size, name)


def _deciding(compare: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """A real bool, since such arguments as `is_causal` take no symbolic one."""

    def decided(left: Any, right: Any) -> Any:
        outcome = compare(left, right)
        is_known = type(outcome) is torch.SymBool and not has_free_unbacked_symbols(outcome)
        return bool(outcome) if is_known and not _is_tracing(sys._getframe(1).f_globals) else outcome

    return decided


def _square_root(value: Any, /) -> Any:
    """A scale such as `1 / math.sqrt(n)` need not fix the size. torch's own symbolic root has no ONNX form."""
    return value**0.5 if type(value) in (torch.SymInt, torch.SymFloat) else _SQUARE_ROOT(value)


def _length(value: Any) -> Any:
    """`len` for a tensor. The built-in must return a real integer, which would fix the size."""
    return value.shape[0] if isinstance(value, torch.Tensor) and value.dim() else len(value)


def _namespaces(module: torch.nn.Module) -> list[dict[str, Any]]:
    """The globals of the files that define the module's methods and the functions that it holds."""
    owners = {*module.modules(), *(kind for each in module.modules() for kind in type(each).__mro__)}
    members = (member for owner in owners for member in vars(owner).values())
    found = {id(each.__globals__): each.__globals__ for each in members if type(each) is type(_length)}
    return [names for names in found.values() if not _is_tracing(names)]


def _is_tracing(names: dict[str, Any]) -> bool:
    package = str(names.get("__name__")).partition(".")[0]
    return package in _TRACING or package in sys.stdlib_module_names
