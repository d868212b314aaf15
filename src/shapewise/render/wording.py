"""Requirements in words, where there are words for them that are still true."""

from __future__ import annotations

import re

from shapewise.analysis import SizedModel
from shapewise.render.notation import is_odd, place_of

_NAME = r"(?P<name>[^\W\d][\w.]*|`[^`]+`)"
_FORMS = (
    (rf"{_NAME} % (?P<n>\d+) == 0", "is a multiple of {n}"),
    (rf"\({_NAME}\+(?P<k>\d+)\) % (?P<n>\d+) <= (?P=k)", "is a multiple of {n}, or up to {k} less"),
    (rf"{_NAME} % (?P<n>\d+) <= (?P<k>\d+)", "is a multiple of {n}, or up to {k} more"),
    (rf"{_NAME} <= (?P<n>\d+)", "is at most {n}"),
    (rf"{_NAME} >= (?P<n>\d+)", "is at least {n}"),
)


def in_words(model: SizedModel, condition: str) -> str:
    """`height is a multiple of 32, or up to 3 less, or at most 4`. Any other condition stays as it is."""
    names, phrases = set(), []
    for part in condition.split(" or "):
        found = next(((match, words) for form, words in _FORMS if (match := re.fullmatch(form, part))), None)
        if found is None:
            return condition
        names.add(found[0]["name"].strip("`"))
        phrases.append(found[1].format(**found[0].groupdict()))
    if len(names) > 1:
        return condition
    name = names.pop()
    place = place_of(model, name) if is_odd(name) else None
    subject = f"axis {place[1]} of {place[0]}" if place else name
    return f"{subject} {', or '.join([phrases[0], *(each.removeprefix('is ') for each in phrases[1:])])}"
