"""The steps before and after a trace that would lose what broadcasting leaves open."""

from __future__ import annotations

from typing import Any

import sympy
import torch
from torch._dispatch.python import enable_python_dispatcher
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges

from shapewise.torch.patches.sizes import is_broadcast
from shapewise.torch.patches.switch import Function


def make_fake_inputs(original: Function, *args: Any, **kwargs: Any) -> Any:
    """Axes that share a named `Dim` share a symbol from the start.

    torch gives each its own, and counts on broadcasting to merge them.
    """
    result = original(*args, **kwargs)
    shape_env, equalities = result[0].shape_env, result[3]
    symbols = shape_env.source_to_var
    ties = [(symbols.get(one.name), symbols.get(other.name)) for one, other in equalities.source_pairs]
    first_with_formula: dict[Any, Any] = {}
    for source, root, formula in equalities.derived_equalities:
        own = symbols.get(source.name)
        if isinstance(root, sympy.Symbol):  # `2*n`, where no axis is `n` itself
            ties.append((own, first_with_formula.setdefault(formula(root), own)))
        elif root.name in symbols:
            ties.append((own, formula(symbols[root.name])))
    for one, other in ties:
        # Example sizes that break a tie are left for torch to report.
        if one is not None and other is not None and sympy.Eq(one, other).xreplace(shape_env.backed_var_to_val):
            shape_env.evaluate_expr(sympy.Eq(one, other))
    return result


def evaluate(original: Function, shape_env: Any, node: Any, *args: Any, **kwargs: Any) -> Any:
    """A test such as `if length > 1` leaves no guard where the example is 2 or more, just as without the patches.

    Otherwise letting sizes be 1 would make such a model refuse a length of 1, which it accepts outside the context.
    """
    if node.pytype is bool and not free_unbacked_symbols(node.expr):
        examples, several = shape_env.backed_var_to_val, ValueRanges(2, int_oo)
        ranges = {symbol: shape_env.var_to_range.get(symbol) for symbol in node.expr.free_symbols}
        if all(known is not None and known.is_int for known in ranges.values()):
            usual = tuple(
                (symbol, known & several if examples.get(symbol, 0) >= 2 else known) for symbol, known in ranges.items()
            )
            answer = shape_env._maybe_evaluate_static(node.expr, var_to_range=usual)
            if answer is not None:
                return answer
    return original(shape_env, node, *args, **kwargs)


def insert_runtime_asserts(original: Function, module: Any, *args: Any, **kwargs: Any) -> Any:
    """The size of a broadcast result is still read from that tensor.

    This pass of torch would compute it from the inputs as `max(p, q)`, which is wrong for 0 against 1. It passes
    over a node that has no value.
    """
    reads = module.graph.find_nodes(op="call_function", target=torch.ops.aten.sym_size.int)
    hidden = {node: node.meta.pop("val") for node in reads if is_broadcast(node.meta.get("val"))}
    try:
        return original(module, *args, **kwargs)
    finally:
        for node, value in hidden.items():
            node.meta["val"] = value


def propagate(original: Function, *args: Any) -> Any:
    """`FakeTensorProp` uses the Python kernels of composite operators, as an export does."""
    with enable_python_dispatcher():
        return original(*args)
