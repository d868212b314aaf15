"""What `--verify` makes of right results, and the smallest planted faults that it still refuses.

    python benchmarks/verification.py FOLDER [NAME ...]

Each model is quantised first, and then optimised for onnxruntime. A fault is planted in the middle of that result.
Needs the `bench` extra, torch and transformers, and downloads the models, which FOLDER keeps.
"""

import shutil
import sys
import time
from pathlib import Path

import numpy as np
import onnx
from common import print_header, print_row
from decoder import export_decoder
from huggingface_hub import hf_hub_download
from onnx import helper, numpy_helper
from shared_cache import SMOL

import shapewise as sw
from shapewise.io.source import load
from shapewise.runtime.terms import Terms
from shapewise.runtime.verification import Verifier

PUBLISHED = {
    "minilm": ("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
    "minilm-published-int8": ("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"),
    "piper": ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
    "kokoro": ("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"),
}
ACCURACY_LEVELS = {"int4": None, "int4a8": 4}  # at level 4, MatMulNBits rounds its activations to 8 bits
NAMES = [
    *(f"{model}{form}" for model in ("minilm", "smollm2") for form in ("", "_int8", "_int4", "_int4a8")),
    *list(PUBLISHED)[1:],
]
SIZES = 1e-1, 1e-2, 1e-3, 1e-4
PRODUCTS = "MatMulInteger", "MatMulNBits", "MatMul", "Gemm", "Conv"


def original(name, folder):
    if (path := folder / f"{name}.onnx").exists():
        return path
    base, _, form = name.partition("_")
    if name in PUBLISHED:
        shutil.copy(hf_hub_download(*PUBLISHED[name]), path)
    elif form == "int8":
        from onnxruntime.quantization import quantize_dynamic

        quantize_dynamic(original(base, folder), path)
    elif form:
        from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

        settings = {"block_size": 32, "is_symmetric": True, "accuracy_level": ACCURACY_LEVELS[form]}
        quantiser = MatMulNBitsQuantizer(onnx.load(original(base, folder)), **settings)
        quantiser.process()
        onnx.save(quantiser.model.model, path)
    else:
        from transformers import AutoModelForCausalLM

        export_decoder(AutoModelForCausalLM.from_pretrained(SMOL, dtype="float32", attn_implementation="eager"), path)
    return path


def middle_product(graph):
    """The middle one of the products with a stored weight, and the first float tensor that it leads to."""
    stored = {each.name for each in graph.initializer}
    nodes = [node for node in graph.node if node.op_type in PRODUCTS and node.input[1] in stored]
    node = last = nodes[len(nodes) // 2]
    if node.op_type == "MatMulInteger":
        last = next(each for each in graph.node if node.output[0] in each.input)
    return node, last


def scale_output(graph, factor):
    _, node = middle_product(graph)
    graph.initializer.append(numpy_helper.from_array(np.asarray(factor, np.float32), "fault"))
    graph.node.insert(list(graph.node).index(node) + 1, helper.make_node("Mul", ["sound", "fault"], node.output[:1]))
    node.output[0] = "sound"


def gain(graph, size):
    scale_output(graph, 1 + size)


def one_channel(graph, size):
    node, _ = middle_product(graph)
    dims = next(each.dims for each in graph.initializer if each.name == node.input[1])
    is_first = node.op_type in ("Conv", "MatMulNBits") or any(x.name == "transB" and x.i for x in node.attribute)
    factors = np.ones([dims[0], *[1] * (len(dims) - 2) * (node.op_type == "Conv")] if is_first else dims[-1])
    factors[len(factors) // 2] += size
    scale_output(graph, factors)


def epsilon(graph, size):
    """Of the middle normalisation that has it as an attribute."""
    found = [each for node in graph.node for each in node.attribute if each.name == "epsilon"]
    found[len(found) // 2].f += size


def mask_ignored(graph, _):
    if "attention_mask" not in [each.name for each in graph.input]:
        raise IndexError
    for node in graph.node:
        node.input[:] = ["fault" if name == "attention_mask" else name for name in node.input]
    graph.node.insert(0, helper.make_node("Shape", ["attention_mask"], ["its_shape"]))
    one = numpy_helper.from_array(np.ones(1, np.int64))
    graph.node.insert(1, helper.make_node("ConstantOfShape", ["its_shape"], ["fault"], value=one))


def refuses(judge, result, plant, size):
    faulty = load(result)
    plant(faulty.proto.graph, size)
    try:
        judge.verify(faulty)
    except (sw.VerificationError, sw.UsageError) as error:
        assert "broken" not in str(error) and "only the original runs" not in str(error), error
        return True
    return False


def smallest_refused(judge, result, plant):
    smallest = "missed"
    try:
        for size in SIZES[:1] if plant is mask_ignored else SIZES:
            if not refuses(judge, result, plant, size):
                break
            smallest = "refused" if plant is mask_ignored else f"{size:.0e}"
    except IndexError:  # it has no such node
        return ""
    return smallest


def row(name, folder):
    path, result = original(name, folder), folder / f"{name}.optimised.onnx"
    if not result.exists():
        sw.optimize(path, target="onnxruntime").save(result)
    start = time.perf_counter()
    judge = Verifier(sw.analyze(path).inner, {}, Terms())
    found = judge.verify(load(result))
    seconds = time.perf_counter() - start
    sharper = found.pinned_error or found.unrounded_error
    figures = [f"{each:.0e}" if each else "" for each in (found.error, found.noise, sharper)]
    faults = [smallest_refused(judge, result, plant) for plant in (gain, one_channel, epsilon, mask_ignored)]
    return [name, "in part" if found.limits else "verified", *figures, *faults, f"{seconds:.0f}"]


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir(parents=True, exist_ok=True)
    faults = "Gain", "One channel", "Epsilon", "Mask ignored"
    print_header("Model", "Verdict", "Error", "Noise", "Sharper error", *faults, "Seconds")
    for each in sys.argv[2:] or NAMES:
        print_row(*row(each, Path(sys.argv[1])))
