"""What `reshape` and `lint --fix` do with their result."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING

from shapewise.cli.output import note, print_json, printed_page
from shapewise.cli.verifying import add_verify_options

if TYPE_CHECKING:
    from shapewise.api.optimizing import Optimized


def add_output_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--output", metavar="FILE", help="the file to write; if omitted, only print the report")
    add_verify_options(parser)
    for option, effect in (("--keep", "stays as it is"), ("--follow", "changes with the size")):
        about = f"settle a doubt: the constant in this node {effect} ('all' for every node)"
        parser.add_argument(option, action="append", default=[], metavar="NODE", help=about)
    parser.add_argument("--all", action="store_true", help="list every rewritten constant, input and output")


def report_and_save(result: Optimized, options: argparse.Namespace) -> int:
    from shapewise.render.lint import draw_reshaping

    with printed_page() as page:  # fail before any file is written
        document = result.to_dict() if options.json else None
        if document is None and result.reshaping:
            draw_reshaping(page, result.inner, result.reshaping, in_full=options.all)
        if options.output:
            result.save(options.output)
    if missing := result.inner.source.missing_files():
        note(f"warning: the weights' file is missing ({', '.join(missing)}): the copy needs it beside it to run")
    if document:
        print_json({**document, "output": options.output})
    else:
        note(f"wrote {options.output}" if options.output else "wrote nothing: name a file with -o")
    return 0
