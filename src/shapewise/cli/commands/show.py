"""`shapewise show`."""

from __future__ import annotations

import argparse
import os
import sys
from contextlib import suppress
from dataclasses import replace
from typing import Any

import shapewise
from shapewise.cli.options import add_model
from shapewise.cli.output import note, print_json
from shapewise.cli.roles import analysed
from shapewise.cli.training import add_training_options, training_from
from shapewise.errors import ModelError, ShapeError, ShapewiseError, UsageError
from shapewise.units import counted

_LAYERS = {
    "--shapes": "add each tensor's type and shape (any size option turns this on)",
    "--tags": "add whether each node computes a shape, axes or data",
    "--reuse": "add the input whose buffer each output reuses",
    "--release": "add the tensors that nothing reads after each node",
    "--attributes": "add each node's attributes",
}


def add_options(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    for flag, about in _LAYERS.items():
        parser.add_argument(flag, action="store_true", help=about)
    parser.add_argument(
        "--highlight", action="append", default=[], metavar="TENSOR", help="mark this tensor wherever it occurs"
    )
    parser.add_argument(
        "--format",
        choices=("text", "dot", "mermaid"),
        default="text",
        help="the listing (the default), or a drawing with shapes on its edges for Graphviz or Mermaid",
    )
    add_training_options(parser)


def run(options: argparse.Namespace) -> int:
    is_drawn = options.format != "text"
    if is_drawn and (options.json or options.reuse or options.release):
        raise UsageError(f"--format {options.format} goes with none of --json, --reuse and --release")
    wants_shapes = bool(options.shapes or options.at or options.input or options.value)
    layers = {name: getattr(options, name) for name in ("tags", "reuse", "release", "attributes", "highlight")}
    shapes = wants_shapes or is_drawn
    is_step = training_from(options) is not None
    try:
        model = _analysed(options) if shapes or options.reuse or options.release or is_step else options.model
    except (ModelError, ShapeError) as error:
        if isinstance(error, ShapeError) and error.node and wants_shapes and not (is_drawn or options.json):
            _list_up_to(error.node, options, layers)
        if wants_shapes or is_step or not is_drawn:
            raise
        listing = shapewise.listing(options.model, **layers)
        listing.layers = replace(listing.layers, shapes=True)
        note(f"warning: drawn with only the shapes that the file declares: {error}")
    else:
        listing = shapewise.listing(model, shapes=shapes, **layers)
    if options.json:
        print_json(listing.to_dict())
    elif is_drawn:
        print(listing.to_dot() if options.format == "dot" else _mermaid(listing))
    else:
        print(listing.layers.text(listing.proto, styled=sys.stdout.isatty() and not os.environ.get("NO_COLOR")))
    return 0


def _list_up_to(node: str, options: argparse.Namespace, layers: dict[str, Any]) -> None:
    """List the nodes before the one that fails. The error is printed after them."""
    from shapewise.analysis.prefix import before_node
    from shapewise.cli.sizes import at_given_sizes

    with suppress(ShapewiseError):
        if (start := before_node(analysed(options.model, options).inner, node)) is not None:
            listing = shapewise.listing(at_given_sizes(shapewise.Analysis(start), options), shapes=True, **layers)
            print(listing.layers.text(listing.proto, styled=False), flush=True)


def _mermaid(listing: shapewise.Listing) -> str:
    from shapewise.render.drawing.diagram import Diagram
    from shapewise.render.drawing.languages import MERMAID_EDGES, MERMAID_LETTERS

    text, edges = listing.to_mermaid(), len(Diagram(listing.proto, listing.layers).arrows)
    if edges > MERMAID_EDGES or len(text) > MERMAID_LETTERS:
        needs = f"maxEdges of {edges:,} and maxTextSize of {len(text):,}"
        note(f"warning: Mermaid needs a {needs} to draw this, which is past its defaults")
    return text


def _analysed(options: argparse.Namespace) -> shapewise.Analysis:
    from shapewise.cli.sizes import at_given_sizes

    analysis = at_given_sizes(analysed(options.model, options), options)
    if analysis.gaps:
        note(f"warning: {counted(len(analysis.gaps), 'node')} not understood: some shapes may be unknown")
    return analysis
