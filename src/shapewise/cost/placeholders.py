"""A figure that we cannot work out is a symbol, never 0."""

from __future__ import annotations

import re

from shapewise.dims import Dim, Size, Substitution, symbol, symbols_of

_NAME = re.compile(r"unknown_(macs|flops|traffic|bytes|excess)_\w+")


def placeholder(figure: str, place: str) -> Dim:
    return symbol(f"unknown_{figure}_{place}", low=0)


def quantized_bytes(index: int) -> Dim:
    """For a weight of a checkpoint whose quantisation is not understood."""
    return placeholder("bytes", f"quantized_{index}")


def excess_in_range() -> Dim:
    """By how much a figure's worst case in a range is above the greatest value that was found."""
    return placeholder("excess", "in_range")


def has_quantized_bytes(figure: Size) -> bool:
    return any(name.startswith("unknown_bytes_quantized_") for name in symbols_of(figure))


def known_part(figure: Size) -> Size:
    """A lower bound on a figure: the part of it that has no placeholder."""
    return Substitution(dict.fromkeys(filter(_NAME.fullmatch, symbols_of(figure)), 0))(figure)
