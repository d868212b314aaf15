"""The `local` lower bound beside onnxruntime's latency: python benchmarks/latency.py"""

import timeit
from functools import partial

import onnxruntime
from common import EVERYDAY, corpus, feeds_for, print_header, print_row, spelt

import shapewise as sw
from shapewise.cost.devices import measure_local

if __name__ == "__main__":
    corpus()
    device = measure_local()
    print(f"{device.flops_per_second / 1e9:.0f} GFLOP/s, {device.bytes_per_second / 1e9:.0f} GB/s\n")
    rates = f"{device.flops_per_second},{device.bytes_per_second}"  # "local" would measure again for each model
    print_header("Model", "Sizes", "Lower bound, ms", "Measured, ms", "Ratio")
    for name, sizes in EVERYDAY.items():
        model = corpus().load(name, weights=True)
        sized = sw.analyze(model).at(sizes)
        bound = sized.latency(rates).seconds
        run = partial(onnxruntime.InferenceSession(model.SerializeToString()).run, None, feeds_for(model, sized))
        measured = min(timeit.repeat(run, number=1, repeat=6))
        print_row(name, spelt(sizes), f"{1000 * bound:.0f}", f"{1000 * measured:.0f}", f"{measured / bound:.2f}")
