"""`shapewise memory`."""

from __future__ import annotations

import argparse

import shapewise
from shapewise.cli.files import check_output
from shapewise.cli.options import add_model, positive
from shapewise.cli.output import note, print_json, printed_page
from shapewise.cli.plot import add_plot_option, check_plot, write_plot
from shapewise.cli.roles import analysed
from shapewise.cli.training import add_training_options
from shapewise.cli.what_if import add_what_if_options, with_what_ifs
from shapewise.errors import UsageError

_ALIGNMENT = 64


def add_options(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument(
        "--plan", action="store_true", help="give every activation an offset in one buffer, the arena; needs all sizes"
    )
    parser.add_argument(
        "--alignment", type=positive, metavar="BYTES", help=f"align the plan's offsets to this (default: {_ALIGNMENT})"
    )
    parser.add_argument("--header", metavar="FILE", help="write the plan as a C header")
    parser.add_argument("--all", action="store_true", help="list every tensor, not only the largest")
    add_plot_option(parser, "memory over the run and, with --plan, the arena")
    parser.add_argument(
        "--runtime",
        choices=["onnxruntime"],
        type=str.lower,
        help="also estimate the memory of onnxruntime's CPU provider, with default options",
    )
    add_what_if_options(parser)
    add_training_options(parser, also_for_inference=("--dtype",))


def run(options: argparse.Namespace) -> int:
    from shapewise.cli.sizes import at_given_sizes
    from shapewise.render.memory import draw_memory

    plan = options.plan or options.header is not None
    if options.alignment and not plan:
        raise UsageError("--alignment goes with --plan")
    check_plot(options, options.model, options.header)
    analysis = with_what_ifs(at_given_sizes(analysed(options.model, options), options), options)
    use = analysis.memory(plan=plan, alignment=options.alignment or _ALIGNMENT, runtime=options.runtime)
    if use.plan and options.header is not None:
        check_output(options.header, options.plugin, "--header")
        use.plan.save_header(options.header)
        note(f"wrote {options.header}")
    if options.plot:
        write_plot(options, shapewise.plot(use), analysis.inner)
    if options.json:
        print_json(use.to_dict())
    else:
        with printed_page(uncut_in_pipe=options.all) as page:
            draw_memory(page, use, every_row=options.all)
    return 0
