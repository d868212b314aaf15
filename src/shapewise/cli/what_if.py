"""The options that change how a model is sized."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING

from shapewise.cli.assignments import assignments

if TYPE_CHECKING:
    from shapewise.api.analysis import Analysis


def add_what_if_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("what if (count as if the model ran this way)")
    group.add_argument("--dtype", metavar="TYPE", help="count float weights and activations as this type: float16")
    group.add_argument(
        "--share",
        action="append",
        default=[],
        metavar="IN=OUT",
        help="put each output in its input's buffer: 'past.*=present.*' (may be repeated)",
    )
    group.add_argument(
        "--shared-cache", action="store_true", help="like --share, but find the KV cache's pairs automatically"
    )
    group.add_argument("--no-overwrite", action="store_true", help="let no operator write its output over an input")


def with_what_ifs(analysis: Analysis, options: argparse.Namespace) -> Analysis:
    if options.dtype is not None and not analysis.training:  # a step has been traced in that type
        analysis = analysis.with_dtype(options.dtype)
    if options.no_overwrite:
        analysis = analysis.without_overwriting()
    if options.shared_cache:
        analysis = analysis.with_shared_cache()
    for text in options.share:
        # The command prompt of Windows passes single quotes on.
        bare = text[1:-1] if len(text) > 1 and text[0] == text[-1] == "'" else text
        for source, target in assignments(bare, analysis.inputs, "--share IN=OUT, such as 'past.*=present.*'"):
            analysis = analysis.with_shared_cache({source: target})
    return analysis
