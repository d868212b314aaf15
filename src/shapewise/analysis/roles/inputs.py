"""Which inputs are token ids, positions and masks, by what reads their numbers."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from shapewise.analysis.flow import Flow
from shapewise.analysis.roles.masks import CARRYING, COMPARISONS, COUNTING, paddings_at_attention
from shapewise.analysis.roles.names import input_role_by_name
from shapewise.analysis.roles.paths import Paths, Use
from shapewise.analysis.roles.record import MASK, OF_INPUTS, POSITIONS, TOKENS
from shapewise.analysis.roles.symbols import Axes
from shapewise.dims import Size
from shapewise.graph.dtypes import BOOL, FLOATS, INTEGERS
from shapewise.graph.records import Node
from shapewise.opkit.tensor import Shape
from shapewise.opkit.trace import Trace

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
    """`roles` and `paddings` are by input."""

    def __init__(self, paths: Paths, names: Collection[str], axes: Axes) -> None:
        self._paths, self._names, self._axes = paths, names, axes
        self._is_decoder = len(names) < len(paths.inputs)  # the others are its KV cache
        self._uses = {name: [use for use, _ in paths.follow(name, None, _passing_numbers).uses] for name in names}
        lookups = {name: use for name in names if (use := next(filter(_looks_up, self._uses[name]), None))}
        tables = {name: _table_of(use.flow, use.node) or () for name, use in lookups.items()}
        self._rows = {name: shape[0] for name, shape in tables.items()}
        self._sums = {name: self._sums_reached(name) for name in tables}
        # An output of one of these widths may be a hidden state, whatever else has that size.
        self.widths = {shape[-1] for shape in tables.values()} | {dims[-1] for dims in self._float_shapes()}
        outputs = (paths.facts[name].dims or () for name in paths.main.outputs)
        self._scored = {dims[-1] for dims in outputs if len(dims) > 1} - self.widths
        self.paddings: dict[str, str | None] = {}
        self.roles = {name: role for name in names if (role := self._role(name))}

    def vocabularies(self, tokens: Collection[str]) -> set[Size]:
        """The sizes by which an output shows that it scores these tokens."""
        return {self._rows[name] for name in tokens if name in self._rows} - self.widths

    def _role(self, name: str) -> str | None:
        named, uses = input_role_by_name(name), self._uses[name]
        if self._is_one_integer_a_token(name) and self._turns_into_angles(name):
            return POSITIONS
        if name in self._rows:
            return self._role_of_indices(name)
        if self._paths.facts[name].dims == ():
            return None
        is_flags = self._paths.facts[name].dtype == BOOL or all(map(_may_take_flags, uses))
        if is_flags and self._axes.has_attention and (paddings := paddings_at_attention(self._paths, name)):
            hiding = paddings - {None}
            self.paddings[name] = hiding.pop() if len(hiding) == 1 else None
            return MASK
        if any(map(_meets_weights, uses)):
            return None
        return named if named == MASK or (named in OF_INPUTS and self._is_one_integer_a_token(name)) else None

    def _role_of_indices(self, name: str) -> str | None:
        """Tokens, positions and token types all look up a table."""
        named = input_role_by_name(name)
        if named == POSITIONS and self._rows[name] not in self._scored:
            return POSITIONS
        if not self._is_one_integer_a_token(name):
            return None
        vocabularies = self._vocabularies_beside(name)
        if vocabularies == [name] and not self._has_embeddings_beside(name):
            return TOKENS
        return TOKENS if name in vocabularies and named == TOKENS else None

    def _vocabularies_beside(self, name: str) -> list[str]:
        """Of the inputs that describe the same tokens, those whose table may be the vocabulary.

        A decoder's output scores it. An encoder's may have as many classes as a smaller table has rows, by chance.
        """
        rivals = {other: rows for other, rows in self._rows.items() if self._goes_with(name, other)}
        rivals = {other: rows for other, rows in rivals.items() if rows != _SEGMENTS} or rivals
        most = max((rows for rows in rivals.values() if isinstance(rows, int)), default=None)
        scored = [
            other for other, rows in rivals.items() if rows in self._scored and (self._is_decoder or rows == most)
        ]
        return scored or list(rivals)

    def _goes_with(self, name: str, other: str) -> bool:
        facts = self._paths.facts
        return facts[name].dims == facts[other].dims or not self._sums[name].isdisjoint(self._sums[other])

    def _sums_reached(self, name: str) -> set[Node]:
        """The nodes that add something to the rows that an input looks up."""
        uses = (use for use, _ in self._paths.follow(name, None, _embedding).uses)
        return {use.node for use in uses if use.node.op_type in ("Add", "Sum")}

    def _float_shapes(self) -> Iterator[Shape]:
        facts = (self._paths.facts[name] for name in self._names)
        return (fact.dims for fact in facts if fact.dtype in FLOATS and fact.dims)

    def _has_embeddings_beside(self, name: str) -> bool:
        """Then the tokens may come as those, and the table may be one of positions."""
        return any(dims[:-1] == self._paths.facts[name].dims for dims in self._float_shapes())

    def _is_one_integer_a_token(self, name: str) -> bool:
        """Not so a speaker's number or a diffusion model's step, of which each row has one, nor a record's fields."""
        fact = self._paths.facts[name]
        if fact.dtype not in INTEGERS or not (dims := fact.dims):
            return False
        if any(str(size) in self._axes.sequences for size in dims):
            return True
        is_named = input_role_by_name(name) in (TOKENS, POSITIONS)
        return len(dims) > 1 and (self._is_decoder or is_named or (self._axes.has_attention and dims[-1] != 1))

    def _turns_into_angles(self, name: str) -> bool:
        uses = (use for use, _ in self._paths.follow(name, None, _scaling).uses)
        return any(use.node.op_type in ("Sin", "Cos") or _takes_positions(use) for use in uses)


