"""Which inputs are token ids, positions and masks, by what reads their numbers."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from shapewise.analysis.flow import Flow
from shapewise.analysis.roles.masks import CARRYING, COMPARISONS, COUNTING, paddings_at_attention
from shapewise.analysis.roles.names import input_role_by_name
from shapewise.analysis.roles.paths import Paths, Use
from shapewise.analysis.roles.record import MASK, POSITIONS, TOKENS
from shapewise.dims import Size
from shapewise.graph.dtypes import BOOL, FLOATS, INTEGERS
from shapewise.graph.records import Node
from shapewise.opkit.tensor import Shape

_ARITHMETIC = ("Add", "Sub", "Sum", "Mul", "Div", "Neg", "Abs", "Min", "Max", "Clip", "Where", "Concat")
# For each operator that picks rows of a table: the place of the indices, and that of the table.
_LOOKUPS = {
    "Gather": (1, 0),
    "GatherBlockQuantized": (1, 0),
    "TorchEmbedding": (1, 0),
    "embedding": (1, 0),
    "EmbedLayerNormalization": (0, 2),
    "QEmbedLayerNormalization": (0, 2),
}
_SEGMENTS = 2  # rows in a table of token types


class Inputs:
    """`roles` and `paddings` are by input. `tables` has the rows of the table that an input looks up."""

    def __init__(self, paths: Paths, names: Collection[str], sequences: Collection[str]) -> None:
        self._paths, self._names, self._sequences = paths, names, sequences
        operators = {node.op_type for flow in paths.flows for node in flow.nodes}
        self._may_attend = any(each == "Softmax" or each.endswith("Attention") for each in operators)
        self._rotates = not operators.isdisjoint(("Sin", "Cos", "RotaryEmbedding", "GroupQueryAttention"))
        self._is_decoder = len(names) < len(paths.inputs)  # the others are its KV cache
        self._uses = {name: [use for use, _ in paths.follow(name, None, _passing_numbers).uses] for name in names}
        self.tables = {name: rows for name in names if (rows := self._rows_looked_up(name)) is not None}
        self.paddings: dict[str, str | None] = {}
        self.roles = {name: role for name in names if (role := self._role(name))}

    def _role(self, name: str) -> str | None:
        named, uses = input_role_by_name(name), self._uses[name]
        if self._is_one_integer_a_token(name) and self._turns_into_angles(name):
            return POSITIONS
        if name in self.tables:
            return self._role_of_indices(name)
        if self._paths.facts[name].dims == ():
            return None
        is_flags = self._paths.facts[name].dtype == BOOL or all(map(_may_take_flags, uses))
        if is_flags and self._may_attend and (paddings := paddings_at_attention(self._paths, name)):
            hiding = paddings - {None}
            self.paddings[name] = hiding.pop() if len(hiding) == 1 else None
            return MASK
        if any(map(_meets_weights, uses)):
            return None
        return named if named == MASK or self._is_one_integer_a_token(name) else None

    def _role_of_indices(self, name: str) -> str | None:
        """Tokens, positions and token types all look up a table. The vocabulary is the one that an output scores."""
        facts, named = self._paths.facts, input_role_by_name(name)
        scored = {dims[-1] for output in self._paths.main.outputs if len(dims := facts[output].dims or ()) > 1}
        rivals = {other: rows for other, rows in self.tables.items() if self._has_shape_of(other, name)}
        vocabularies = (
            [other for other, rows in rivals.items() if rows in scored]
            or [other for other, rows in rivals.items() if rows != _SEGMENTS]
            or list(rivals)
        )
        if named == POSITIONS and self.tables[name] not in scored:
            return POSITIONS
        if not self._is_one_integer_a_token(name):
            return None
        if vocabularies == [name] and not self._has_embeddings_beside(name):
            return TOKENS
        if len(vocabularies) == 1 and name not in vocabularies and self._is_the_only_order(name):
            return POSITIONS
        return TOKENS if named == TOKENS and name in vocabularies else None

    def _is_the_only_order(self, name: str) -> bool:
        """A decoder must know its tokens' order, and nothing tells it but this one table beside the vocabulary."""
        if not self._is_decoder or self._rotates or self.tables[name] == _SEGMENTS:
            return False
        tables = (_table_of(flow, node) or () for flow in self._paths.flows for node in flow.nodes)
        return sum(len(shape) == 2 for shape in tables) == 2

    def _has_shape_of(self, name: str, other: str) -> bool:
        return self._paths.facts[name].dims == self._paths.facts[other].dims

    def _has_embeddings_beside(self, name: str) -> bool:
        """Then the tokens may come as those, and the table may be one of positions."""
        facts = self._paths.facts
        floats = (facts[other].dims for other in self._names if facts[other].dtype in FLOATS)
        return any(dims and dims[:-1] == facts[name].dims for dims in floats)

    def _is_one_integer_a_token(self, name: str) -> bool:
        """Not so a speaker's number or a diffusion model's step, of which each row has one."""
        fact = self._paths.facts[name]
        dims = fact.dims or ()
        return fact.dtype in INTEGERS and (len(dims) > 1 or any(str(size) in self._sequences for size in dims))

    def _rows_looked_up(self, name: str) -> Size | None:
        for use in self._uses[name]:
            if use.at == _LOOKUPS.get(use.node.op_type, (None,))[0] and (table := _table_of(use.flow, use.node)):
                return table[0]
        return None

    def _turns_into_angles(self, name: str) -> bool:
        uses = (use for use, _ in self._paths.follow(name, None, _scaling).uses)
        return any(use.node.op_type in ("Sin", "Cos") or _takes_positions(use) for use in uses)


