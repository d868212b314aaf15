"""`shapewise diff`."""

from __future__ import annotations

import argparse

import shapewise
from shapewise.cli.options import ANY_MODEL
from shapewise.cli.output import print_json, printed_page
from shapewise.cli.plot import add_plot_option, check_plot, write_plot
from shapewise.cli.roles import analysed
from shapewise.cli.training import add_training_options, training_from
from shapewise.errors import UndecidedError


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s BEFORE AFTER [options]"
    parser.add_argument("before", metavar="BEFORE", help=f"the model to compare with: {ANY_MODEL}")
    parser.add_argument("after", metavar="AFTER", help="the changed model")
    parser.add_argument(
        "--fail-above",
        action="append",
        default=[],
        metavar="PERCENT",
        help="exit with 1 if callers break or a figure grows by more than this: 5%%, or flops=5%%,peak_memory=10%%",
    )
    parser.add_argument(
        "--ignore-interface", action="store_true", help="let --fail-above pass a change that breaks callers"
    )
    parser.add_argument("--all", action="store_true", help="show every changed tensor, requirement and operator")
    add_plot_option(parser, "FLOPs by operator and the totals, before and after")
    add_training_options(parser)


def run(options: argparse.Namespace) -> int:
    from shapewise.cli.sizes import typed_inputs, typed_sizes
    from shapewise.render.diff import draw_diff
    from shapewise.results.diff.gate import why_undecided
    from shapewise.results.diff.sizes import input_names, shared_symbols

    check_plot(options, options.before, options.after)
    has_settings = training_from(options) or options.role
    models = (analysed(each, options) if has_settings else each for each in (options.before, options.after))
    diff = shapewise.diff(*models, fail_above=options.fail_above, ignore_interface=options.ignore_interface)
    pair = diff.inner
    diff = diff.narrowed(typed_sizes(options, shared_symbols(pair)), typed_inputs(options, input_names(pair)))
    if options.plot:
        write_plot(options, shapewise.plot(diff), pair.before.general, pair.after.general)
    if options.json:
        print_json(diff.to_dict())
    else:
        with printed_page(uncut_in_pipe=options.all) as page:
            draw_diff(page, diff, every_row=options.all)
    if diff.passed is None:
        raise UndecidedError(why_undecided(diff.limits, diff.breaks if diff.guards_interface else ()))
    return 0 if diff.passed else 1
