"""`shapewise check`."""

from __future__ import annotations

import argparse

from shapewise.cli.options import add_onnx_model, positive
from shapewise.cli.output import note, print_json, printed_page
from shapewise.cli.roles import analysed


def add_options(parser: argparse.ArgumentParser) -> None:
    add_onnx_model(parser)
    parser.add_argument(
        "--runs", type=positive, default=3, metavar="N", help="how many sets of sizes to try (default: 3)"
    )
    parser.add_argument("--memory", action="store_true", help="also measure onnxruntime's memory; needs all sizes")


def run(options: argparse.Namespace) -> int:
    from shapewise.cli.sizes import at_given_sizes
    from shapewise.render.check import draw_check

    analysis = analysed(options.model, options)
    check = at_given_sizes(analysis, options).check(options.runs, memory=options.memory)
    if missing := check.inner.source.missing_files():
        note(f"the weights' file is missing ({', '.join(missing)}), so the model ran with made-up weights")
    if options.json:
        print_json(check.to_dict())
    else:
        with printed_page() as page:
            draw_check(page, check, analysis.lint().defects)
    return 0 if check.passed else 1
