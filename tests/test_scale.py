"""Large and long graphs, many models and several threads."""

import gc
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from onnx import TensorProto, helper

import shapewise as sw

from support.cli import DECODER
from support.models import model

OPTIONAL_PACKAGES = {"torch", "onnxruntime", "sympy", "onnx_ir", "matplotlib", "huggingface_hub"}


def test_a_chain_of_100_000_nodes():
    nodes = [helper.make_node("Neg" if at % 2 else "Relu", [f"t{at}"], [f"t{at + 1}"]) for at in range(100_000)]
    ends = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, ["N"])] for name in ("t0", "t100000")]
    analysis = sw.analyze(helper.make_model(helper.make_graph(nodes[::-1], "chain", *ends)))
    assert (analysis.flops, analysis.peak_memory) == (sw.Dim("100000*N"), sw.Dim("8*N"))
    assert analysis.at(N=16).plan().size == 128


def test_200_strided_convolutions():
    layers = " ".join(f"t{at + 1} = Conv<strides = [2, 2], pads = [1, 1, 1, 1]>(t{at}, w)" for at in range(200))
    proto = model(f"(float[1,1,H,W] t0, float[1,1,3,3] w) => (t200) {{ {layers} }}")
    analysis = sw.analyze(proto)
    assert str(analysis.shape("t200")[2]) == f"(H+{2**200 - 1})//{2**200}"
    assert analysis.at(H=4, W=4).macs == 9 * (4 + 199)
    assert analysis.at(H=4, W=4).peak_memory == 4 * (16 + 9 + 4 + 1)
    assert len(sw.optimize(proto).model.graph.node) == 200


def test_a_process_stops_growing():
    def objects_after(first, last):
        for at in range(first, last):
            text = f"(float[a{at},b{at}] x) => (y) {{ t = Transpose(x) m = MatMul(x, t) y = Concat<axis = 1>(m, x) }}"
            assert sw.analyze(model(text)).peak_memory != 0
        gc.collect()
        return sum(isinstance(each, sw.Dim) for each in gc.get_objects())

    assert objects_after(0, 600) * 1.02 >= objects_after(600, 1200)


def test_threads_do_not_disturb_each_other():
    def figures(seq):
        analysis = sw.analyze(DECODER).at(past=f"{seq}*seq")
        return analysis.macs, analysis.peak_memory, analysis.requirements

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            together = list(pool.map(figures, [*range(1, 7)] * 2))
    finally:
        sys.setswitchinterval(interval)
    assert together == [*map(figures, range(1, 7))] * 2


def test_an_analysis_imports_no_optional_package():
    code = f"import sys, shapewise; shapewise.analyze({str(DECODER)!r}).peak_memory; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert OPTIONAL_PACKAGES.isdisjoint(loaded)


def test_no_folder_of_tests_passes_for_an_optional_package():
    """They are on the path, so one would stand in for an absent package, whose tests would then not skip."""
    assert OPTIONAL_PACKAGES.isdisjoint(path.parent.name for path in Path(__file__).parent.glob("*/*.py"))
