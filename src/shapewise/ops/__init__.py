"""Operator rules, by domain and family: each operator's shape, values, cost and buffer behaviour together."""

import importlib
import pkgutil

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)
