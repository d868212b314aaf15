"""`shapewise reshape`."""

from __future__ import annotations

import argparse

import shapewise
from shapewise.cli.assignments import assignments
from shapewise.cli.files import check_output
from shapewise.cli.options import ASSIGNING_OPTIONS, add_onnx_model
from shapewise.cli.reshaped import add_output_options, report_and_save
from shapewise.cli.roles import analysed
from shapewise.cli.verifying import verify_argument


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        f"{parser.description}\n--input gives a new shape, --at fixes a symbol, and --value freezes an input."
    )
    add_onnx_model(parser)
    form, about = ASSIGNING_OPTIONS["--rename"]
    parser.add_argument("--rename", action="append", default=[], metavar=form, help=about)
    add_output_options(parser)


def run(options: argparse.Namespace) -> int:
    from shapewise.cli.sizes import given_inputs, given_sizes
    from shapewise.io.formats import require_writable

    check_output(options.output, options.plugin)
    require_writable(options.output or "")
    analysis = analysed(options.model, options)
    given, form = given_inputs(analysis, options), f"--rename {ASSIGNING_OPTIONS['--rename'][0]}"
    shapes = {name: each for name, each in given.items() if isinstance(each, tuple)}
    names = dict(pair for text in options.rename for pair in assignments(text, analysis.symbols, form))
    values = {name: each for name, each in given.items() if name not in shapes}
    rename = names | given_sizes(analysis, options)
    result = shapewise.reshape(
        analysis,
        shapes,
        rename=rename,
        values=values,
        keep=options.keep,
        follow=options.follow,
        verify=verify_argument(analysis, options, {}),
        tolerance=options.tolerance,
    )
    return report_and_save(result, options)
