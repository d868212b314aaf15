"""What the user asks of a verification."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from math import inf
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shapewise.analysis import SizedModel
from shapewise.errors import UsageError, import_extra
from shapewise.graph.dtypes import STRING


@dataclass(frozen=True)
class Terms:
    inputs: Mapping[str, object] = field(default_factory=dict)  # shapes or values, as for `with_inputs`
    tolerance: float | None = None

    @classmethod
    def read(cls, verify: object, tolerance: object) -> Terms | None:
        """From the arguments of a public call. None where nothing is to be verified."""
        if not isinstance(verify, bool | Mapping):
            raise UsageError(f"verify is True, False or a mapping of inputs, not {type(verify).__name__}")
        if verify is False:
            if tolerance is not None:
                raise UsageError("a tolerance goes with verify")
            return None
        import_extra("onnxruntime", "check")
        return cls({} if verify is True else verify, read_tolerance(tolerance))

    def narrowed(self, model: SizedModel) -> SizedModel:
        """Raises where the inputs do not suit the model. Of text, the analysis takes only the shape."""
        texts = {name: x.shape for name, x in self.arrays.items() if x.dtype.kind in "UO"}
        shapes = {name: shape for name, shape in texts.items() if name in model.inputs and model.dtype(name) == STRING}
        return model.with_inputs({**self.inputs, **shapes}) if self.inputs else model

    @property
    def arrays(self) -> dict[str, NDArray[Any]]:
        return {name: np.asarray(x) for name, x in self.inputs.items() if not isinstance(x, tuple | list)}


def read_tolerance(tolerance: object) -> float | None:
    if tolerance is None:
        return None
    if isinstance(tolerance, bool) or not isinstance(tolerance, Real) or not 0 <= float(tolerance) < inf:
        raise UsageError(f"a tolerance is a finite number from 0 up, such as 1e-3, and not {tolerance!r}")
    return float(tolerance)
