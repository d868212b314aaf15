"""Reads `name=value` lists, shapes and values as people type them."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from typing import Any

from shapewise.errors import UsageError

_QUOTED = r"`(?:[^`]|``)*+`"
_SEPARATORS = re.compile(r"[\s,;]*")
_PIECE = re.compile(rf"{_QUOTED}|[\s,;]+|.", re.DOTALL)
_GROUPED_DIGITS = re.compile(rf"{_QUOTED}|(?<![\w.])(?P<number>[0-9]+(?:_[0-9]+)+)\b")
_TIMES = r"\s*[xX*\N{MULTIPLICATION SIGN}]\s*"
_NUMBERS = re.compile(rf"-?[\d_.]+(?:(?:{_TIMES}|\s+)-?[\d_.]+)*")
_MAX_RANK = 32


def assignments(text: str, names: Collection[str], form: str) -> Iterator[tuple[str, str]]:
    """Each name with its value's text. Knowing the real `names` settles where an odd one starts and ends."""
    known = "|".join(map(re.escape, sorted(names, key=len, reverse=True))) or "(?!)"
    real = re.compile(rf"(?P<mark>['\"]?)(?P<name>{known})(?P=mark)\s*=|(?P<quoted>{_QUOTED})\s*=")
    rest = _trimmed(text)
    while True:
        head = real.match(rest) or re.match(r"(?P<name>[^=]+?)\s*=", rest)
        end = _end_of_value(rest, head.end(), real) if head else 0
        if not head or not (value := _trimmed(rest[head.end() : end])):
            raise UsageError(f"expected {form}, not {rest!r}")
        yield head["name"] or head["quoted"][1:-1].replace("``", "`"), value
        if not (rest := rest[end:]):
            return


def _trimmed(text: str) -> str:
    return re.sub(r"^[\s,;]+|(?<![\s,;])[\s,;]+$", "", text)


def _breaks(text: str, start: int = 0) -> Iterator[re.Match[str]]:
    """The runs of separators outside brackets and backticks, up to the next equals sign."""
    depth = 0
    for piece in _PIECE.finditer(text, start):
        if piece[0] == "=":
            return
        depth += (piece[0] in ("(", "[")) - (piece[0] in (")", "]"))
        if depth == 0 and _SEPARATORS.fullmatch(piece[0]):
            yield piece


def _end_of_value(text: str, start: int, real: re.Pattern[str]) -> int:
    breaks = [each for each in _breaks(text, start) if each.start() > start or each[0].strip()]
    if found := next((each for each in breaks if real.match(text, each.end())), None):
        return found.end()
    if "=" not in re.sub(_QUOTED, "", text[start:]):
        return len(text)
    # The next name is not a real one, and is found only to be named in the error.
    breaks = [each for each in breaks if not text.startswith("=", each.end())]
    breaks = [each for each in breaks if each[0].strip()] or breaks
    return breaks[-1].end() if breaks else len(text)


def without_digit_groups(formula: str) -> str:
    """1_024 as 1024."""
    return _GROUPED_DIGITS.sub(lambda found: found[0].replace("_", "") if found["number"] else found[0], formula)


def shape_from(text: str) -> tuple[str, ...]:
    """The text of each dimension of `1x3x224x224`, `1,3,224,224` or `[batch, 3]`."""
    if text[0] + text[-1] in ("[]", "()"):
        text = text[1:-1].strip().removesuffix(",")
    if _NUMBERS.fullmatch(text):
        parts = re.split(rf"{_TIMES}|\s+", text)
    else:
        commas = [each.start() + at for each in _breaks(text) for at, mark in enumerate(each[0]) if mark == ","]
        parts = [text[start + 1 : end] for start, end in zip([-1, *commas], [*commas, len(text)])] if text else []
    return tuple(without_digit_groups(part.strip()) for part in parts)


def value_from(name: str, text: str) -> Any:
    """A number, true or false, or nested lists of them."""
    lists: list[list[Any]] = [[]]
    for token in re.findall(r"[][()]|[^][()\s,]+", text):
        if token in ("[", "(") and len(lists) <= _MAX_RANK:
            lists[-1].append(inner := list[Any]())
            lists.append(inner)
        elif token in ("]", ")") and len(lists) > 1:
            lists.pop()
        else:
            lists[-1].append(_scalar(name, token))
    if len(lists) > 1:
        raise UsageError(f"the value of {name!r} has a bracket that is never closed")
    return lists[0][0] if len(lists[0]) == 1 else lists[0]


def _scalar(name: str, token: str) -> float:
    if token.lower() in ("true", "false"):
        return token.lower() == "true"
    if re.fullmatch(r"0\d+", token):  # the end of 16,000
        raise UsageError(f"the value of {name!r} has {token!r}: group digits only with _, as in 16_000")
    try:
        return int(token) if re.fullmatch(r"[-+]?[\d_]+", token) else float(token)
    except ValueError:
        raise UsageError(f"the value of {name!r} must be numbers, true or false, and has {token!r}") from None
