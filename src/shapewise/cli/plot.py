"""The --plot option. matplotlib is imported only where it is given."""

from __future__ import annotations

import argparse
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from shapewise.errors import UsageError, import_extra
from shapewise.io.atomic import refuse_to_replace, write_atomically
from shapewise.render.plots.files import picture, picture_format

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from shapewise.analysis import SizedModel


def add_plot_option(parser: argparse.ArgumentParser, about: str) -> None:
    parser.add_argument("--plot", metavar="FILE", help=f"also draw {about}, as .png or .svg")


def check_plot(options: argparse.Namespace, *models: str | None) -> None:
    """Refuse, before any work, a plot that could not be written. `models` are the files that it must not replace."""
    if options.plot is None:
        return
    target = Path(options.plot)
    picture_format(options.plot)
    if not os.path.isdir(target.parent):
        raise UsageError(f"cannot write {target}: the folder {target.parent} does not exist")
    refuse_to_replace(options.plot, (*models, *options.plugin))
    import_extra("matplotlib.figure", "plot")


@contextmanager
def pending_plot(options: argparse.Namespace, figure: Figure, *analyses: SizedModel) -> Iterator[None]:
    """The plot's file appears once the block ends without an error."""
    for analysis in analyses:
        analysis.source.protected_files().check_output(options.plot)
    data = picture(figure, options.plot)
    with write_atomically(options.plot) as stream:
        stream.write(data)
        yield


def write_plot(options: argparse.Namespace, figure: Figure, *analyses: SizedModel) -> None:
    with pending_plot(options, figure, *analyses):
        pass
