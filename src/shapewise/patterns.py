"""What a rewrite rule's pattern is written with."""

from shapewise.rewrite.engine.edit import Mismatch
from shapewise.rewrite.pattern.terms import Pattern, const, op, optional, var, variables

__all__ = ["Mismatch", "Pattern", "const", "op", "optional", "var", "variables"]
