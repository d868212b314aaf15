"""The folder of real models and worked examples, which is no part of this repository."""

import importlib.util
import os
import sys
from functools import cache
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SHARED = Path(os.environ.get("SHAPEWISE_SHARED", ROOT.parent / "shared"))

needs_shared = pytest.mark.skipif(
    not (SHARED / "corpus.py").exists(), reason=f"no corpus in {SHARED}: set SHAPEWISE_SHARED to its folder"
)


@cache
def corpus():
    """The module that loads and scores the real models."""
    spec = importlib.util.spec_from_file_location("corpus", SHARED / "corpus.py")
    module = sys.modules["corpus"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def corpus_names():
    return sorted(path.name.split(".")[0] for path in (SHARED / "corpus").glob("*.onnx*"))
