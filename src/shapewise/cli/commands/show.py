"""`shapewise show`."""

from __future__ import annotations

import argparse
import os
import sys
from itertools import chain
from typing import TYPE_CHECKING

import shapewise
from shapewise.cli.options import add_model
from shapewise.cli.output import note, print_json
from shapewise.errors import ModelError, ShapeError, UsageError

if TYPE_CHECKING:
    from onnx import ModelProto

    from shapewise.render.listing import Listing

_LAYERS = {
    "--shapes": "each tensor's type and shape (any size option turns this on)",
    "--tags": "whether each node makes a shape, axes or data",
    "--reuse": "the input whose buffer each output takes over",
    "--release": "the tensors that nothing reads after each node",
    "--attributes": "each node's attributes",
}


def add_options(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    for flag, about in _LAYERS.items():
        parser.add_argument(flag, action="store_true", help=about)
    parser.add_argument("--highlight", action="append", default=[], metavar="TENSOR", help="mark it wherever it occurs")
    parser.add_argument(
        "--format",
        choices=("text", "dot", "mermaid"),
        default="text",
        help="the listing (the default), or a drawing with shapes on its edges for Graphviz or Mermaid",
    )


def run(options: argparse.Namespace) -> int:
    from shapewise.analysis.loading import load_any
    from shapewise.analysis.metadata import write_tags
    from shapewise.analysis.sizes import not_found
    from shapewise.render.listing import Listing
    from shapewise.render.listing_document import listing_document, tensor_names

    is_drawn = options.format != "text"
    if is_drawn and (options.json or options.reuse or options.release):
        raise UsageError(f"--format {options.format} goes with none of --json, --reuse and --release")
    wants_shapes = bool(options.shapes or options.at or options.input or options.value)
    shapes = wants_shapes or is_drawn
    listing = Listing(options.attributes, options.highlight, shapes, options.tags, options.reuse, options.release)
    # A model that cannot be analysed can still be listed.
    analysed = shapes or listing.reuse or listing.release
    try:
        model = _analysed(options, listing) if analysed else load_any(options.model).proto
    except (ModelError, ShapeError) as error:
        if wants_shapes or not is_drawn:
            raise
        model = load_any(options.model).proto
        note(f"warning: drawn with only the shapes that the file declares: {error}")
    if listing.tags:
        write_tags(model.graph)
    if listing.highlight:
        names = dict.fromkeys(chain(tensor_names(model.graph), *map(tensor_names, model.functions)))
        for name in listing.highlight:
            if name not in names:
                raise not_found("tensor", name, names)
    if options.json:
        print_json(listing_document(model, listing))
    elif is_drawn:
        print(_drawing(model, listing, options.format))
    else:
        print(listing.text(model, styled=sys.stdout.isatty() and not os.environ.get("NO_COLOR")))
    return 0


def _drawing(model: ModelProto, listing: Listing, language: str) -> str:
    from shapewise.render.drawing.diagram import Diagram
    from shapewise.render.drawing.languages import MERMAID_EDGES, MERMAID_LETTERS, dot, mermaid

    diagram = Diagram(model, listing)
    if language == "dot":
        return dot(diagram)
    text = mermaid(diagram)
    if len(diagram.arrows) > MERMAID_EDGES or len(text) > MERMAID_LETTERS:
        needs = f"maxEdges of {len(diagram.arrows):,} and maxTextSize of {len(text):,}"
        note(f"warning: Mermaid needs a {needs} to draw this, which is past its defaults")
    return text


def _analysed(options: argparse.Namespace, listing: Listing) -> ModelProto:
    from shapewise.cli.sizes import at_given_sizes
    from shapewise.render.listing import annotated_copy
    from shapewise.render.units import counted

    analysis = at_given_sizes(shapewise.analyze(options.model), options)
    if analysis.gaps:
        note(f"warning: {counted(len(analysis.gaps), 'node')} not understood: some shapes may be unknown")
    return annotated_copy(analysis, shapes=listing.shapes, reuse=listing.reuse or listing.release)
