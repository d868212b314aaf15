"""`shapewise compare`."""

from __future__ import annotations

import argparse

import shapewise
from shapewise.cli.inputs import add_inputs_option, with_files
from shapewise.cli.output import print_json, printed_page
from shapewise.cli.roles import analysed
from shapewise.errors import ShapeError


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s A B [options]"
    parser.add_argument(
        "a",
        metavar="A",
        help="the reference: an .onnx or .onnxtxt file, hf://owner/repo/path.onnx,"
        " or a checkpoint: a folder with config.json, or hf://owner/repo",
    )
    parser.add_argument("b", metavar="B", help="the model that should give the same outputs")
    add_inputs_option(parser, "your own inputs, in place of made-up ones")
    parser.add_argument("--tolerance", type=float, metavar="ERROR", help="the relative error to allow, such as 1e-3")


def run(options: argparse.Namespace) -> int:
    from shapewise.cli.sizes import typed_inputs, typed_sizes
    from shapewise.render.compare import draw_compare

    models = [_read(path, options) for path in (options.a, options.b)]
    analyses = [each for each in models if not isinstance(each, str)] or [analysed(options.a, options)]
    symbols = {name: size for each in analyses for name, size in each.inner.nameable.every_name.items()}
    listed = dict.fromkeys(name for each in analyses for name in each.symbols)
    names = dict.fromkeys(name for each in analyses for name in each.inner.program.graph.inputs)
    result = shapewise.compare(
        *models,
        inputs=with_files(typed_inputs(options, names), options.inputs, names, analyses[0].inputs),
        at=typed_sizes(options, symbols, listed=listed),
        tolerance=options.tolerance,
    )
    if options.json:
        print_json(result.to_dict())
    else:
        with printed_page() as page:
            draw_compare(page, result)
    return 0 if result.passed else 1


def _read(path: str, options: argparse.Namespace) -> shapewise.Analysis | str:
    """The path itself for a checkpoint, or where the model runs at no size. The comparison then shows where."""
    from shapewise.analysis.loading import checkpoint_at

    if checkpoint_at(path, "export"):
        return path
    try:
        return analysed(path, options)
    except ShapeError:
        return path
