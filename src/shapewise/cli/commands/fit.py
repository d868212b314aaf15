"""`shapewise fit`."""

from __future__ import annotations

import argparse

from shapewise.cli.options import add_budget_options, add_model
from shapewise.cli.output import print_json, printed_page
from shapewise.cli.roles import analysed
from shapewise.cli.training import add_training_options
from shapewise.cli.what_if import add_what_if_options, with_what_ifs


def add_options(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument(
        "--memory",
        metavar="AMOUNT",
        help="the budget: 8GiB, 8GB or 512m (default with --train: the memory of --device)",
    )
    parser.add_argument(
        "--device", metavar="DEVICE", help="with --train, the GPU: a preset (t4, a100, h100 ...) or cuda"
    )
    parser.add_argument(
        "--solve",
        metavar="SYMBOL",
        help="the symbol to maximise (default: the only free symbol; if none is free, say whether the model fits)",
    )
    add_budget_options(parser)
    add_what_if_options(parser)
    add_training_options(parser, also_for_inference=("--device", "--dtype"))


def run(options: argparse.Namespace) -> int:
    from shapewise.cli.sizes import at_given_sizes
    from shapewise.render.fit import draw_fit
    from shapewise.results.needs import memory_for

    limit = memory_for(options.memory, options.device, is_step=options.train is not None)
    analysis = with_what_ifs(at_given_sizes(analysed(options.model, options), options), options)
    fit = analysis.fit(
        limit, options.solve, headroom=options.headroom, weights=not options.no_weights, runtime=options.runtime
    )
    if options.json:
        print_json(fit.to_dict())
    else:
        with printed_page() as page:
            draw_fit(page, fit)
    return 0 if fit.fits else 1
