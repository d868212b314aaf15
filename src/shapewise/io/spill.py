"""Where large new weights wait until the model is written."""

from __future__ import annotations

import os
import tempfile
import weakref
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray
from onnx import helper

from shapewise.errors import LimitError
from shapewise.io.tensors import INLINE_BYTES, RAW_DATA
from shapewise.io.weights import SkippedWeights, new_token, stamp_of


class Spill:
    """A temporary file, since every later pass would copy weights that are in memory."""

    def __init__(self) -> None:
        handle, name = tempfile.mkstemp(prefix="shapewise-", suffix=".weights")
        os.close(handle)
        self._file, self._token = Path(name).resolve(), new_token()
        self._removal = weakref.finalize(self, self._file.unlink, missing_ok=True)

    def tensor_of(self, array: NDArray[Any]) -> ir.TensorProtocol:
        if array.nbytes <= INLINE_BYTES:
            return ir.tensor(array)
        try:
            with self._file.open("ab") as stream:
                offset = stream.tell()
                stream.write(np.ascontiguousarray(array).data)
        except OSError as error:
            raise LimitError(f"cannot write {self._file}: {error.strerror}. Set TMPDIR to a folder with room") from None
        dtype, shape = ir.DataType(helper.np_dtype_to_tensor_dtype(array.dtype)), ir.Shape(array.shape)
        return ir.ExternalTensor(self._token, offset, array.nbytes, dtype, shape=shape, name="weight")

    def finish(self) -> SkippedWeights:
        """The file lasts for as long as a Source holds this."""
        weights = SkippedWeights(self._file, stamp_of(self._file.stat()), self._token, {self._token: RAW_DATA})
        self._removal.detach()
        weakref.finalize(weights, self._file.unlink, missing_ok=True)
        return weights
