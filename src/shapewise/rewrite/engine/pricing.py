"""Whether a rewrite that trades one cost for another is worth it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import onnx_ir as ir

from shapewise.cost.widths import Widths
from shapewise.cost.work import figures_of
from shapewise.dims import Size, Substitution, at_least, ge, total
from shapewise.dims.expr.atoms import symbols_in
from shapewise.dims.expr.core import from_atom
from shapewise.errors import ShapeError
from shapewise.rewrite.engine.edit import Proposal, Refusal
from shapewise.rewrite.engine.nonempty import NonEmpty


class Pricing:
    def __init__(self, sizes: Mapping[str, Size]) -> None:
        self._sizes = Substitution(sizes)
        self._widths = Widths()

    def judge(self, proposal: Proposal, removed: Iterable[ir.Node]) -> None:
        """Refuse unless flops and traffic are proved no worse for sizes from 1 up, or are better at the given ones."""
        old, new = self._cost(proposal, removed), self._cost(proposal, proposal.nodes)
        saved = [before - after for before, after in zip(old, new)]
        nonempty = NonEmpty({name: from_atom(atom) for name, atom in symbols_in(saved).items()})
        gains = (ge(each, 0) for each in saved)
        if all(proposal.edit.holds(gain) or nonempty.decide(gain, proposal.scope.decide) for gain in gains):
            return
        if self._sizes.sizes:
            there = [self._sizes(figure) for figure in saved]
            if all(at_least(figure, 0) for figure in there) and any(figure != 0 for figure in there):
                return
            raise Refusal("it is no better at the given sizes")
        raise Refusal("it costs more at some sizes")

    def _cost(self, proposal: Proposal, nodes: Iterable[ir.Node]) -> tuple[Size, Size]:
        flops, traffic = [], []
        for node in nodes:
            if all(value is None or proposal.edit.is_constant(value) for value in node.inputs):
                continue  # done once, at load
            try:
                applied = proposal.nodes.get(node) or proposal.workspace.apply(proposal.scope, node)
            except ShapeError:
                applied = None
            _, done, moved = figures_of(applied.node, applied.step, self._widths) if applied else (None, None, None)
            if done is None or moved is None:
                raise Refusal("its cost is unknown")
            flops.append(done)
            traffic.append(moved)
        return total(flops), total(traffic)
