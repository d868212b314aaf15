"""`shapewise check`."""

from __future__ import annotations

import argparse

import shapewise
from shapewise.cli.options import add_model, positive
from shapewise.cli.output import note, print_json, printed_page


def add_options(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("--runs", type=positive, default=3, metavar="N", help="sizes to try (default: 3)")


def run(options: argparse.Namespace) -> int:
    from shapewise.cli.sizes import at_given_sizes
    from shapewise.render.check import draw_check
    from shapewise.runtime.check import check

    analysis = at_given_sizes(shapewise.analyze(options.model), options)
    runs = check(analysis, options.runs)
    if missing := analysis._program.source.missing_files():
        note(f"the weights' file is missing ({', '.join(missing)}), so the model ran with made-up weights")
    passed = all(each.passed for each in runs)
    if options.json:
        print_json({"model": analysis._program.source.name, "passed": passed, "runs": runs, "gaps": analysis.gaps})
    else:
        with printed_page() as page:
            draw_check(page, analysis, runs)
    return 0 if passed else 1
