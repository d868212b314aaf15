"""The table of rewrite rules, and choosing among them."""

from __future__ import annotations

import difflib
import importlib
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

from shapewise.errors import UsageError
from shapewise.rewrite.rules import FAMILIES


class Stage(IntEnum):
    """Each stage runs to a fixed point, together with the stages before it."""

    CLEAN = 0
    FUSE = 1  # before algebra, which would break up the patterns
    ALGEBRA = 2
    FINISH = 3


@dataclass(frozen=True)
class RewriteRule:
    name: str
    about: str
    function: Callable[..., Any]
    op_types: tuple[str, ...]  # empty for any operator
    stage: Stage = Stage.ALGEBRA
    trades: bool = False
    default: bool = False
    whole_graph: bool = False
    rounds: bool = False  # it may change the last bits of a float

    @property
    def exact(self) -> bool:
        return self.default and not self.rounds


_GROUPS = ("default", "exact")  # each is an attribute of a rule
_rules: dict[str, RewriteRule] = {}


def _registering(name: str, op_types: tuple[str, ...], **options: Any) -> Callable[[Callable[..., Any]], RewriteRule]:
    if not isinstance(name, str) or not name.isidentifier() or name.lower() == "default":
        raise UsageError(f"a rule's name must be an identifier other than 'default', not {name!r}")

    def register(function: Callable[..., Any]) -> RewriteRule:
        about = (function.__doc__ or "").strip().partition("\n")[0]
        for other in _rules.values():
            if other.name.lower() == name.lower() and not _is_redefinition(other, name, function):
                raise UsageError(f"there is already a {'built-in ' * other.default}rule named {other.name}")
        _rules[name] = RewriteRule(name, about, function, op_types, **options)
        return _rules[name]

    return register


def _is_redefinition(old: RewriteRule, name: str, function: Callable[..., Any]) -> bool:
    """Whether the same definition runs again, as a notebook's cell does."""
    before, now = ((each.__module__, getattr(each, "__name__", "<lambda>")) for each in (old.function, function))
    return old.name == name and before == now and now[1] != "<lambda>"


def rewrite_rule(name: str, *op_types: str, trades: bool = False) -> Callable[[Callable[..., Any]], RewriteRule]:
    """Register the decorated function as a rule for nodes of these operators (`domain.Op` outside ai.onnx).

    It takes an `Edit` and an `onnx_ir.Node`, and returns the value that replaces the node's output (or a mapping
    from old values to new), or None to leave the node alone. With `trades`, cost decides whether it applies.
    """
    all_rules()  # so that the built-in names are taken
    return _registering(name, op_types, trades=trades)


def rule(
    name: str,
    *op_types: str,
    stage: Stage = Stage.ALGEBRA,
    trades: bool = False,
    whole_graph: bool = False,
    rounds: bool = False,
) -> Callable[[Callable[..., Any]], RewriteRule]:
    """A built-in rule. The first line of its docstring is what `--list` shows.

    One for the whole graph takes only the `Edit`, and returns a mapping from old values to new.
    """
    options = {"stage": stage, "trades": trades, "whole_graph": whole_graph, "rounds": rounds}
    return _registering(name, op_types, default=True, **options)


def all_rules() -> list[RewriteRule]:
    """In the order in which they are tried: by stage, then by family, with users' rules last."""
    modules = [importlib.import_module(f"shapewise.rewrite.rules.{family}").__name__ for family in FAMILIES]
    return sorted(
        _rules.values(),
        key=lambda each: (each.stage, modules.index(each.function.__module__) if each.default else len(modules)),
    )


class Selection(NamedTuple):
    rules: list[RewriteRule]
    named: frozenset[str]  # asked for by name, so they apply whatever they cost
    exact: frozenset[str]  # chosen only through `exact`, so they leave out those of their rewrites that change a bit

    def without(self, unwanted: RewriteRule) -> Selection:
        return self._replace(rules=[each for each in self.rules if each != unwanted])


def select(choice: str | RewriteRule | Iterable[str | RewriteRule]) -> Selection:
    """Reads `"default"`, `"exact-Cast"`, `"A,B"`, `"default+Mine"`, or a list of such texts and of rules."""
    known = {each.name: each for each in all_rules()}
    chosen: dict[str, RewriteRule] = {}
    named: set[str] = set()
    free: set[str] = set()  # to change last bits
    for item in choice if isinstance(choice, Iterable) and not isinstance(choice, str) else [choice]:
        if isinstance(item, RewriteRule):
            if chosen.get(item.name, item) != item:
                raise UsageError(f"two of the chosen rules are named {item.name}")
            known[item.name] = chosen[item.name] = item
            free.add(item.name)
            continue
        if not isinstance(item, str):
            raise UsageError(f"rules are given by name, not as {item!r}")
        for sign, word in re.findall(r"(-?)\s*([^\s,+-]+)", item):
            group = word.lower() if word.lower() in _GROUPS and word not in known else None
            for each in [each for each in known.values() if getattr(each, group)] if group else [_find(word, known)]:
                if sign:
                    chosen.pop(each.name, None)
                else:
                    chosen[each.name] = each
                    named.update([] if group else [each.name])
                    free.update([] if group == "exact" else [each.name])
    if not chosen:
        raise UsageError(f"{choice!r} selects no rule")
    rules = [each for name, each in known.items() if name in chosen]
    return Selection(rules, frozenset(named), frozenset(each.name for each in rules if each.exact) - free)


def _find(word: str, known: dict[str, RewriteRule]) -> RewriteRule:
    by_lower = {name.lower(): each for name, each in known.items()}
    found = known.get(word) or by_lower.get(word.lower()) or by_lower.get(word.lower().removesuffix("pattern"))
    if found is None:
        close = [by_lower[name].name for name in difflib.get_close_matches(word.lower(), by_lower, n=3)]
        raise UsageError(
            f"unknown rule {word!r}: "
            + (f"did you mean {' or '.join(close)}?" if close else f"the rules are {', '.join(known)}")
        )
    return found
