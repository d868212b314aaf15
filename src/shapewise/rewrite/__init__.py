"""The optimiser: a small driver, and one file for each family of rules."""

from shapewise.rewrite.edit import Edit
from shapewise.rewrite.optimizer import Optimized, optimize
from shapewise.rewrite.registry import RewriteRule, rewrite_rule

__all__ = ["Edit", "Optimized", "RewriteRule", "optimize", "rewrite_rule"]
