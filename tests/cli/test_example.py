import runpy

import numpy as np
import onnx
import pytest

from support.cli import DECODER, run_json


@pytest.mark.parametrize("name", ["decoder", "upscaler"])
def test_the_script_makes_the_committed_model(name):
    made = runpy.run_path(str(DECODER.with_name(f"make_{name}.py")))[name]()
    onnx.checker.check_model(made, full_check=True)
    assert made == onnx.load(DECODER.with_stem(name))


def test_decoding_with_the_cache_matches_one_pass_and_our_shapes():
    session = pytest.importorskip("onnxruntime").InferenceSession(DECODER)
    names = [each.name for each in session.get_inputs()]
    ids, empty = np.arange(10).reshape(2, 5), [np.zeros((2, 4, 0, 8), np.float32)] * 4

    def decode(tokens, cache):
        return session.run(None, dict(zip(names, [tokens, *cache])))

    step = decode(ids[:, 3:], decode(ids[:, :3], empty)[1:])
    np.testing.assert_allclose(step[0], decode(ids, empty)[0][:, 3:], atol=1e-4)
    outputs = run_json(DECODER, "--at", "batch=2,seq=2,past=3")["outputs"]
    assert [output["shape"] for output in outputs] == [list(array.shape) for array in step]
