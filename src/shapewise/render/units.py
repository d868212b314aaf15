"""Numbers as people read them."""

from __future__ import annotations

from collections.abc import Sequence
from decimal import Decimal

BYTE_UNITS = ("B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB")


def amount(number: int) -> str:
    """`4.09 G`: three digits, in powers of 1000."""
    return _scaled(number, 1000, ("", "k", "M", "G", "T", "P", "E"))


def in_bytes(number: int) -> str:
    """`97.4 MiB`: three digits, in powers of 1024."""
    return _scaled(number, 1024, BYTE_UNITS)


def _scaled(number: int, base: int, units: Sequence[str]) -> str:
    for power, unit in enumerate(units):
        value = Decimal(number) / base**power  # a float would overflow on the largest products of sizes
        if abs(value) < base - 0.5:
            decimals = 0 if power == 0 else (abs(value) < 9.995) + (abs(value) < 99.95)
            return f"{value:.{decimals}f} {unit}".rstrip()
    return f"{Decimal(number):.2e} {units[0]}".rstrip()


def share(part: int, whole: int) -> str:
    if part <= 0 or whole <= 0:
        return "-"
    return "<0.1%" if 1000 * part < whole else f"{part / whole:.1%}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
