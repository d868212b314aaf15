"""The predicted peak beside the memory that onnxruntime takes. Linux only: python benchmarks/peak_memory.py"""

import ctypes
from concurrent.futures import ProcessPoolExecutor

import onnxruntime
from common import EVERYDAY, corpus, feeds_for, print_header, print_row, reset_high_water, resident, spelt

import shapewise as sw

MIB = 2**20
M_MMAP_THRESHOLD = -3


def measure(name):
    """The rise of the process's high-water mark during one run, plus the inputs, which exist before it."""
    libc = ctypes.CDLL(None)
    libc.mallopt(M_MMAP_THRESHOLD, 16384)  # a freed tensor then goes back to the system at once
    model = corpus().load(name, weights=True)
    sized = sw.analyze(model).at(EVERYDAY[name])
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_cpu_mem_arena = options.enable_mem_pattern = options.enable_mem_reuse = False
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    feeds = feeds_for(model, sized)
    session.run(None, feeds)
    libc.malloc_trim(0)
    before = reset_high_water()
    session.run(None, feeds)
    return sized.peak_memory, resident("VmHWM") - before + sum(array.nbytes for array in feeds.values())


if __name__ == "__main__":
    corpus()
    print_header("Model", "Sizes", "Predicted, MiB", "Measured, MiB", "Ratio")
    for name, sizes in EVERYDAY.items():
        with ProcessPoolExecutor(1) as fresh:
            predicted, measured = fresh.submit(measure, name).result()
        print_row(name, spelt(sizes), f"{predicted / MIB:.1f}", f"{measured / MIB:.1f}", f"{measured / predicted:.2f}")
