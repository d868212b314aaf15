"""Operator rules, by domain and family: each operator's shape, values, cost and buffer behaviour together."""

import importlib
import pkgutil

from shapewise.opkit import registry


def _import_all(folder: str) -> None:
    package = importlib.import_module(f"{__name__}.{folder}")
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        importlib.import_module(module.name)


for _folder in ("onnx", "ml", "contrib"):
    _import_all(_folder)
registry.defer("aten", lambda: _import_all("aten"))  # only torch programs have these
