"""A model's inputs or outputs, with repeats such as a KV cache folded into one line."""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import takewhile

from shapewise.analysis import SizedModel

_FOLDED_FROM = 3
_NUMBER = re.compile(r"([0-9]+)")


def tensor_groups(analysis: SizedModel, names: Sequence[str]) -> list[tuple[str, list[str]]]:
    """Each line's label, and the tensors on it, which have one type and shape."""
    facts = {name: repr(analysis.fact(name)) for name in names}
    series: dict[tuple[str, str], list[str]] = {}
    for name, fact in facts.items():
        series.setdefault((_NUMBER.sub("0", name), fact), []).append(name)
    lines: dict[tuple[str | None, str], list[list[str]]] = {}
    for name, fact in facts.items():
        members = series[_NUMBER.sub("0", name), fact]
        if len(members) < _FOLDED_FROM:
            lines[name, fact] = [[name]]
        elif name == members[0]:
            lines.setdefault((None, fact), []).append(members)
    return [(_label(groups), [name for members in groups for name in members]) for groups in lines.values()]


def _label(groups: list[list[str]]) -> str:
    """`past.N.{key,value} (60)`."""
    count = sum(map(len, groups))
    if count == 1:
        return groups[0][0]
    patterns = [_pattern(members) for members in groups]
    if len(patterns) > 1:
        stem = _shared_start(patterns)
        tail = _shared_start([pattern.removeprefix(stem)[::-1] for pattern in patterns])[::-1]
        middles = ",".join(pattern.removeprefix(stem).removesuffix(tail) for pattern in patterns)
        patterns = [f"{stem}{{{middles}}}{tail}"]
    return f"{patterns[0]} ({count:,})"


def _shared_start(names: list[str]) -> str:
    """In whole words."""
    columns = zip(*(re.findall(r"[^\W_]+|.", name, re.DOTALL) for name in names))
    return "".join(words[0] for words in takewhile(lambda words: len(set(words)) == 1, columns))


def _pattern(names: list[str]) -> str:
    """The names with N for each number in which they differ."""
    return "".join(parts[0] if len(set(parts)) == 1 else "N" for parts in zip(*map(_NUMBER.split, names)))
