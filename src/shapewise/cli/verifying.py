"""The options of every command that has `--verify`."""

from __future__ import annotations

import argparse
from collections.abc import Mapping
from typing import TYPE_CHECKING

from shapewise.cli.inputs import add_inputs_option, with_files
from shapewise.errors import UsageError

if TYPE_CHECKING:
    from shapewise.api.analysis import Analysis


def add_verify_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--verify", action="store_true", help="compare outputs in onnxruntime before writing")
    add_inputs_option(parser, "verify on your own inputs")
    parser.add_argument(
        "--tolerance", type=float, metavar="ERROR", help="the relative error that --verify allows, such as 1e-3"
    )


def verify_argument(
    analysis: Analysis, options: argparse.Namespace, typed: Mapping[str, object]
) -> bool | Mapping[str, object]:
    """`typed` are the inputs that other options have given for it."""
    if not options.verify:
        if options.inputs or options.tolerance is not None:
            raise UsageError("--inputs and --tolerance go with --verify")
        return False
    return with_files(typed, options.inputs, analysis.inner.program.graph.inputs, analysis.inputs) or True
