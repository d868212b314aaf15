"""Small formulas that exporters spell in several ways."""

from __future__ import annotations

from shapewise.rewrite.engine.edit import Edit, Mismatch
from shapewise.rewrite.pattern.terms import Pattern, op


def scaled_product(left: Pattern, right: Pattern, factor: float) -> Pattern:
    """left*right*factor, however it is bracketed."""
    return (left * right) * factor | (left * factor) * right | left * (right * factor)


def squared(base: Pattern) -> Pattern:
    return op.Pow(base, 2) | base * base


def require_opset(edit: Edit, least: int) -> None:
    if edit.opset < least:
        raise Mismatch(f"it needs opset {least}, and the model has {edit.opset}")
