"""A model as a listing or a drawing."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from itertools import chain
from typing import Any

from google.protobuf.message import Message
from onnx import (
    ModelProto,
)

from shapewise.analysis import Gap, SizedModel
from shapewise.analysis.loading import load_any
from shapewise.analysis.metadata import write_metadata, write_tags
from shapewise.api.analysis import Analysis, analyze
from shapewise.errors import UsageError, not_found
from shapewise.render.drawing.diagram import Diagram
from shapewise.render.drawing.languages import dot, mermaid
from shapewise.render.listing import Layers
from shapewise.render.listing_document import listing_document, tensor_names
from shapewise.results.documents import document


class Listing:
    """`str` gives it with a line for each node."""

    def __init__(self, proto: ModelProto, layers: Layers, gaps: Sequence[Gap] | None = None) -> None:
        self.proto, self.layers, self.gaps = proto, layers, gaps  # no gaps are known unless it was analysed

    def __str__(self) -> str:
        return self.layers.text(self.proto)

    def to_dict(self) -> dict[str, Any]:
        return document({**listing_document(self.proto, self.layers), "gaps": self.gaps})

    def to_dot(self) -> str:
        """A drawing for Graphviz."""
        return dot(Diagram(self.proto, self.layers))

    def to_mermaid(self) -> str:
        return mermaid(Diagram(self.proto, self.layers))


def listing(
    model: object,
    *,
    shapes: bool = False,
    tags: bool = False,
    reuse: bool = False,
    release: bool = False,
    attributes: bool = False,
    highlight: str | Collection[str] = (),
) -> Listing:
    """The graph of a model or an Analysis. Without `shapes`, `reuse` and `release` it need not be analysable."""
    if isinstance(model, Analysis) or shapes or reuse or release:
        analysis = analyze(model).inner
        proto, gaps = _annotated_copy(analysis, shapes=shapes, reuse=reuse or release), analysis.gaps
    else:
        proto, gaps = ModelProto(), None
        proto.CopyFrom(load_any(model).proto)
    if tags:
        write_tags(proto.graph)
    if marked := [highlight] if isinstance(highlight, str) else list(highlight):
        names = dict.fromkeys(chain(tensor_names(proto.graph), *map(tensor_names, proto.functions)))
        if absent := [name for name in marked if name not in names]:
            raise not_found("tensor", absent[0], names)
    return Listing(proto, Layers(attributes, marked, shapes, tags, reuse, release), gaps)


def pretty_onnx(
    onx: object,
    with_attributes: bool = False,
    highlight: str | Collection[str] | None = None,
    shape_inference: bool = False,
    include_node_tags: bool = False,
    include_inplace: bool = False,
    include_release: bool = False,
) -> str:
    """The listing of a model's file, or of a model, graph, function, node, value info, tensor or attribute.

    `highlight` names tensors to set between `**`. `shape_inference` works out each tensor's shape, on a copy.
    The `include_` flags show what the nodes' metadata says: `Analysis.annotated` writes it.
    """
    if not isinstance(highlight, Collection | None):
        raise UsageError(f"highlight takes a tensor's name or several, not {type(highlight).__name__}")
    if shape_inference:
        if isinstance(onx, Message) and not isinstance(onx, ModelProto):
            raise UsageError(f"shape_inference needs a whole model, with its opsets, not a {type(onx).__name__}")
        onx = _annotated_copy(analyze(onx).inner, shapes=True, reuse=False)
    elif not isinstance(onx, Message):
        onx = load_any(onx).proto
    names = [highlight] if isinstance(highlight, str) else highlight or ()
    listing = Layers(with_attributes, names, shape_inference, include_node_tags, include_inplace, include_release)
    return listing.text(onx)


def _annotated_copy(analysis: SizedModel, *, shapes: bool, reuse: bool) -> ModelProto:
    """The model with what a listing is to show of the analysis. Weights that are in a file stay there."""
    model = ModelProto()
    model.CopyFrom(analysis.source.proto)
    if shapes:
        analysis.annotate_in_place(model.graph)
    write_metadata(model.graph, analysis.derivation, analysis.figure, tags=False, reuse=reuse, cost=False)
    return model
