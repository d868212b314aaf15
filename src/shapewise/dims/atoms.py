"""Stored pickles of a Dim name this module."""

from shapewise.dims.expr.atoms import Extreme, Quotient, Symbol

__all__ = ["Extreme", "Quotient", "Symbol"]
