"""The table of operator rules, keyed by domain, operator and opset."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from inspect import Parameter, signature
from typing import Any, Literal, TypeAlias, TypeVar

Rule = TypeVar("Rule", bound=Callable[..., Any])

MapKind: TypeAlias = Literal[
    "unary",  # each element comes from the same element of the first input
    "elementwise",  # each element comes from the same element of every input, after broadcasting
    "rowwise",  # each row, along the last axis, comes from the same row of the first input
    "batch",  # each sample, along the first axis, comes from the same sample of the first input
    "view",  # the first input's elements in their order, in another shape
    "whole",  # any element may depend on all of every input
    "stated",  # the rule's body says, with `op.link` and the like
]

ANY_OPERATOR = "*"  # its rule serves the operators of a domain that have none of their own


@dataclass(frozen=True, eq=False)
class Operator:
    rule: Callable[..., Any]
    since: int = 1
    flops: int = 0
    view: bool = False
    inplace: bool | Collection[int] = False
    random: bool = False
    input_names: tuple[str, ...] = ()
    attribute_names: frozenset[str] = frozenset()
    variadic: bool = False
    mutates: bool = False  # its view is the first input after a write, which is work like any other
    takes_sequence: bool = False  # as its first input
    indices: Collection[int] = ()
    index_map: MapKind | None = None


_operators: dict[tuple[str, str], tuple[Operator, ...]] = {}
_deferred: dict[str, Callable[[], None]] = {}


def defer(domain: str, load: Callable[[], None]) -> None:
    """`load` registers the domain's built-in rules. It is called when they are first needed."""
    _deferred[domain] = load


def load_domain(domain: str) -> None:
    if load := _deferred.get(domain):
        load()  # it stays listed meanwhile, so that another thread waits for the same imports
        _deferred.pop(domain, None)


def operator(
    *op_types: str,
    domain: str = "",
    since: int = 1,
    flops: int = 0,
    view: bool = False,
    inplace: bool | Collection[int] = False,
    random: bool = False,
    indices: Collection[int] = (),
    index_map: MapKind | None = None,
) -> Callable[[Rule], Rule]:
    """Register a function as the rule for these operators, from opset `since` on.

    The rule takes an `Op`, then the node's inputs (None for one that is left out), then, as keyword-only
    parameters, the attributes that it cares about. It returns a `Tensor`, or one for each output. An attribute
    that is named like an input parameter arrives there as a constant tensor, so one rule serves an operator
    whose attribute became an input.

    `flops` is the arithmetic for each element of the first output. `view` says that this output shares the
    first input's buffer. `inplace` lists the inputs that it may overwrite (True: any). `random` says that
    two runs on the same inputs may differ. `indices` lists the inputs whose elements point into a size, so that
    the bounds of constant ones are worked out for the rule.

    `index_map` says which elements the operator reads, and one without it is opaque. What the body states counts only
    under "stated", so a rule that calls another with its inputs in other places does not inherit a wrong map.
    """

    def register(rule: Rule) -> Rule:
        parameters = list(signature(rule).parameters.values())[1:]
        inputs = tuple(p.name for p in parameters if p.kind <= Parameter.POSITIONAL_OR_KEYWORD)
        attributes = frozenset(p.name for p in parameters if p.kind == Parameter.KEYWORD_ONLY)
        variadic = any(p.kind == Parameter.VAR_POSITIONAL for p in parameters)
        takes_sequence = bool(parameters) and parameters[0].annotation == "TensorSequence"
        entry = Operator(
            rule,
            since,
            flops,
            view,
            inplace,
            random,
            inputs,
            attributes,
            variadic,
            takes_sequence=takes_sequence,
            indices=indices,
            index_map=index_map,
        )
        for op_type in op_types:
            key = "" if domain == "ai.onnx" else domain, op_type
            others = [other for other in _operators.get(key, ()) if other.since != since]
            _operators[key] = tuple(sorted([*others, entry], key=lambda version: -version.since))
        return rule

    return register


def find_operator(domain: str, op_type: str, opset: int) -> Operator | None:
    load_domain(domain)
    for version in _operators.get((domain, op_type)) or _operators.get((domain, ANY_OPERATOR), ()):
        if version.since <= opset:
            return version
    return None


def registered() -> Mapping[tuple[str, str], tuple[Operator, ...]]:
    """(domain, operator) to its rules, the newest first."""
    for domain in list(_deferred):
        load_domain(domain)
    return _operators


def elementwise_operators(*, broadcasting: bool = False) -> tuple[str, ...]:
    """The standard operators that work element by element, or only those that broadcast their inputs together.

    The others follow their first input alone: Clip's limits and CastLike's second input are not operands.
    Broadcasting begins at opset 7, or 8 for Max, Min, Sum and Mean. ONNX lets PRelu broadcast only its slope.
    Importing `shapewise.ops` fills the table.
    """
    kinds = ["elementwise"] if broadcasting else ["elementwise", "unary"]
    return tuple(name for (domain, name), rules in _operators.items() if not domain and rules[0].index_map in kinds)
