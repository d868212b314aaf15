"""A chart as the bytes of a picture file. matplotlib is not imported here."""

from __future__ import annotations

import io
import os
from typing import TYPE_CHECKING

from shapewise.errors import UsageError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FORMATS = {".png": "png", ".svg": "svg"}
_DOTS_PER_INCH = 150


def picture_format(path: str | os.PathLike[str]) -> str:
    if (found := _FORMATS.get(os.path.splitext(path)[1].lower())) is None:
        raise UsageError(f"--plot needs a file that ends in .png or .svg, not {os.fspath(path)!r}")
    return found


def picture(figure: Figure, path: str | os.PathLike[str]) -> bytes:
    data = io.BytesIO()
    figure.savefig(data, format=picture_format(path), dpi=_DOTS_PER_INCH, metadata={"Date": None})
    return data.getvalue()
