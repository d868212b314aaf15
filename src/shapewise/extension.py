"""How users teach shapewise an operator of their own."""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import wraps
from numbers import Integral
from typing import Any, Literal, TypeAlias, get_args

from shapewise.dims import Dim
from shapewise.errors import ShapewiseError, UsageError
from shapewise.opkit import registry
from shapewise.opkit.op import Op
from shapewise.opkit.registry import Rule
from shapewise.opkit.stated_maps import MalformedMap
from shapewise.opkit.tensor import Fact, Tensor

__all__ = ["Op", "Tensor", "operator"]

CommonMap: TypeAlias = Literal["elementwise", "rowwise", "batch", "whole"]


def operator(
    op_type: str,
    *,
    domain: str = "",
    since: int = 1,
    flops: int | None = None,
    view: bool = False,
    inplace: bool | Collection[int] = False,
    random: bool = False,
    index_map: CommonMap | None = None,
) -> Callable[[Rule], Rule]:
    """Register the decorated function as the rule for an operator, from opset `since` of its domain on.

    The rule takes an `Op`, then the node's inputs, then its attributes as keyword-only parameters, and returns a
    `Tensor` for each output. `flops` is the arithmetic for each element of the first output. Without it, and
    without a call of `op.macs` or `op.flops`, the cost is unknown. `view` says that the first output shares the
    first input's buffer, `inplace` lists the inputs that it may overwrite, and `random` says that two runs on the
    same inputs may differ.

    `index_map` names a common way to read the inputs. For any other, the rule calls `op.link`, `op.link_all_but`
    and `op.slide`. An operator with neither is opaque: it is never tiled, and takes a batch one row at a time.
    """
    if not isinstance(op_type, str):
        raise UsageError('name the operator, as in @operator("MyOp", domain="my.domain")')
    if index_map is not None and index_map not in get_args(CommonMap):
        raise UsageError(f"index_map must be one of {', '.join(get_args(CommonMap))}, not {index_map!r}")

    def register(rule: Rule) -> Rule:
        @wraps(rule)
        def checked(op: Op, *inputs: Fact | None, **attributes: Any) -> list[Fact]:
            result = rule(op, *inputs, **attributes)
            outputs = list(result) if isinstance(result, list | tuple) else [result]
            if flops is None and not view:
                op.cost_is_unknown_unless_stated()
            outputs = [_checked(op_type, output) for output in outputs]
            try:
                op.check_map(index_map, outputs)
            except (MalformedMap, TypeError, AttributeError) as error:
                raise ShapewiseError(f"the index map of {op_type} does not fit node {op.name!r}: {error}") from None
            return outputs

        options: dict[str, Any] = {"flops": flops or 0, "view": view, "inplace": inplace, "random": random}
        registry.load_domain(domain)  # or a built-in rule would later replace this one
        registry.operator(op_type, domain=domain, since=since, index_map=index_map or "stated", **options)(checked)
        return rule

    return register


def _checked(op_type: str, output: object) -> Fact:
    if not isinstance(output, Fact):
        raise ShapewiseError(f"the rule for {op_type} must return Tensors, not {output!r:.80}")
    if isinstance(output, Tensor) and not all(isinstance(size, Integral | Dim) for size in output.dims or ()):
        raise ShapewiseError(f"the rule for {op_type} must give sizes that are ints or Dims, not {output.dims}")
    return output.map(lambda size: size if isinstance(size, Dim) else int(size))
