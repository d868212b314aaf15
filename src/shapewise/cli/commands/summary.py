"""`shapewise MODEL`."""

from __future__ import annotations

import argparse

import shapewise
from shapewise.cli.options import add_model
from shapewise.cli.output import print_json, printed_page


def add_options(parser: argparse.ArgumentParser) -> None:
    add_model(parser)


def run(options: argparse.Namespace) -> int:
    from shapewise.cli.sizes import at_given_sizes
    from shapewise.render.documents import summary_document
    from shapewise.render.summary import draw_summary

    general = shapewise.analyze(options.model)
    analysis = at_given_sizes(general, options)
    if options.json:
        print_json(summary_document(analysis))
    else:
        with printed_page() as page:
            draw_summary(page, analysis, general)
    return 0
