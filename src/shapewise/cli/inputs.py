"""`--inputs`: the user's own arrays, from files."""

from __future__ import annotations

import argparse
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

from shapewise.errors import UsageError


def add_inputs_option(parser: argparse.ArgumentParser, purpose: str) -> None:
    about = f"{purpose}: inputs.npz, or NAME=FILE.npy (may be repeated)"
    parser.add_argument("--inputs", action="append", default=[], metavar="FILE", help=about)


def with_files(
    typed: Mapping[str, object], files: Sequence[str], names: Collection[str], needed: Sequence[str]
) -> dict[str, object]:
    """The inputs that other options gave, and those of these files. `needed` are the `names` with no default."""
    inputs = dict(typed)
    for name, array in _arrays(files, names, needed):
        if inputs.setdefault(name, array) is not array:
            raise UsageError(f"input {name!r} is given twice")
    return inputs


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
