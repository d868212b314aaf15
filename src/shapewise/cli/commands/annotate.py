"""`shapewise annotate`."""

from __future__ import annotations

import argparse

from shapewise.cli.files import check_output
from shapewise.cli.options import add_onnx_model
from shapewise.cli.output import note, print_json
from shapewise.cli.roles import analysed


def add_options(parser: argparse.ArgumentParser) -> None:
    add_onnx_model(parser)
    parser.add_argument("-o", "--output", required=True, metavar="FILE", help="the .onnx or .onnxtxt file to write")
    parser.add_argument("--tags", action="store_true", help="tag nodes and values as shape, axes or weight")
    parser.add_argument("--reuse", action="store_true", help="record which buffers each node reuses and frees")
    parser.add_argument("--cost", action="store_true", help="record each node's macs, flops and traffic")


def run(options: argparse.Namespace) -> int:
    from shapewise.cli.sizes import at_given_sizes
    from shapewise.units import counted

    check_output(options.output, options.plugin)
    analysis = at_given_sizes(analysed(options.model, options), options)
    missing = analysis.inner.source.missing_files()
    document = analysis.to_dict() if options.json else None  # fail before any file is written
    analysis.save(options.output, tags=options.tags, reuse=options.reuse, cost=options.cost)
    if missing:
        note(f"warning: the weights' file is missing ({', '.join(missing)}): the copy needs it beside it to run")
    if analysis.gaps:
        note(f"warning: {counted(len(analysis.gaps), 'node')} not understood: some shapes may be unknown")
    if document:
        print_json({**document, "output": options.output, "missing_files": missing})
    else:
        note(f"wrote {options.output}")
    return 0
