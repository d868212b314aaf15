"""Prints each dependency's floor in pyproject.toml as a pip constraint."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads(Path("pyproject.toml").read_text(encoding="utf-8"))["project"]
extras = (requirement for group in project["optional-dependencies"].values() for requirement in group)
for requirement in (*project["dependencies"], *extras):
    if floor := re.match(r"([\w-]+)>=([\d.]+)", requirement):
        print(f"{floor[1]}=={floor[2]}")
