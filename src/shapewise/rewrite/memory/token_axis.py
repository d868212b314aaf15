"""The output and the axis that `--last-token` cuts."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

from shapewise.analysis import SizedModel
from shapewise.analysis.flow import Flow
from shapewise.analysis.roles.logits import scoring_outputs, token_axes
from shapewise.dims import Size
from shapewise.errors import UsageError, not_found


class Logits(NamedTuple):
    name: str
    axis: int  # of the tokens


def logits_of(model: SizedModel, choice: object) -> Logits:
    """`choice` is True, an output's name, or a name and an axis."""
    match choice:
        case (str(name), int(axis)):
            rank = len(_shape_of(model, name))
            if not -rank <= axis < rank:
                raise UsageError(f"{name!r} is {model.fact(name)!r}, so it has no axis {axis}")
            return Logits(name, axis % rank)
        case str(name):
            return _the_one_with_tokens(model, [name])
        case Collection():
            raise UsageError(f"last_token is True, an output's name, or a name and an axis, not {choice!r}")
    return _the_one_with_tokens(model, [model.roles.logits] if model.roles.logits else [])


def _shape_of(model: SizedModel, output: str) -> Sequence[Size]:
    if output not in model.trace.graph.outputs:
        raise not_found("output", output, model.trace.graph.outputs)
    if not any(output in node.outputs for node in model.trace.graph.nodes):
        raise UsageError(f"--last-token cannot cut {output!r}, which no node computes")
    if (shape := model.shape(output)) is None:
        raise UsageError(f"--last-token cannot cut {output!r}, which is not known to be a tensor of some rank")
    return shape


def _the_one_with_tokens(model: SizedModel, names: Sequence[str]) -> Logits:
    """Without `names`, any output that may hold scores is a candidate."""
    flow, roles = Flow(model.trace), model.roles
    if not (names := names or scoring_outputs(flow, {*roles.cache.values(), *model.source.roles})):
        raise UsageError("--last-token needs a float output with axes for tokens and classes, and this model has none")
    for name in names:
        _shape_of(model, name)
    if names == [roles.logits] and roles.token_axis is not None:
        return Logits(names[0], roles.token_axis)
    axes = {name: token_axes(flow, name, roles.symbols, model.source.roles) for name in names}
    with_tokens = [name for name in names if axes[name]]
    if len(with_tokens) > 1:
        raise UsageError(
            f"--last-token cuts one output, and {', '.join(with_tokens)} each have tokens: choose with"
            f" --last-token-of {with_tokens[0]}, or last_token={with_tokens[0]!r} in Python"
        )
    name = (with_tokens or names)[0]
    if len(axes[name]) == 1:
        return Logits(name, axes[name][0])
    if axes[name]:
        reason = f"axes {' and '.join(map(str, axes[name]))} both look like a sequence"
    else:
        reason = "no attention, recurrence or KV cache runs along one of its axes alone"
    raise UsageError(
        f"--last-token cannot tell where the tokens of {name!r} are, which is {model.fact(name)!r:.100}: {reason}."
        f" If one axis holds the tokens and nothing else, give it with --last-token-of {name}=AXIS,"
        f" or last_token=({name!r}, AXIS) in Python"
    )
