"""`shapewise bench`."""

from __future__ import annotations

import argparse

import shapewise
from shapewise.cli.inputs import add_inputs_option, with_files
from shapewise.cli.options import add_device
from shapewise.cli.output import print_json, printed_page
from shapewise.cli.roles import analysed
from shapewise.errors import ShapeError, blamed_on


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s A [B] --at SIZES [options]"
    parser.add_argument("a", metavar="A", help="an .onnx or .onnxtxt file, or hf://owner/repo/path.onnx")
    # With nargs="?", argparse would not take it after an option.
    parser.add_argument("b", metavar="B", help="a second model, to run in turn on the same inputs").required = False
    add_inputs_option(parser, "your own inputs, whose shapes set the sizes")
    parser.add_argument("--padding", metavar="SHARE", help="mark this share of the made-up mask as padding: 0.5")
    parser.add_argument(
        "--seconds",
        type=float,
        default=10,
        metavar="N",
        help="how long to measure; longer is more precise (default: 10)",
    )
    add_device(parser)


def run(options: argparse.Namespace) -> int:
    from shapewise.cli.sizes import typed_inputs, typed_sizes
    from shapewise.render.bench import draw_bench

    models = []
    for path in [options.a] if options.b is None else [options.a, options.b]:
        with blamed_on(path, ShapeError):
            models.append(analysed(path, options))
    symbols = {name: size for each in models for name, size in each.inner.nameable.every_name.items()}
    listed = dict.fromkeys(name for each in models for name in each.symbols)
    names = dict.fromkeys(name for each in models for name in each.inner.program.graph.inputs)
    inputs = with_files(typed_inputs(options, names), options.inputs, names, models[0].inputs)
    bench = shapewise.bench(
        *models,
        at=typed_sizes(options, symbols, listed=listed),
        inputs=inputs,
        padding=options.padding,
        device=options.device,
        seconds=options.seconds,
    )
    if options.json:
        print_json(bench.to_dict())
    else:
        with printed_page() as page:
            draw_bench(page, bench)
    return 0
