"""The errors that shapewise raises on purpose."""

from __future__ import annotations

import importlib
from types import ModuleType


class ShapewiseError(Exception):
    """The base of every error that shapewise raises on purpose."""


class ModelError(ShapewiseError):
    """The input is not a readable model."""


class ShapeError(ShapewiseError):
    """The model cannot run at these sizes."""


class VerificationError(ShapewiseError):
    """An optimised model does not give the outputs of the original."""


class UsageError(ShapewiseError, ValueError):
    """An argument makes no sense: an unknown symbol, a negative size, a malformed formula."""


class UndecidedError(ShapewiseError, TypeError):
    """The answer depends on symbols that are still free."""


class LimitError(ModelError):
    """A graph or a formula is past a stated limit."""


class MissingExtraError(ShapewiseError, ImportError):
    """A feature needs an optional package that is not installed."""


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional package, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise MissingExtraError(
            f'this needs {package}: run pip install ".[{extra}]" in your clone of shapewise'
        ) from error
