"""Why a model cannot run where some sizes are 0, in terms of those sizes."""

from __future__ import annotations

from dataclasses import replace

from shapewise.analysis.requirements import enforce
from shapewise.dims import Substitution, symbol
from shapewise.errors import ShapeError
from shapewise.infer.derive import Given, derive
from shapewise.infer.program import Program


def with_zeros_named(error: ShapeError, program: Program, given: Given) -> ShapeError:
    """The error with a condition that names the symbol.

    A walk with the zeros put in fails with `it needs 1 <= 0`. One with symbols that may be 0 says `n >= 1`.
    """
    zeros = {name: 0 for name, size in given.sizes.items() if size == 0}
    if not zeros or not error.needs:
        return error
    may_be_zero = {**given.sizes, **{name: symbol(name, 0) for name in zeros}}
    try:
        enforce(derive(program, replace(given, sizes=may_be_zero)).findings.constraints, Substitution(zeros))
    except ShapeError as named:
        if named.node == error.node and named.needs:
            return named
    return error
