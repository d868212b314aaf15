"""Files that appear whole or not at all."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from shapewise.errors import UsageError


@contextmanager
def write_atomically(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A binary file that takes the place of `path` once the block ends without an error.

    An existing file keeps its permissions. A link is replaced, and what it leads to is left alone.
    """
    target = Path(path)
    if "\0" in str(target):
        raise UsageError(f"cannot write {str(target)!r}: the name contains a NUL")
    try:
        if target.is_dir() or os.fspath(path).endswith(("/", os.sep)):
            raise UsageError(f"cannot write {target}: it is a directory, and a file name is needed")
        if not target.parent.is_dir():
            raise UsageError(f"cannot write {target}: the folder {target.parent} does not exist")
        if is_stream(target):
            with target.open("ab") as stream:
                yield stream
            return
        if target.exists() and not os.access(target, os.W_OK):  # a rename would replace a read-only file
            raise UsageError(f"cannot write {target}: Permission denied")
        with temporary_beside(target) as temporary:
            with temporary.open("xb") as stream:
                copy_permissions(target, temporary)
                yield stream
                flush_to_disk(stream)
            temporary.replace(target)
    except BrokenPipeError:  # the reader closed the pipe, which is not an error in the path
        raise
    except OSError as error:
        raise UsageError(f"cannot write {target}: {error.strerror or error}") from error


def copy_permissions(existing: Path, new: Path) -> None:
    if existing.exists():
        new.chmod(stat.S_IMODE(existing.stat().st_mode))


def is_stream(path: Path) -> bool:
    """Whether this is a pipe, a device or a name such as /dev/stdout, which a rename would destroy."""
    return path.exists() and (not path.is_file() or path.absolute().parent in (Path("/dev"), Path("/dev/fd")))


@contextmanager
def temporary_beside(target: Path) -> Iterator[Path]:
    """An unused name in the target's folder. Whatever has it when the block ends is removed."""
    temporary = target.with_name(f".shapewise-{os.urandom(8).hex()}.tmp")
    try:
        yield temporary
    finally:
        if temporary.exists():
            temporary.unlink()


def flush_to_disk(stream: BinaryIO) -> None:
    """Sync a file before its rename. Otherwise a crash could leave neither the old file nor the new."""
    stream.flush()
    os.fsync(stream.fileno())


def refuse_to_replace(output: str | os.PathLike[str], needed: Iterable[str | Path | None]) -> None:
    for file in filter(None, needed):
        if is_same_file(output, file):
            raise UsageError(f"cannot write {output}: it is {file}, which this command needs: name another file")


def is_same_file(first: str | os.PathLike[str], second: str | os.PathLike[str]) -> bool:
    try:
        return os.path.samefile(first, second)
    except OSError:  # one of them is yet to be written
        return "\0" not in f"{first}{second}" and os.path.realpath(first) == os.path.realpath(second)
    except ValueError:  # a NUL, which reading or writing reports
        return False
