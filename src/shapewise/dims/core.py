"""Stored pickles of a Dim name this module."""

from shapewise.dims.expr.core import _unpickled

__all__ = ["_unpickled"]
