"""`shapewise cost`."""

from __future__ import annotations

import argparse

import shapewise
from shapewise.cli.options import add_device, add_model, positive
from shapewise.cli.output import print_json, printed_page
from shapewise.cli.plot import add_plot_option, check_plot, write_plot
from shapewise.errors import UsageError

_ROWS = 20
_GROUPS = {"op": "operator", "module": "module", "node": "node"}


def add_options(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    add_device(parser)
    parser.add_argument("--by", choices=_GROUPS, default="op", help="what a row stands for (default: op)")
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
        "--top", type=positive, metavar="N", help=f"rows to show before one for the rest (default: {_ROWS})"
    )
    rows.add_argument("--all", action="store_true", help="show every row; in a pipe, names are not cut either")
    parser.add_argument("--csv", action="store_true", help="print every row as CSV that is safe in a spreadsheet")
    add_plot_option(parser, "the rows as bars")


def run(options: argparse.Namespace) -> int:
    from shapewise.cli.sizes import at_given_sizes
    from shapewise.cost.devices import read_device
    from shapewise.render.breakdown import Breakdown
    from shapewise.render.documents import cost_document
    from shapewise.render.latency import LatencyView
    from shapewise.render.spreadsheet import cost_csv
    from shapewise.render.summary import draw_gaps, draw_title

    if options.depth and options.by != "module":
        raise UsageError("--depth goes with --by module")
    if options.csv and (options.json or options.device is not None):
        raise UsageError("--csv goes with neither --json nor --device")
    check_plot(options, options.model)
    device = None if options.device is None else read_device(options.device)
    analysis = at_given_sizes(shapewise.analyze(options.model), options)
    breakdown = Breakdown(analysis, options.by, options.sort, options.depth)
    latency = device and LatencyView(analysis, breakdown, device)
    top = None if options.all else options.top or _ROWS
    if options.plot:
        from shapewise.render.plots.cost import cost_plot

        write_plot(options, cost_plot(analysis, breakdown, _GROUPS[options.by], top), analysis)
    if options.csv:
        print(cost_csv(breakdown, options.top), end="")
        return 0
    if options.json:
        print_json(cost_document(analysis, breakdown, options.top) | (latency.document() if latency else {}))
        return 0
    depth = f", to depth {breakdown.depth}" if breakdown.depth else ""
    with printed_page(uncut_in_pipe=options.all) as page:
        draw_title(page, analysis)
        page.heading(f"Cost by {_GROUPS[options.by]}{depth}", f"ranked {breakdown.remark()}")
        breakdown.draw(page, [*breakdown.first(top), breakdown.total])
        if top and len(breakdown.rows) > top:
            page.paragraph(f"--all shows all {len(breakdown.rows):,} rows", "dim")
        if latency:
            latency.draw(page, top)
        draw_gaps(page, analysis)
    return 0
