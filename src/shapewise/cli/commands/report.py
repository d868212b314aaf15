"""`shapewise report`."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING

import shapewise
from shapewise.cli.files import check_output, refuse_to_replace
from shapewise.cli.options import add_model
from shapewise.cli.output import note, print_json

if TYPE_CHECKING:
    from shapewise.analysis import Analysis


def add_options(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("-o", "--output", required=True, metavar="FILE", help="the .html file to write")


def run(options: argparse.Namespace) -> int:
    from shapewise.cli.sizes import at_given_sizes
    from shapewise.graph.atomic import write_atomically
    from shapewise.render.documents import summary_document
    from shapewise.render.report.page import report_page
    from shapewise.render.report.sizes import starting_sizes

    check_output(options.output, options.plugin)
    general = shapewise.analyze(options.model)
    refuse_to_replace(options.output, general._program.source.files())
    sized = at_given_sizes(general, options)
    adjustable = _with_what_is_held(general, sized, options)
    given = {name: n for name, n in sized._given.sizes.items() if isinstance(n, int) and name in adjustable._free}
    start = starting_sizes(adjustable, given)
    page = report_page(adjustable, start)
    document = summary_document(sized) if options.json else None  # what may fail comes before the writing
    with write_atomically(options.output) as file:
        file.write(page.encode())
    if document:
        print_json({**document, "output": options.output, "start": start})
    else:
        note(f"wrote {options.output}")
    return 0


def _with_what_is_held(general: Analysis, sized: Analysis, options: argparse.Namespace) -> Analysis:
    """Ties and inputs' values hold on the page. Plain sizes only say where its sliders start."""
    from shapewise.analysis.sizes import read_size
    from shapewise.cli.sizes import given_inputs, given_sizes

    sizes = given_sizes(general, options)
    ties = {name: text for name, text in sizes.items() if not isinstance(read_size(name, text, general._free), int)}
    inputs = {
        name: value
        for name, value in given_inputs(general, options).items()
        if name in sized._given.inputs or (isinstance(value, tuple) and not all(str(n).isdecimal() for n in value))
    }
    return general.at(ties).with_inputs(inputs)
