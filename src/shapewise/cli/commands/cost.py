"""`shapewise cost`."""

from __future__ import annotations

import argparse

import shapewise
from shapewise.cli.options import add_device, add_model, positive
from shapewise.cli.output import print_json, printed_page
from shapewise.cli.plot import add_plot_option, check_plot, write_plot
from shapewise.cli.roles import analysed
from shapewise.cli.training import add_training_options, device_to_time, note_lack_of_time
from shapewise.cli.what_if import add_what_if_options, with_what_ifs
from shapewise.errors import UsageError

_ROWS = 20


def add_options(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    add_device(parser)
    parser.add_argument(
        "--by",
        choices=("op", "module", "node"),
        default="op",
        help="a row for each operator type, module or node (default: op)",
    )
    parser.add_argument(
        "--sort",
        choices=("flops", "macs", "traffic", "parameters", "weight_bytes"),
        default="flops",
        metavar="FIGURE",
        help="rank by %(choices)s (default: flops)",
    )
    parser.add_argument(
        "--depth",
        type=positive,
        metavar="N",
        help="levels of a module's path to keep (default: enough that no module holds over half of the total)",
    )
    rows = parser.add_mutually_exclusive_group()
    rows.add_argument(
        "--top", type=positive, metavar="N", help=f"show N rows, and sum the rest in one more (default: {_ROWS})"
    )
    rows.add_argument("--all", action="store_true", help="show every row; in a pipe, names are not cut either")
    parser.add_argument("--csv", action="store_true", help="print every row as CSV that is safe in a spreadsheet")
    add_plot_option(parser, "the rows as bars")
    add_what_if_options(parser)
    add_training_options(parser, also_for_inference=("--device", "--dtype"))


def run(options: argparse.Namespace) -> int:
    from shapewise.analysis import SizedModel
    from shapewise.analysis.branches import branches_of
    from shapewise.cli.sizes import at_given_sizes
    from shapewise.render.breakdown import draw_breakdown
    from shapewise.render.latency import draw_latency
    from shapewise.render.spreadsheet import cost_csv
    from shapewise.render.summary import draw_branch_title, draw_gaps, draw_title

    if options.depth and options.by != "module":
        raise UsageError("--depth goes with --by module")
    if options.csv and (options.json or (options.device is not None and options.train is None)):
        raise UsageError("--csv goes with neither --json nor --device")
    check_plot(options, options.model)
    analysis = with_what_ifs(at_given_sizes(analysed(options.model, options), options), options)
    breakdown = analysis.breakdown(options.by, sort=options.sort, depth=options.depth)
    device = None if options.csv else device_to_time(options, not analysis.symbols)
    latency = None if device is None else analysis.latency(device, options.by, depth=breakdown.depth)

    def rows_of(model: SizedModel) -> shapewise.Breakdown:
        return shapewise.Analysis(model).breakdown(options.by, sort=options.sort, depth=options.depth)

    top = None if options.all else options.top or _ROWS
    if options.plot:
        write_plot(options, shapewise.plot(breakdown, top=top), analysis.inner)
    if options.csv:
        print(cost_csv(breakdown, options.top), end="")
    elif options.json:
        print_json(breakdown.to_dict(options.top) | ({"latency_lower_bound": latency.to_dict()} if latency else {}))
    else:
        with printed_page(uncut_in_pipe=options.all) as page:
            draw_title(page, analysis.inner)
            draw_breakdown(page, breakdown, top)
            for branch in branches_of(analysis.inner):
                draw_branch_title(page, branch, analysis.inner)
                if branch.model:
                    draw_breakdown(page, rows_of(branch.model), top)
            if latency:
                draw_latency(page, latency, top)
            else:
                note_lack_of_time(page, options)
            draw_gaps(page, analysis.inner)
    return 0
