"""`shapewise diff`."""

from __future__ import annotations

import argparse

import shapewise
from shapewise.cli.output import print_json, printed_page
from shapewise.cli.plot import add_plot_option, check_plot, write_plot
from shapewise.errors import ShapeError, UndecidedError


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s BEFORE AFTER [options]"
    parser.add_argument("before", metavar="BEFORE", help="the model to compare with")
    parser.add_argument("after", metavar="AFTER", help="the changed model")
    parser.add_argument(
        "--fail-above",
        action="append",
        default=[],
        metavar="PERCENT",
        help="exit with 1 where a figure grows by more: 5%% for all, or flops=5%%,peak_memory=10%%",
    )
    parser.add_argument("--all", action="store_true", help="show every changed tensor, requirement and operator")
    add_plot_option(parser, "FLOPs by operator and the totals, before and after")


def run(options: argparse.Namespace) -> int:
    from shapewise.cli.paired_sizes import pair_at_given_sizes
    from shapewise.render.diff.gate import judge, outcome, read_limits, why_undecided
    from shapewise.render.diff.pairing import paired
    from shapewise.render.diff.view import DiffView

    limits = read_limits(options.fail_above)
    check_plot(options, options.before, options.after)
    pair = pair_at_given_sizes(paired(_analysed(options.before), _analysed(options.after)), options)
    verdicts = judge(pair, limits)
    view = DiffView(pair, verdicts, every_row=options.all)
    if options.plot:
        from shapewise.render.plots.comparison import comparison_plot

        figure = comparison_plot(pair, f"{pair.before.title} \N{RIGHTWARDS ARROW} {pair.after.title}")
        write_plot(options, figure, pair.before.general, pair.after.general)
    if options.json:
        print_json(view.document())
    else:
        with printed_page(uncut_in_pipe=options.all) as page:
            view.draw(page)
    if (passed := outcome(verdicts)) is None:
        raise UndecidedError(why_undecided(verdicts))
    return 0 if passed else 1


def _analysed(model: str) -> shapewise.Analysis:
    try:
        return shapewise.analyze(model)
    except ShapeError as error:
        raise ShapeError(f"{model}: {error}") from None
