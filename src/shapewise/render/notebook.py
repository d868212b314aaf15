"""An analysis as an HTML table, for notebooks."""

from __future__ import annotations

import html
from collections.abc import Sequence

from shapewise.analysis import SizedModel
from shapewise.cost.placeholders import known_part
from shapewise.dims import Size
from shapewise.results.documents import FINDINGS, SUMMED

_TOTALS = (*SUMMED, "peak_memory")
_IN_BYTES = ("traffic", "weight_bytes", "peak_memory")
_MOST_ROWS, _MOST_LETTERS = 8, 400
_CELL = 'style="text-align:left;vertical-align:top;overflow-wrap:anywhere"'
_NO_MATH = 'class="tex2jax_ignore mathjax_ignore"'  # a notebook would typeset what stands between two `$`


def html_table(analysis: SizedModel) -> str:
    sections = {
        "sizes": [(name, str(size)) for name, size in analysis.sizes.items()],
        "symbols": [("", ", ".join(analysis.symbols))] if analysis.symbols else [],
        "inputs": [(name, repr(analysis.fact(name))) for name in analysis.inputs],
        "outputs": [(name, repr(analysis.fact(name))) for name in analysis.outputs],
        "totals": [(key, _figure(getattr(analysis, key), key in _IN_BYTES)) for key in _TOTALS],
        **{key: [("", str(each)) for each in getattr(analysis, key)] for key in FINDINGS},
    }
    caption = f'<caption style="caption-side:top;text-align:left">{_text(analysis.source.name)}</caption>'
    return f"<table {_NO_MATH}>{caption}{''.join(_section(*each) for each in sections.items() if each[1])}</table>"


def _figure(size: Size, in_bytes: bool) -> str:
    known = known_part(size)
    text = f"{known:,}{' bytes' * in_bytes}" if isinstance(known, int) else str(known)
    return text if known == size else "unknown" if known == 0 else f"at least {text}"


def _section(title: str, rows: Sequence[tuple[str, str]]) -> str:
    if len(rows) > _MOST_ROWS + 1:
        rows = [*rows[:_MOST_ROWS], ("", f"and {len(rows) - _MOST_ROWS:,} more")]
    lines = [
        f"<td {_CELL}>{_text(name)}</td><td {_CELL}><code>{_text(value)}</code></td>"
        if name
        else f'<td colspan="2" {_CELL}>{_text(value)}</td>'
        for name, value in rows
    ]
    lines[0] = f'<th scope="rowgroup" rowspan="{len(rows)}" {_CELL}>{title}</th>{lines[0]}'
    return f"<tbody>{''.join(f'<tr>{line}</tr>' for line in lines)}</tbody>"


def _text(text: str) -> str:
    shown = text if text.isprintable() else repr(text)[1:-1]
    return html.escape(shown[:_MOST_LETTERS]) + ("..." if shown[_MOST_LETTERS:] else "")
