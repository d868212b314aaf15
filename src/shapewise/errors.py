"""The errors that shapewise raises on purpose."""

from __future__ import annotations

import importlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import ModuleType
from typing import Any, NamedTuple, TypeAlias

Sizes: TypeAlias = Mapping[str, int]
_NAMES_LISTED = 20


class ShapewiseError(Exception):
    """The base of every error that shapewise raises on purpose."""


class ModelError(ShapewiseError):
    """The input is not a readable model."""


class ShapeError(ShapewiseError):
    """The model cannot run at these sizes.

    `node` names the first node that fails, and `condition` is what it needs of the sizes. Either is None where it is
    not known. `nearest` holds sizes that would run, each with only the symbols that must change.
    """

    # The parts of a node's failure, for code that words it again.
    reason = ""  # the message after the node's name: "cannot run on float[5]: it needs n % 2 == 0"
    symptom = ""  # the message before what it needs: "node 'pairs' (Reshape) cannot run on float[5]"
    needs: Sequence[Any] = ()  # the `dims.Condition`s that `condition` spells out

    sizes: Sizes | None = None  # where sizes were given as ranges, some in them at which it fails

    def __init__(
        self, *message: object, node: str | None = None, condition: str | None = None, nearest: Iterable[Sizes] = ()
    ) -> None:
        super().__init__(*message)
        self.node, self.condition, self.nearest = node, condition, tuple(nearest)


class BudgetError(ShapeError):
    """No rewrite meets a memory budget. `least` is the bytes that can be reached, and `tensors` are what sets that."""

    def __init__(self, *message: object, least: int = 0, tensors: Iterable[str] = ()) -> None:
        super().__init__(*message)
        self.least, self.tensors = least, tuple(tensors)


class Doubt(NamedTuple):
    """A constant that may or may not stand for an old size, with what `keep` and `follow` would make of it."""

    node: str
    op_type: str
    constant: str
    keep: str
    follow: str | None  # None where the other reading cannot be written
    formulas: tuple[str, ...] = ()  # those that give the constant at the old sizes, the likeliest first
    needs_formula: bool = False  # to follow it, the user must name one of them


class DoubtError(ShapeError):
    """`reshape` or `repair` needs the user's word on each of its `doubts`."""

    def __init__(self, *message: object, doubts: Iterable[Doubt] = ()) -> None:
        self.doubts = tuple(doubts)
        super().__init__(*message, node=self.doubts[0].node if self.doubts else None)


class VerificationError(ShapewiseError):
    """An optimised model does not give the outputs of the original."""


class UsageError(ShapewiseError, ValueError):
    """An argument makes no sense: an unknown symbol, a negative size, a malformed formula."""


class UndecidedError(ShapewiseError, TypeError):
    """The answer depends on symbols that are still free."""


class LimitError(ModelError):
    """A graph or a formula is past a stated limit."""


class MissingExtraError(ShapewiseError, ImportError):
    """A feature needs an optional package that is not installed."""


def suggestion(kind: str, word: object, names: Collection[str]) -> str:
    """What to say after a name that does not exist: the real ones, or those of them that it resembles."""
    from difflib import get_close_matches

    if not names:
        return "there are none"
    by_lower = {name.lower(): name for name in names}
    close = [by_lower[each] for each in get_close_matches(str(word).lower(), by_lower, n=3)]
    advice = [f"did you mean {' or '.join(map(repr, close))}?"] if close else []
    if len(names) <= _NAMES_LISTED:
        advice.append(f"{'The' if close else 'the'} {kind}s are {', '.join(names)}")
    return " ".join(advice) or f"it resembles none of the {len(names):,} {kind}s"


def not_found(kind: str, word: object, names: Collection[str]) -> UsageError:
    return UsageError(f"unknown {kind} {word!r}: {suggestion(kind, word, names)}")


@contextmanager
def blamed_on(model: str, *kinds: type[ShapewiseError]) -> Iterator[None]:
    """Say which of several models an error of these kinds is about."""
    try:
        yield
    except kinds as error:
        error.args = (f"{model}: {error}",)
        raise


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional package, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise MissingExtraError(
            f'this needs {package}: install the {extra} extra, as with pip install ".[{extra}]" in a clone of shapewise'
        ) from error
