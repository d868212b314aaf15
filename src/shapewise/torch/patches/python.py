"""Symbolic sizes in a module's own Python code: they pass for integers, and each test of one is reported."""

from __future__ import annotations

import ast
import gc
import linecache
import math
import re
import sys
import threading
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from itertools import chain, islice
from types import CodeType, FunctionType
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import ShapeEnv, has_free_unbacked_symbols

_SQUARE_ROOT = math.sqrt
_REPORTING = re.compile("assert|check|print|warn|log", re.IGNORECASE)
_DEPTH, _MOST_PARTS = 5, 256  # of the containers and functions that are searched for integers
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
        undo.callback(setattr, torch.SymInt, "__repr__", original := torch.SymInt.__repr__)
        torch.SymInt.__repr__ = _spelling(original)  # type: ignore[method-assign]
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


def _spelling(spell: Callable[[Any], str]) -> Callable[[Any], str]:
    """Code may test a size's text, or look it up, so that fixes the size as `int` does. A message does not."""

    def spelt(size: Any) -> str:
        frame = sys._getframe(1)
        if _is_tracing(frame.f_globals) or has_free_unbacked_symbols(size):
            return spell(size)
        source = "".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals))
        return spell(size) if frame.f_lineno in _lines_of_messages(source) else str(int(size))

    return spelt


@lru_cache(16)
def _lines_of_messages(source: str) -> frozenset[int]:
    """The lines of statements that raise, check, print or log."""
    try:
        statements = list(ast.walk(ast.parse(source)))
    except SyntaxError:
        return frozenset()
    lines = set[int]()
    for node in statements:
        match node:
            case ast.Raise():
                lines.update(range(node.lineno, (node.end_lineno or 0) + 1))
            case ast.Expr(ast.Call(function)) if _REPORTING.search(ast.unparse(function)):
                lines.update(range(node.lineno, (node.end_lineno or 0) + 1))
    return frozenset(lines)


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


def integers_in(module: torch.nn.Module) -> set[int]:
    """Those in the module's attributes, and in the code and the globals of the files that define it."""
    spaces = [*map(vars, module.modules()), *_namespaces(module)]
    pending = [(each, _DEPTH) for names in spaces for name, each in names.items() if not name.startswith("__")]
    files, found = {names.get("__name__") for names in spaces}, set[int]()
    while pending:
        value, depth = pending.pop()
        if type(value) is int:
            found.add(value)
        elif depth:
            pending += [(each, depth - 1) for each in _parts_of(value, files)]
    return found


def _parts_of(value: Any, files: Container[object]) -> Iterable[Any]:
    kind = type(value)
    if kind in (list, tuple, set, frozenset, dict):
        return islice(chain(value, value.values() if kind is dict else ()), _MOST_PARTS)
    if kind is CodeType:
        return list(value.co_consts)
    if kind is FunctionType and value.__module__ in files:
        return [value.__code__, *(value.__defaults__ or ()), *gc.get_referents(*value.__closure__ or ())]
    is_own_class = issubclass(kind, type) and value.__module__ in files
    return getattr(value, "__dict__", {}).values() if is_own_class or kind.__name__.endswith("Config") else ()


def _is_tracing(names: dict[str, Any]) -> bool:
    package = str(names.get("__name__")).partition(".")[0]
    return package in _TRACING or package in sys.stdlib_module_names
