"""Where the quantised weights wait until the model is written."""

from __future__ import annotations

import secrets
import shutil
import tempfile
import weakref
from pathlib import Path
from typing import Any

import onnx_ir as ir
from numpy.typing import NDArray
from onnx import helper

from shapewise.errors import LimitError
from shapewise.io.weights import DataFolder


class Spill:
    """A temporary data file, since every later pass would copy weights that are in memory.

    It lasts for as long as a model names its folder.
    """

    def __init__(self) -> None:
        folder = DataFolder(Path(tempfile.mkdtemp(prefix="shapewise-")).resolve())
        weakref.finalize(folder, shutil.rmtree, folder.path, ignore_errors=True)
        self._file = folder.path / f"{secrets.token_hex(8)}.data"
        self.folders: dict[str | None, DataFolder] = {self._file.name: folder}

    def tensor_of(self, array: NDArray[Any]) -> ir.TensorProtocol:
        try:
            with self._file.open("ab") as stream:
                offset = stream.tell()
                stream.write(array.data)
        except OSError as error:
            raise LimitError(f"cannot write {self._file}: {error.strerror}. Set TMPDIR to a folder with room") from None
        dtype, shape = ir.DataType(helper.np_dtype_to_tensor_dtype(array.dtype)), ir.Shape(array.shape)
        return ir.ExternalTensor(self._file.name, offset, array.nbytes, dtype, shape=shape, name="weight")
