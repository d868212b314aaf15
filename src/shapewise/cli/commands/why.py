"""`shapewise why`."""

from __future__ import annotations

import argparse
import re

from shapewise.cli.options import add_model
from shapewise.cli.output import print_json, printed_page
from shapewise.cli.roles import analysed
from shapewise.cli.training import add_training_options


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL TENSOR[:AXIS] [options]"
    add_model(parser)
    about = "a tensor's axis (logits:1), an unknown (nonzero1), a requirement, or a symbol for its requirements"
    parser.add_argument("subject", metavar="TENSOR[:AXIS]", help=about)
    parser.add_argument("--all", action="store_true", help="list every step of a long chain")
    add_training_options(parser)


def run(options: argparse.Namespace) -> int:
    from shapewise.cli.sizes import at_given_sizes
    from shapewise.render.why import draw_why

    analysis = at_given_sizes(analysed(options.model, options), options)
    # TensorFlow's tensors end in :0 themselves.
    found = (
        None if options.subject in analysis.inner.trace.facts else re.fullmatch(r"(.+):\s*(-?\d{1,4})", options.subject)
    )
    why = analysis.why(found[1], int(found[2])) if found else analysis.why(options.subject)
    if options.json:
        print_json(why.to_dict())
    else:
        with printed_page(uncut_in_pipe=options.all) as page:
            draw_why(page, why, every_row=options.all)
    return 0
