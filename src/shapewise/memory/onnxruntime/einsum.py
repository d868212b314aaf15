"""What Einsum allocates. It multiplies its operands from left to right, however large that makes a product."""

from __future__ import annotations

from shapewise.dims import Size, maximum, product
from shapewise.memory.onnxruntime.kernels import Kernel
from shapewise.ops.onnx.einsum import Axes, Label, labels_of


def einsum_buffers(kernel: Kernel) -> list[Size]:
    """Each operand and each product is transposed for the next multiplication, and the last one for the output."""
    y = kernel.outputs[0]
    if any(value.fact.dims is None for value in (*kernel.inputs, y)):
        return []
    left, arrow, right = kernel.attribute("equation").decode().replace(" ", "").partition("->")
    terms = [
        labels_of(term, len(x.dims) - len(term.replace(".", ""))) for term, x in zip(left.split(","), kernel.inputs)
    ]
    order = sorted(dict.fromkeys(label for term in terms for label in term), key=lambda label: isinstance(label, str))
    kept = {x for x in order if isinstance(x, int) or (x in right if arrow else left.count(x) == 1)}
    buffers: list[Size] = []
    result: Axes = {}
    for at, (term, operand) in enumerate(zip(terms, kernel.inputs)):
        needed = kept.union(*terms[at + 1 :])
        buffers += [operand.nbytes] * _copies(term, order)
        axes = dict(zip(term, operand.dims))
        if not axes.keys() <= needed | result.keys():  # what no other operand has is summed first
            buffers.append(y.width * product(axes[x] for x in axes if x in needed or x in result))
        result = {x: maximum(result.get(x, 0), axes.get(x, 0)) for x in result | axes if x in needed}
        if 0 < at < len(terms) - 1:
            buffers += [y.width * product(result.values())] * 2
    return [*buffers, y.nbytes, y.nbytes]


def _copies(term: list[Label], order: list[Label]) -> int:
    """Before that, a diagonal is taken, and the axes are put in the order in which the equation first names them."""
    has_diagonal = len(set(term)) < len(term)
    return 1 + has_diagonal + (term != [label for label in order if label in term])
