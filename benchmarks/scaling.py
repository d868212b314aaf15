"""Time and memory at 7,000 and 70,000 nodes, and in a long-lived process: python benchmarks/scaling.py

growth.py does the same for the time of every command.
"""

import gc
import time
import tracemalloc
from concurrent.futures import ProcessPoolExecutor

import onnx.parser
from common import print_header, print_row

import shapewise as sw

LAYER = """
    shape{n} = Shape(x{n}) lead{n} = Slice(shape{n}, zero, two) target{n} = Concat<axis = 0>(lead{n}, heads)
    q{n} = MatMul(x{n}, w{n}) split{n} = Reshape(q{n}, target{n}) turned{n} = Transpose<perm = [0, 2, 1, 3]>(split{n})
    present{n} = Concat<axis = 2>(past{n}, turned{n}) keys{n} = Transpose<perm = [0, 1, 3, 2]>(present{n})
    scores{n} = MatMul(turned{n}, keys{n}) soft{n} = Softmax(scores{n}) mixed{n} = MatMul(soft{n}, present{n})
    back{n} = Transpose<perm = [0, 2, 1, 3]>(mixed{n}) joined{n} = Reshape(back{n}, shape{n})
    x{m} = Add(x{n}, joined{n})
"""
NODES_PER_LAYER = 14
TASKS = {
    "analysis": lambda model: sw.analyze(model).annotated(),
    "planning": lambda model: sw.analyze(model).at(batch=1, seq=16, past=16).plan(),
    "optimising": lambda model: sw.optimize(model).model,
}


def decoder(nodes, batch="batch"):
    """Layers with their own weights and caches, so that the live tensors grow with the graph."""
    layers = range(nodes // NODES_PER_LAYER)
    inputs = "".join(f", float[{batch},2,past,2] past{n}" for n in layers)
    outputs = "".join(f", present{n}" for n in layers)
    weights = "".join(f", float[4,4] w{n} = {{{n}{', 1' * 15}}}" for n in layers)
    body = "".join(LAYER.format(n=n, m=n + 1) for n in layers)
    return onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 18]>
        g (float[{batch},seq,4] x0 {inputs}) => (x{len(layers)} {outputs})
        <int64[1] zero = {{0}}, int64[1] two = {{2}}, int64[2] heads = {{2, 2}} {weights}> {{ {body} }}""")


def measure(task, nodes, traced):
    TASKS[task](decoder(NODES_PER_LAYER))  # the imports
    model = decoder(nodes)
    if traced:
        tracemalloc.start()
    start = time.process_time()
    TASKS[task](model)
    return tracemalloc.get_traced_memory()[1] if traced else time.process_time() - start


def retained_objects(models):
    """After each thousand analyses of models whose symbols all differ."""
    counts = []
    for at in range(1, models + 1):
        analysis = sw.analyze(decoder(2 * NODES_PER_LAYER, f"batch{at}"))
        analysis.annotated(), analysis.flops, analysis.peak_memory
        if at % 1000 == 0:
            gc.collect()
            counts.append(len(gc.get_objects()))
    return counts


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1) as fresh:
        return fresh.submit(function, *arguments).result()


if __name__ == "__main__":
    print_header("Task", "7,000 nodes, s", "70,000 nodes, s", "Time ratio", "Memory ratio")
    for task in TASKS:
        small, large = (min(in_new_process(measure, task, n, False) for _ in range(3)) for n in (7000, 70000))
        less, more = (in_new_process(measure, task, n, True) for n in (7000, 70000))
        print_row(task, f"{small:.2f}", f"{large:.2f}", f"{large / small:.1f}", f"{more / less:.1f}")
    print("\nLive objects after 1,000, 2,000 and 3,000 models:", *in_new_process(retained_objects, 3000))
