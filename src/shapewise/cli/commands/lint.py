"""`shapewise lint`."""

from __future__ import annotations

import argparse

import shapewise
from shapewise.cli.files import check_output
from shapewise.cli.options import add_model
from shapewise.cli.output import print_json, printed_page
from shapewise.cli.reshaped import add_output_options, report_and_save
from shapewise.cli.roles import analysed
from shapewise.cli.verifying import verify_argument
from shapewise.errors import UsageError


def add_options(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("--fix", dest="repair", action="store_true", help="repair the defects")
    add_output_options(parser)


def run(options: argparse.Namespace) -> int:
    from shapewise.cli.sizes import given_inputs, given_sizes
    from shapewise.io.formats import require_writable
    from shapewise.render.lint import draw_lint

    if options.input or (options.at and not options.repair) or (options.value and not options.verify):
        raise UsageError(
            "lint looks at every size: it takes --at only with --fix, --value only with --verify, and no --input"
        )
    if not options.repair and (options.output is not None or options.verify or options.keep or options.follow):
        raise UsageError("-o, --keep, --follow and --verify go with --fix")
    check_output(options.output, options.plugin)
    require_writable(options.output or "")
    analysis = analysed(options.model, options)
    verify = verify_argument(analysis, options, given_inputs(analysis, options))
    if options.repair:
        exported = given_sizes(analysis, options)
        result = shapewise.repair(
            analysis, at=exported, keep=options.keep, follow=options.follow, verify=verify, tolerance=options.tolerance
        )
        return report_and_save(result, options)
    lint = analysis.lint()
    if options.json:
        print_json(lint.to_dict())
    else:
        with printed_page() as page:
            draw_lint(page, lint)
    return 0 if lint.passed else 1
