"""A size that depends on the data is named by its node's place, which rewriting changes. Give it its old name back."""

from __future__ import annotations

from collections.abc import Iterator

from shapewise.analysis import SizedModel, model_of
from shapewise.dims import Dim, Size, Substitution, symbols_of
from shapewise.infer.inputs import fresh_name
from shapewise.opkit.trace import Trace


def named_as(before: SizedModel, after: SizedModel) -> SizedModel:
    """`after`, in which an unknown has a name of `before` exactly where it is proved to be that size."""
    olds, news = ({str(each.symbol): each.symbol for each in side.trace.findings.unknowns} for side in (before, after))
    if not (olds and news):
        return after
    names = {name: str(old) for name, old in _matched(before.trace, after.trace, olds, news).items()}
    taken = {*olds, *news, *after.symbols}
    for name in (olds.keys() & news.keys()) - names.keys():
        names[name] = fresh_name(f"{name}_after", taken)
    if all(new == old for new, old in names.items()):
        return after
    made_up = {shown: name for name, shown in after.program.unknown_names.items()}  # it may be renamed already
    renamed = {made_up.get(shown, shown): name for shown, name in names.items()}
    return model_of(after.source, {**after.program.unknown_names, **renamed})


def _matched(before: Trace, after: Trace, olds: dict[str, Dim], news: dict[str, Dim]) -> dict[str, Dim]:
    """Where one axis is `rest+old` before and `rest+new` after, the two unknowns are equal."""
    found: dict[str, Dim] = {}
    for old_size, new_size in dict.fromkeys(_same_axes(before, after)):
        open_news = (symbols_of(new_size) & news.keys()) - found.keys()
        open_olds = (symbols_of(old_size) & olds.keys()) - set(map(str, found.values()))
        if len(open_news) == len(open_olds) == 1:
            name, old = min(open_news), olds[min(open_olds)]
            rest = new_size - news[name]
            if name not in symbols_of(rest) and Substitution(found)(rest) == old_size - old:
                found[name] = old
    return found


def _same_axes(before: Trace, after: Trace) -> Iterator[tuple[Size, Size]]:
    """The (before, after) sizes of each axis that both have. A tensor that kept its name is the same tensor."""
    steps = {name: step for node, step in zip(before.graph.nodes, before.steps) for name in node.outputs if name}
    for node, step in zip(after.graph.nodes, after.steps):
        shared = [name for name in node.outputs if name in steps]
        if shared and len(bodies := steps[shared[0]].bodies) == len(step.bodies):
            for old, new in zip(bodies, step.bodies):
                yield from _same_axes(old.trace, new.trace)
        for name in shared:
            yield from zip(before.facts[name].dims or (), after.facts[name].dims or ())
