"""The options of `memory` and `fit` that change how a model is sized."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING

from shapewise.errors import UsageError

if TYPE_CHECKING:
    from shapewise.analysis import Analysis


def add_what_if_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("what if")
    group.add_argument("--dtype", metavar="TYPE", help="size float weights and activations as this type: float16")
    group.add_argument(
        "--share",
        action="append",
        default=[],
        metavar="IN=OUT",
        help="an output lives in its input's buffer: 'past.*=present.*' (may be repeated)",
    )
    group.add_argument("--shared-cache", action="store_true", help="the same, for a cache that is found by itself")


def with_what_ifs(analysis: Analysis, options: argparse.Namespace) -> Analysis:
    if options.dtype is not None:
        analysis = analysis.with_dtype(options.dtype)
    if options.shared_cache:
        analysis = analysis.with_shared_cache()
    pairs = {}
    for text in options.share:
        for pair in text.split(",") if text.count("=") > 1 else [text]:
            source, _, target = (part.strip() for part in pair.partition("="))
            if not source or not target:
                raise UsageError(f"--share takes IN=OUT, such as 'past.*=present.*', not {text!r}")
            pairs[source] = target
    return analysis.with_shared_cache(pairs) if pairs else analysis
