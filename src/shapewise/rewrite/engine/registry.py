"""The table of rewrite rules, and choosing among them."""

from __future__ import annotations

import importlib
import pkgutil
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, NamedTuple, TypeAlias

from shapewise.errors import UsageError, not_found
from shapewise.rewrite.options import STANDARD
from shapewise.rewrite.order import STAGES, Stage
from shapewise.rewrite.pattern.terms import ALWAYS_CAPTURED, Pattern, parameters_of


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
    roots: tuple[Pattern, ...] = ()  # its pattern, if it has one
    protects: bool = False  # other rules leave its pattern whole even where it does not apply, for the runtime to fuse
    target: str | None = None  # it is a default rule for this target only
    hinders_tiling: bool = False  # a run that misses its memory budget is tried again without it
    conclude: Callable[..., Any] | None = None  # after all rules, from a `RuleRun` to its `Conclusion`

    @property
    def is_built_in(self) -> bool:
        return self.name in STAGES

    @property
    def exact(self) -> bool:
        return self.default and not self.rounds

    @cached_property
    def parameters(self) -> tuple[str, ...]:
        return parameters_of(self.function)


_Registering: TypeAlias = Callable[[Callable[..., Any]], RewriteRule]

REGISTERED: dict[str, RewriteRule] = {}


def _registering(name: str, triggers: tuple[str | Pattern, ...], **options: Any) -> _Registering:
    if not isinstance(name, str) or not name.isidentifier() or name.lower() == "default":
        raise UsageError(f"a rule's name must be an identifier other than 'default', not {name!r}")
    roots = tuple(each for each in triggers if isinstance(each, Pattern))
    if roots and (len(roots) < len(triggers) or not all(root.last_operators for root in roots)):
        raise UsageError(f"rule {name} takes either operators' names or patterns, each of which ends in an operator")
    op_types = (roots[0].last_operators or ()) if roots else tuple(map(str, triggers))

    def register(function: Callable[..., Any]) -> RewriteRule:
        for other in REGISTERED.values():
            if other.name.lower() == name.lower() and not _is_redefinition(other, name, function):
                raise UsageError(f"there is already a {'built-in ' * other.is_built_in}rule named {other.name}")
        about = (function.__doc__ or "").strip().partition("\n")[0]
        new = RewriteRule(name, about, function, op_types, roots=roots, **options)
        captured = sorted(ALWAYS_CAPTURED.union(*(root.names for root in roots)))
        if roots and (strangers := [each for each in new.parameters if each not in captured]):
            raise not_found("capture", strangers[0], captured)
        REGISTERED[name] = new
        return new

    return register


def _is_redefinition(old: RewriteRule, name: str, function: Callable[..., Any]) -> bool:
    """Whether the same definition runs again, as a notebook's cell does."""
    before, now = ((each.__module__, getattr(each, "__name__", "<lambda>")) for each in (old.function, function))
    return old.name == name and before == now and now[1] != "<lambda>"


def rewrite_rule(name: str, *op_types: str | Pattern, trades: bool = False) -> _Registering:
    """Register the decorated function as a rule, for a pattern or for nodes of these operators.

    It takes an `Edit` and then the pattern's captures by name or, without a pattern, the `onnx_ir.Node`. It returns
    the value that replaces the node's output (one for each root, where there are several), a mapping from old values
    to new, or None to leave the place alone. With `trades`, cost decides whether it applies.
    """
    load_built_in()  # so that their names are taken
    return _registering(name, op_types, trades=trades)


def rewrite_pass(name: str) -> _Registering:
    """Register a pass over each whole graph. It takes an `Edit`, and returns a mapping from old values to new."""
    load_built_in()
    return _registering(name, (), whole_graph=True)


def rule(name: str, *triggers: str | Pattern, default: bool = True, **marks: Any) -> _Registering:
    """A built-in rule, which `order.py` must list. `marks` are fields of `RewriteRule`, such as `whole_graph=True`.

    The first line of its docstring is what `--list` shows.
    """
    return _registering(name, triggers, default=default and not marks.get("target"), stage=STAGES[name], **marks)


@cache
def load_built_in() -> None:
    rules = importlib.import_module("shapewise.rewrite.rules")
    for module in pkgutil.walk_packages(rules.__path__, f"{rules.__name__}."):
        importlib.import_module(module.name)
    for name in ("norms_apart", "ordering", "padding", "unread"):  # passes that users choose as rules
        importlib.import_module(f"shapewise.rewrite.passes.{name}")


def all_rules() -> list[RewriteRule]:
    """In the order in which they are tried."""
    load_built_in()
    own = [each for name, each in REGISTERED.items() if name not in STAGES]
    return sorted([*(REGISTERED[name] for name in STAGES), *own], key=lambda each: each.stage)


class Selection(NamedTuple):
    rules: list[RewriteRule]
    named: frozenset[str]  # asked for by name, so they apply whatever they cost
    exact: frozenset[str]  # chosen only through `exact`, so they leave out those of their rewrites that change a bit
    explained: tuple[str, ...] = ()  # their misses are kept
    left_out: tuple[tuple[str, str], ...] = ()  # rules that were chosen and then dropped, each with the reason

    def get(self, name: str) -> RewriteRule | None:
        return next((each for each in self.rules if each.name == name), None)

    def without(self, unwanted: RewriteRule, reason: str) -> Selection:
        rules = [each for each in self.rules if each != unwanted]
        return self._replace(rules=rules, left_out=(*self.left_out, (unwanted.name, reason)))

    def excluding(self, name: str) -> Selection:
        return self._replace(rules=[each for each in self.rules if each.name != name])

    def including(self, *names: str) -> Selection:
        wanted = {*names, *(each.name for each in self.rules)}
        known = {each.name: each for each in (*all_rules(), *self.rules)}
        return self._replace(rules=[each for each in known.values() if each.name in wanted])

    def explaining(self, names: str | Iterable[str]) -> Selection:
        known = {each.name: each for each in (*all_rules(), *self.rules)}
        texts = [names] if isinstance(names, str) else map(str, names)
        wanted = [_find(word, known) for text in texts for word in text.replace(",", " ").split()]
        if absent := [each.name for each in wanted if each not in self.rules]:
            raise UsageError(f"cannot explain {absent[0]}, which is not among the chosen rules")
        return self._replace(explained=tuple(each.name for each in wanted))


def select(choice: str | RewriteRule | Iterable[str | RewriteRule], target: str = STANDARD) -> Selection:
    """Reads `"default"`, `"exact-Cast"`, `"A,B"`, `"default+Mine"`, or a list of such texts and of rules."""
    known = {each.name: each for each in all_rules()}
    groups = {
        "default": [each for each in known.values() if each.default or each.target == target],
        "exact": [each for each in known.values() if each.exact],
    }
    chosen: dict[str, RewriteRule] = {}
    named: set[str] = set()
    free: set[str] = set()  # those that may change last bits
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
            group = word.lower() if word.lower() in groups and word not in known else None
            for each in groups[group] if group else [_find(word, known)]:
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
        raise not_found("rule", word, known)
    return found
