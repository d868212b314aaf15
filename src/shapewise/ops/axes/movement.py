"""Operators that move, pick or repeat elements."""

from __future__ import annotations

from collections.abc import Iterator

from shapewise.opkit.axes import NodeAxes, axes_of
from shapewise.opkit.indexing import Link


@axes_of("Transpose")
def transpose(node: NodeAxes) -> list[Link]:
    order = node.attribute("perm") or range(node.rank)[::-1]
    return [node.link(axis, {0: source}) for axis, source in enumerate(order)]


@axes_of("Concat")
def concat(node: NodeAxes) -> Iterator[Link]:
    return (link._replace(broadcasts=False) for link in node.all_but([node.attribute("axis")], None))


@axes_of("Split")
def split(node: NodeAxes) -> Iterator[Link]:
    return node.all_but([node.attribute("axis", 0)])


@axes_of("Slice")
def slice_(node: NodeAxes) -> Iterator[Link]:
    return node.all_but(node.ints("axes", 3) or range(len(node.input(1).elements)))


@axes_of("Pad")
def pad(node: NodeAxes) -> Iterator[Link]:
    axes, pads = node.ints("axes", 3) or range(node.rank), node.input(1).elements
    return node.all_but(axis for at, axis in enumerate(axes) if pads[at :: len(axes)] != (0, 0))


@axes_of("Gather")
def gather(node: NodeAxes) -> Iterator[Link]:
    first = node.attribute("axis", 0) % node.input(0).rank
    count = node.input(1).rank
    for axis in range(node.rank):
        if first <= axis < first + count:
            yield node.link(axis, {1: axis - first})
        else:
            yield node.link(axis, {0: axis if axis < first else axis - count + 1})


@axes_of("GatherBlockQuantized", domain="com.microsoft")
def quantised_gather(node: NodeAxes) -> list[Link]:
    first = node.attribute("gather_axis", 0) % node.input(0).rank
    return [node.link(first + axis, {1: axis}) for axis in range(node.input(1).rank)]


@axes_of("Expand", "Tile")
def repeat(node: NodeAxes) -> Iterator[Link]:
    counts = node.input(1).elements
    for link in node.all_but([]):
        place = link.outputs[0] - node.rank + len(counts)
        if place < 0 or counts[place] == 1:
            yield link
        elif counts[place] == node.output()[link.outputs[0]]:
            yield link._replace(stated=(1, place))


@axes_of("ConstantOfShape")
def constant_of_shape(node: NodeAxes) -> list[Link]:
    return [Link({}, {0: axis}, stated=(0, axis)) for axis in range(node.rank)]


@axes_of("Trilu")
def triangle(node: NodeAxes) -> Iterator[Link]:
    yield from node.all_but([-2, -1])
    yield node.aligned(node.rank - 2, [0])._replace(shifted=(1, 1))
    yield node.aligned(node.rank - 1, [0])._replace(shifted=(1, -1))


@axes_of("Resize")
def resize(node: NodeAxes) -> Iterator[Link]:
    """Samples and channels, where they are not resized."""
    is_plain = node.attribute("axes") is None and node.attribute("keep_aspect_ratio_policy", b"stretch") == b"stretch"
    if not is_plain or node.rank < 4 or node.attribute("coordinate_transformation_mode", b"").startswith(b"tf_"):
        return
    for axis in (0, 1):
        if 3 in node.given and node.input(3).size != 0:
            if node.input(3).elements[axis] == node.input(0).shape[axis]:
                yield node.link(axis, {0: axis})._replace(stated=(3, axis))
        elif node.input(2).elements[axis] == 1:
            yield node.link(axis, {0: axis})


@axes_of("GatherElements", "ScatterElements")
def by_element(node: NodeAxes) -> Iterator[Link]:
    for link in node.all_but([node.attribute("axis", 0)], None):
        if len({node.input(at).shape[axis] for at, axis in link.inputs.items()}) == 1:
            yield link._replace(broadcasts=False)


@axes_of("OneHot")
def one_hot(node: NodeAxes) -> list[Link]:
    new = node.attribute("axis", -1) % node.rank
    return [node.link(axis, {0: axis - (axis > new)}) for axis in range(node.rank) if axis != new]


@axes_of("GridSample")
def grid_sample(node: NodeAxes) -> list[Link]:
    return [node.link(0, {0: 0, 1: 0})]


@axes_of("EmbedLayerNormalization", domain="com.microsoft")
def embeddings(node: NodeAxes) -> list[Link]:
    return [node.link(0, dict.fromkeys((0, 1, 7, 8), 0))]
