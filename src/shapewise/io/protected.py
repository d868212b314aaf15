"""The files of a model as it was read, which no output may replace."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path, PurePath

from shapewise.errors import UsageError
from shapewise.io.atomic import is_same_file, refuse_to_replace


@dataclass(frozen=True)
class ProtectedFiles:
    """`data` has the path that each data file is named by, whether or not we may open it.

    `missing` has the locations that led to no file. They may belong in any folder: a ModelProto has none.
    """

    model: Path | None = None
    data: tuple[Path, ...] = ()
    missing: tuple[str, ...] = ()

    def is_data_file(self, path: str | os.PathLike[str]) -> bool:
        """Whether the path leads to one of the data files, through symbolic and hard links too."""
        parts = PurePath(os.path.abspath(path)).parts
        tails = (PurePath(location).parts for location in self.missing)
        if any(parts[-len(tail) :] == tail for tail in tails):
            return True
        return any(is_same_file(path, file) for file in self.data)

    def check_model_output(self, output: str | os.PathLike[str]) -> None:
        """Refuse to write a model over a data file. It may replace the model that it was made from."""
        if self.is_data_file(output):
            raise UsageError(f"cannot write {os.fspath(output)}: it is the model's own data file: name another file")

    def check_output(self, output: str | os.PathLike[str]) -> None:
        """For anything but a model: a report, a plot or a plan."""
        refuse_to_replace(output, [self.model])
        self.check_model_output(output)