def table_lengths(trace: Trace, inputs: Collection[str]) -> dict[str, int]:
    """For each input that looks up stored tables, the entries in the shortest of them."""
    paths, lengths = Paths(trace, inputs), dict[str, int]()
    for name in (each for each in inputs if trace.facts[each].dtype in INTEGERS):
        for use, _ in paths.follow(name, None, _passing_numbers).uses:
            if _looks_up(use) and (table := _table_of(use.flow, use.node)):
                axis = use.node.attribute("axis" if use.node.op_type == "Gather" else "gather_axis") or 0
                if isinstance(length := table[axis], int):
                    lengths[name] = min(length, lengths.get(name, length))
    return lengths


def _table_of(flow: Flow, node: Node) -> Shape | None:
    """The shape of the stored table in which a node looks up what depends on the inputs."""
    if node.op_type not in _LOOKUPS:
        return None
    indices, table = (node.inputs[at] for at in _LOOKUPS[node.op_type])
    return flow.trace.facts[table].dims if table in flow.fixed and indices not in flow.fixed else None


def _looks_up(use: Use) -> bool:
    return use.at == _LOOKUPS.get(use.node.op_type, (None,))[0] and bool(_table_of(use.flow, use.node))


def _takes_positions(use: Use) -> bool:
    return use.parameter in ("positions", "position_ids")


def _carries(use: Use) -> bool:
    return use.node.op_type in _ARITHMETIC or (use.node.op_type in CARRYING and use.at == 0)


def _scaling(use: Use, _: None) -> Iterator[tuple[str, None]]:
    if _carries(use) or use.node.op_type in ("MatMul", "Einsum"):
        yield from ((name, None) for name in use.node.outputs)


def _embedding(use: Use, _: None) -> Iterator[tuple[str, None]]:
    if _carries(use) or _looks_up(use):
        yield from ((name, None) for name in use.node.outputs)


def _passing_numbers(use: Use, _: None) -> Iterator[tuple[str, None]]:
    if _carries(use) and not _takes_as_flags(use) and not _meets_weights(use):
        yield from ((name, None) for name in use.node.outputs if name and use.fact(name).dtype != BOOL)


def _may_take_flags(use: Use) -> bool:
    """Token ids, lengths, segment numbers and samples can hide keys where they are 0, and yet are no masks.

    They show by another use: as an index, in a comparison with another tensor, or in a product with weights.
    """
    takes_its_type = use.node.op_type == "CastLike" and use.at == 1
    return takes_its_type or _takes_as_flags(use) or (_carries(use) and not _meets_weights(use))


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
    if not (use.node.op_type == "Mul" or use.step.contractions) or use.meets_activation or not use.others:
        return False
    dims = use.fact(use.others[0]).dims or ()
    is_square = len(dims) > 1 and dims[-1] == dims[-2]
    return bool(use.step.contractions) or not (is_square or all(size == 1 for size in dims))
