"""An embedding table that is stored twice."""

import numpy as np
import onnx
import pytest

from support.cli import run
from support.models import model

TABLE = np.random.default_rng(0).normal(size=(5000, 64)).astype(np.float32)


def summary(folder, head, *, external=False, keep_data=True):
    proto = model("(int64[n] ids) => (logits) { h = Gather(table, ids) logits = MatMul(h, head) }")
    proto.graph.initializer.extend(map(onnx.numpy_helper.from_array, (TABLE, head), ("table", "head")))
    onnx.save(proto, folder / "model.onnx", save_as_external_data=external, location="weights.bin")
    if not keep_data:
        (folder / "weights.bin").unlink()
    return " ".join(run(folder / "model.onnx").lines)


@pytest.mark.parametrize("external", [False, True])
def test_a_transposed_copy_is_told_from_a_matrix_of_its_own(tmp_path, external):
    said = summary(tmp_path, TABLE.T.copy(), external=external)
    assert "Parameters 640 k" in said and "table is stored twice" in said and "has 320 k parameters" in said
    assert "The model itself" not in summary(tmp_path, TABLE.reshape(64, 5000), external=external)


def test_without_the_weights_it_is_only_a_possibility(tmp_path):
    said = summary(tmp_path, TABLE.T.copy(), external=True, keep_data=False)
    assert "If it is a tied copy" in said and "stored twice" not in said
