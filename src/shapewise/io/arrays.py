"""Arrays from numpy's files. Nothing is unpickled, since that could run any code."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shapewise.errors import UsageError

_MAGIC = (b"\x93NUMPY", b"PK")


def read_arrays(path: str) -> NDArray[Any] | dict[str, NDArray[Any]]:
    """The array of a .npy file, or those of a .npz file by name."""
    try:
        with open(path, "rb") as stream:
            if not stream.read(len(_MAGIC[0])).startswith(_MAGIC):
                raise ValueError("it is no .npy or .npz file, and pickles are never read")
            stream.seek(0)
            loaded = np.load(stream, allow_pickle=False)
            if isinstance(loaded, np.ndarray):
                return loaded
            arrays = dict(loaded)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror or error}") from None
    except MemoryError:
        raise
    except Exception as error:  # a damaged header or archive raises many kinds
        is_pickled = "allow_pickle" in str(error)
        reason = "it holds Python objects, and pickles are never read" if is_pickled else error
        raise UsageError(f"cannot read {path}: {reason}") from None
    if not arrays or not all(isinstance(each, np.ndarray) for each in arrays.values()):
        raise UsageError(f"cannot read {path}: it is no archive of arrays, as numpy.savez writes")
    return arrays
