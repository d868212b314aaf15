"""A bounded folder of checked entries. Whatever goes wrong with it is a miss, and never an error."""

from __future__ import annotations

import hashlib
import os
import re
import stat
import time
import zlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from platformdirs import user_cache_path

from shapewise.io.atomic import temporary_beside

MOST_BYTES = 256 << 20
MOST_ENTRIES = 4096  # each write lists the folder
_ABANDONED_AFTER = 3600  # seconds, for the temporary file of a writer that was killed

_ENTRY = re.compile(r"[0-9a-f]{64}\.trace")
_TEMPORARY = re.compile(r"\.shapewise-[0-9a-f]{16}\.tmp")
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def user_store() -> Store | None:
    """None where there is no folder that this user alone can write."""
    try:
        folder = user_cache_path("shapewise", appauthor=False) / "traces"
        if not folder.is_absolute():  # the user has no home
            return None
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.stat()
    except (OSError, RuntimeError, ValueError):
        return None
    is_shared = os.name == "posix" and (status.st_uid != os.geteuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH))
    return None if is_shared else Store(folder)


@dataclass(frozen=True)
class Store:
    """A key is a SHA-256 in hexadecimal. An entry's file holds a checksum, and then its compressed content."""

    folder: Path

    def get(self, key: str) -> bytes | None:
        path = self._path(key)
        try:
            status = path.lstat()
            if not stat.S_ISREG(status.st_mode) or status.st_size > MOST_BYTES:
                return None
            stored = path.read_bytes()
        except OSError:
            return None
        checksum, packed = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
        if checksum != _checksum(key, packed):
            return None
        with suppress(OSError):
            os.utime(path)  # the time of its last use
        with suppress(zlib.error):
            return zlib.decompress(packed)
        return None

    def put(self, key: str, content: bytes) -> None:
        """The rename lets two processes write at once. Nothing is synced, since the checksum shows a torn file."""
        path, packed = self._path(key), zlib.compress(content, 1)
        with suppress(OSError):
            path.rmdir()  # an empty directory in its place
        with suppress(OSError), temporary_beside(path) as temporary:
            with open(temporary, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as stream:
                stream.write(_checksum(key, packed) + packed)
            temporary.replace(path)
        with suppress(OSError):
            self._trim()

    def _path(self, key: str) -> Path:
        return self.folder / f"{key}.trace"

    def _trim(self) -> None:
        """Delete the least recently used entries beyond the limits. A file with any other kind of name is not ours."""
        entries, abandoned = [], []
        for file in list(os.scandir(self.folder)):
            with suppress(OSError):  # another process may be trimming too
                status = file.stat(follow_symlinks=False)
                if _ENTRY.fullmatch(file.name) and stat.S_ISREG(status.st_mode):
                    entries.append((status.st_mtime_ns, status.st_size, file.path))
                elif _TEMPORARY.fullmatch(file.name) and time.time() - status.st_mtime > _ABANDONED_AFTER:
                    abandoned.append(file.path)
        total = 0
        for count, (_, size, path) in enumerate(sorted(entries, reverse=True), 1):
            total += size
            if total > MOST_BYTES or count > MOST_ENTRIES:
                abandoned.append(path)
        for path in abandoned:
            with suppress(OSError):
                os.unlink(path)


def _checksum(key: str, packed: bytes) -> bytes:
    """It covers the key, so a whole entry under another's name is damaged too."""
    return hashlib.sha256(key.encode() + packed).digest()
