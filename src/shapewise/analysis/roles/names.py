"""What names suggest. They count only where the graph leaves a choice, and no other module reads them."""

from __future__ import annotations

import re

from shapewise.analysis.roles.record import BATCH, HEIGHT, MASK, PAST, POSITIONS, SEQUENCE, TOKENS, TOTAL, WIDTH

TYPES = "token types"  # no role, but a name that rules out the others

# Each pattern must match a whole word. The first that does counts, so `past_sequence_length` is the past.
_SYMBOL_WORDS = {
    BATCH: ".*batch.*",
    TOTAL: "total",
    PAST: "past.*",
    HEIGHT: "height",
    WIDTH: "width",
    SEQUENCE: "seq.*|.*len|length|time.*|steps?|tokens?|positions|frames?|s|t",
}
_INPUT_WORDS = {MASK: ".*masks?", POSITIONS: "pos|positions?", TYPES: "type|segment", TOKENS: "ids|tokens?"}
_NUMBERED = re.compile(r"[a-z]\d+|.*_\d+")  # as an exporter's `s77`, or `past_key_0`, which only names an input's axis
_PAST = re.compile("past_key_values|past", re.IGNORECASE)


def symbol_role_by_name(name: str) -> str | None:
    if _NUMBERED.fullmatch(name):
        return None
    return next((role for role, pattern in _SYMBOL_WORDS.items() if _has_word(name, pattern)), None)


def input_role_by_name(name: str) -> str | None:
    return next((role for role, pattern in _INPUT_WORDS.items() if _has_word(name, pattern)), None)


def is_named_as_logits(name: str) -> bool:
    return "logit" in name.lower()


def present_by_name(past: str) -> str | None:
    """`present.0.key` for `past_key_values.0.key`."""
    return _PAST.sub("present", past, count=1) if _PAST.search(past) else None


def _has_word(name: str, pattern: str) -> bool:
    words = re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)
    return any(re.fullmatch(pattern, word.lower()) for word in words)
