"""`shapewise bench`."""

from __future__ import annotations

import argparse
import os
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import shapewise
from shapewise.cli.options import add_device
from shapewise.cli.output import print_json, printed_page
from shapewise.cli.roles import analysed
from shapewise.errors import ShapeError, UsageError, blamed_on


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s A [B] --at SIZES [options]"
    parser.add_argument("a", metavar="A", help="an .onnx or .onnxtxt file, or hf://owner/repo/path.onnx")
    # With nargs="?", argparse would not take it after an option.
    parser.add_argument("b", metavar="B", help="a second model, to run in turn on the same inputs").required = False
    parser.add_argument(
        "--inputs",
        action="append",
        default=[],
        metavar="FILE",
        help="your own inputs, which settle their sizes: inputs.npz, or NAME=FILE.npy (may be repeated)",
    )
    parser.add_argument("--padding", metavar="SHARE", help="pad so much of the made-up mask, in uneven rows: 0.5")
    parser.add_argument(
        "--seconds", type=float, default=10, metavar="N", help="how long to time; more is more precise (default: 10)"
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
    inputs = typed_inputs(options, names)
    for name, array in _arrays(options.inputs, names, models[0].inputs):
        if inputs.setdefault(name, array) is not array:
            raise UsageError(f"input {name!r} is given twice")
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


def _arrays(files: Sequence[str], names: Collection[str], needed: Sequence[str]) -> Iterator[tuple[str, object]]:
    """A bare .npy file is for the input that it is named after, or for the only one."""
    from shapewise.io.arrays import read_arrays

    for text in files:
        is_named = "=" in text and not os.path.exists(text)
        name, path = text.split("=", 1) if is_named else (Path(text).stem, text)
        arrays = read_arrays(path)
        if isinstance(arrays, dict):
            if is_named:
                raise UsageError(f"{path} names its own arrays: give --inputs {path}")
            yield from arrays.items()
        elif is_named or name in names:
            yield name, arrays
        elif len(needed) == 1:
            yield needed[0], arrays
        else:
            raise UsageError(f"say which input {path} is for: --inputs NAME={path}")
