"""A diagram in Graphviz's DOT and in Mermaid."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from shapewise.render.drawing.diagram import Diagram, Group

MERMAID_EDGES, MERMAID_LETTERS = 500, 50_000  # what Mermaid draws unless it is configured for more

_MARK = "#d9661f"
_DOT_BOXES = {
    "node": "",
    "port": ', shape=ellipse, fillcolor="#e9ecef"',
    "weight": ", shape=note, fillcolor=white",
    "undefined": ", style=dashed",
}
_MERMAID_BOXES = {"node": ("[", "]"), "port": ("([", "])"), "weight": ("[(", ")]"), "undefined": ("{{", "}}")}
# Labels are read as HTML and as Markdown, so a sign stays only where it means nothing in either.
_MERMAID_SIGNS = re.compile(r"[^\w ,./\[\]=+-]|(?<![^\W_])[_+=-]|_(?![^\W_])|\.(?![^\W_])|(?<=www)\.|^ ", re.IGNORECASE)
# Math, line breaks and icons are found after character codes are read, so an invisible joiner splits their marks.
_MERMAID_MARKS = re.compile(r"(?<=\$)(?=\$)|(?<=\\)(?=n)|(?<=:)(?=fa-)")


def dot(diagram: Diagram) -> str:
    lines = [
        'graph [fontname="Helvetica", fontsize=10, color="#aab4c0", style=rounded, labeljust=l]',
        'node [fontname="Helvetica", fontsize=10, shape=box, style="rounded,filled", fillcolor="#e3eefa"]',
        'edge [fontname="Helvetica", fontsize=9, color="#5f6b7a"]',
        *_dot_group(diagram.root),
    ]
    for arrow in diagram.arrows:
        looks = ", style=dashed" * arrow.dashed + _dot_mark(arrow.marked)
        label = _dot_label([f" {line}" for line in arrow.lines])  # clear of the arrow
        lines.append(f"{arrow.source} -> {arrow.target} [label={label}{looks}]")
    return "\n".join(["digraph model {", *(f"  {line}" for line in lines), "}"])


def _dot_group(group: Group) -> Iterator[str]:
    for box in group.boxes:
        yield f"{box.key} [label={_dot_label(box.lines)}{_DOT_BOXES[box.kind]}{_dot_mark(box.marked)}]"
    for inner in group.groups:
        yield f"subgraph cluster_{inner.key} {{"
        yield from (f"  {line}" for line in (f"label={_dot_label([inner.title])}", *_dot_group(inner)))
        yield "}"


def _dot_mark(marked: bool) -> str:
    return f', color="{_MARK}", penwidth=2.5' if marked else ""


def _dot_label(lines: Sequence[str]) -> str:
    """Graphviz reads backslash escapes and HTML entities, even in a quoted string."""
    escaped = (line.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") for line in lines)
    return '"' + "\\n".join(escaped) + '"'


def mermaid(diagram: Diagram) -> str:
    lines = list(_mermaid_group(diagram.root))
    for arrow in diagram.arrows:
        line = "-.->" if arrow.dashed else "==>" if arrow.marked else "-->"
        label = f"|{_mermaid_label(arrow.lines)}|" if arrow.lines else ""
        lines.append(f"{arrow.source} {line}{label} {arrow.target}")
    return "\n".join(["flowchart TD", *(f"  {line}" for line in lines)])


def _mermaid_group(group: Group) -> Iterator[str]:
    for box in group.boxes:
        opening, closing = _MERMAID_BOXES[box.kind]
        yield f"{box.key}{opening}{_mermaid_label(box.lines)}{closing}"
        if box.marked:
            yield f"style {box.key} stroke:{_MARK},stroke-width:3px"
    for inner in group.groups:
        yield f"subgraph {inner.key} [{_mermaid_label([inner.title])}]"
        yield from (f"  {line}" for line in _mermaid_group(inner))
        yield "end"


def _mermaid_label(lines: Sequence[str]) -> str:
    split = (_MERMAID_MARKS.sub("\N{WORD JOINER}", line) for line in lines)
    escaped = (_MERMAID_SIGNS.sub(lambda sign: f"#{ord(sign[0])};", line) for line in split)
    # Mermaid takes any line with `direction TB` in it for that statement.
    return '"' + ("<br>".join(escaped).replace("direction ", "direction#32;") or " ") + '"'