def _table_of(flow: Flow, node: Node) -> Shape | None:
    """The shape of the stored table in which a node looks up what depends on the inputs."""
    if node.op_type not in _LOOKUPS:
        return None
    indices, table = (node.inputs[at] for at in _LOOKUPS[node.op_type])
    return flow.trace.facts[table].dims if table in flow.fixed and indices not in flow.fixed else None


def _takes_positions(use: Use) -> bool:
    return use.parameter in ("positions", "position_ids")


def _carries(use: Use) -> bool:
    return use.node.op_type in _ARITHMETIC or (use.node.op_type in CARRYING and use.at == 0)


def _scaling(use: Use, _: None) -> Iterator[tuple[str, None]]:
    if _carries(use) or use.node.op_type in ("MatMul", "Einsum"):
        yield from ((name, None) for name in use.node.outputs)


def _passing_numbers(use: Use, _: None) -> Iterator[tuple[str, None]]:
    if _carries(use) and not _takes_as_flags(use) and not _meets_weights(use):
        yield from ((name, None) for name in use.node.outputs if name and use.fact(name).dtype != BOOL)


def _may_take_flags(use: Use) -> bool:
    """Token ids, lengths, segment numbers and samples can hide keys where they are 0, and yet are no masks.

    They show by another use: as an index, in a comparison with another tensor, or in a product with weights.
    """
    return _takes_as_flags(use) or (_carries(use) and not _meets_weights(use))


def _takes_as_flags(use: Use) -> bool:
    """Whether the node counts them, tests them against one number, or weights or biases an activation by them."""
    name = use.node.op_type
    if name in COMPARISONS:
        other = use.fact(use.others[0]).dims
        return other is not None and all(size == 1 for size in other)
    is_bias = name in ("Add", "Sub", "Sum") and use.fact(use.node.outputs[0]).dtype in FLOATS
    if is_bias or name in ("Mul", "MatMul"):  # MatMul as in pooling
        return use.meets_activation
    return name in COUNTING or use.parameter in ("mask", "score_bias", "last_positions")


def _meets_weights(use: Use) -> bool:
    """One number is no weight, nor is a stored causal mask, whose last two axes are as long as each other."""
    if use.meets_activation or not (use.node.op_type == "Mul" or use.step.contractions) or not use.others:
        return False
    dims = use.fact(use.others[0]).dims or ()
    is_square = len(dims) > 1 and dims[-1] == dims[-2]
    return bool(use.step.contractions) or not (is_square or all(size == 1 for size in dims))
