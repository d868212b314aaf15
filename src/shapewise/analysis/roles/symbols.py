"""The roles of symbols, by what acts along the axes that have them in their sizes.

Shapes alone cannot tell `[batch, seq, 4]` from `[seq, batch, 4]`. Index maps can: tokens attend to each other, and
windows slide along an image, but the rows of a batch never meet.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping

from shapewise.analysis.flow import Flow
from shapewise.analysis.roles.attention import KERNELS, weighing
from shapewise.analysis.roles.names import symbol_role_by_name
from shapewise.analysis.roles.paths import Paths, Use
from shapewise.analysis.roles.record import BATCH, HEIGHT, SEQUENCE, WIDTH, Roles
from shapewise.dims import Size, exact_quotient, symbol, symbols_of
from shapewise.graph.records import Node
from shapewise.opkit.indexing import IndexMap
from shapewise.opkit.tensor import Shape

_MEASURING = ("Shape", "Size")
_RECURRENT = ("LSTM", "GRU", "RNN", "DynamicQuantizeLSTM")


class Axes:
    """What the nodes do along each symbol. Nodes that are alike share a step, so few need a look."""

    def __init__(self, paths: Paths) -> None:
        self._paths = paths
        self._images: dict[str, str] = {}  # both axes of a 2-D window
        self.sequences: set[str] = set()
        self.has_attention = False
        self._batches: set[str] = set()  # the rows of attention, a convolution, a recurrence or a classifier
        self._attended: set[str] = set()  # no batch, though a convolution may take patches as its rows
        self._distinct = [(flow, node) for flow in paths.flows for node in _one_for_each_step(flow)]
        for flow, node in self._distinct:
            self._look_at(flow, node)

    def _look_at(self, flow: Flow, node: Node) -> None:
        self.has_attention |= node.op_type.lower().endswith("attention")
        if node.op_type == "Softmax" and (use := weighing(flow, node)):
            self.has_attention = True
            self._attention(use)
        elif (axis := time_axis(flow, node)) is not None and (shape := _shape(flow, node.inputs[0])):
            self.sequences |= _sole(shape[axis])
            if node.op_type in _RECURRENT:
                self._rows(flow, node)
            elif node.signature.qualified_name in KERNELS and len(shape) > 2:
                self._batches |= _factors(shape[0])
        elif node.op_type.endswith(("Classifier", "Regressor")):
            self._rows(flow, node)
        elif flow.steps[node].contractions and (known := flow.steps[node].index_map) and known.slides:
            self._convolution(_shape(flow, node.inputs[0]), known)

    def _attention(self, use: Use) -> None:
        """Along the batch, weights and values go together. A query reads all values, and keys are summed over."""
        links = use.flow.node_map(use.node).links
        shared = {link.inputs.get(use.at) for link in links if 1 - use.at in link.inputs}
        for axis, size in enumerate(_shape(use.flow, use.node.inputs[use.at]) if links else ()):
            if axis in shared:
                self._batches |= _factors(size)
            else:
                self.sequences |= _sole(size)
                self._attended |= symbols_of(size)

    def _rows(self, flow: Flow, node: Node) -> None:
        for link in flow.node_map(node).links:
            for at, axis in link.inputs.items():
                self._batches |= _factors(_shape(flow, node.inputs[at])[axis])

    def _convolution(self, shape: Shape, known: IndexMap) -> None:
        sizes = [shape[axis] for axis in sorted({each.input_axis for each in known.slides if each.input == 0})]
        self._batches |= _factors(shape[0]) | _sole(shape[0])
        if len(shape) == 3 and sizes:
            self.sequences |= _sole(sizes[0])
        elif len(shape) == 4 and len(sizes) == 2 and all(map(_sole, sizes)):  # one alone may be a spectrogram's time
            for size, role in zip(sizes, (HEIGHT, WIDTH)):
                for name in _sole(size):
                    self._images.setdefault(name, role)

    def roles(self, symbols: Iterable[str], known: Mapping[str, str | None], tokens: Collection[str]) -> dict[str, str]:
        """`known` has those that are settled already, and `tokens` are the inputs that hold token ids."""
        shown = dict.fromkeys(self._sure_batches(), BATCH)
        shown |= dict.fromkeys(self.sequences, SEQUENCE) | self._images
        roles = {name: known.get(name, shown.get(name) or symbol_role_by_name(name)) for name in symbols}
        if unsettled := {name for name, role in roles.items() if role is None and name not in known}:
            roles |= self._by_elimination(unsettled, roles, tokens)
        return {name: role for name, role in roles.items() if role}

    def _sure_batches(self) -> set[str]:
        """Where two axes of one input are both rows, as a video's batch and frames are, either may be the batch."""
        rows = self._batches - self._attended
        by_input = (rows.intersection(map(str, self._paths.facts[name].dims or ())) for name in self._paths.inputs)
        return rows.difference(*(each for each in by_input if len(each) > 1))

    def _by_elimination(
        self, unsettled: set[str], roles: Mapping[str, str | None], tokens: Collection[str]
    ) -> Iterator[tuple[str, str]]:
        """An input's batch is its first axis, if that alone is independent. Token ids have a sequence beside it."""
        is_kept = self._independence()
        independent = {name for name in unsettled if is_kept[name] == {True}}
        for name in self._paths.inputs:
            axes = [str(size) for size in self._paths.facts[name].dims or ()]
            batches = [each for each in axes if each in independent or roles.get(each) == BATCH]
            if len(axes) > 1 and batches == axes[:1] and axes[0] in unsettled:
                yield axes[0], BATCH
            if name in tokens and len(axes) == 2 and len(batches) == 1:
                yield from ((each, SEQUENCE) for each in axes if each in unsettled and each not in batches)

    def _independence(self) -> defaultdict[str, set[bool]]:
        """For each symbol, whether the nodes that have an index map keep its elements apart."""
        is_kept = defaultdict[str, set[bool]](set)
        for flow, node in self._distinct:
            if node.op_type not in _MEASURING and (known := flow.steps[node].index_map) and not known.is_view:
                for at, name in enumerate(node.inputs):
                    linked = {link.inputs.get(at) for link in known.links}
                    for axis, size in enumerate(_shape(flow, name)):
                        for each in symbols_of(size):
                            is_kept[each].add(axis in linked)
        return is_kept


def possible_batches(roles: Roles, shapes: Iterable[Shape], stated: Collection[str]) -> list[str]:
    """The batches, and what may be one: an input's first axis that has no role, and a symbol that is named as a batch.

    The graph may run along the latter, as along a sequence, only because its export is broken.
    """
    shapes = list(shapes)
    leading = {str(shape[0]) for shape in shapes if len(shape) > 1}

    def may_be_batch(name: str) -> bool:
        role = roles.symbols.get(name)
        return role == BATCH or (
            name not in stated and (symbol_role_by_name(name) == BATCH or (role is None and name in leading))
        )

    names = dict.fromkeys(name for shape in shapes for size in shape for name in sorted(symbols_of(size)))
    return list(filter(may_be_batch, names))


def time_axis(flow: Flow, node: Node) -> int | None:
    """The axis of its first input along which a kernel runs as along a sequence."""
    if node.signature.qualified_name in KERNELS:
        return max(len(_shape(flow, node.inputs[0])) - 2, 0)
    if node.op_type in _RECURRENT:
        return int(node.attribute("layout", 0))
    if node.op_type == "CumSum" and (rank := len(_shape(flow, node.inputs[0]))):
        (along,) = flow.trace.facts[node.inputs[1]].values or (None,)
        return along % rank if isinstance(along, int) else None
    return None


def _one_for_each_step(flow: Flow) -> Iterable[Node]:
    """Every Softmax counts, since what reads its result matters."""
    varying = ((node, step) for node, step in flow.steps.items() if not flow.fixed.issuperset(node.inputs))
    return {node if node.op_type == "Softmax" else step: node for node, step in varying}.values()


def _shape(flow: Flow, name: str) -> Shape:
    return (fact.dims or ()) if (fact := flow.trace.facts.get(name)) else ()


def _sole(size: Size) -> frozenset[str]:
    """The symbol of a size that has only one, as `(height+1)//2` does. Not `49*n`, which is `n` merged with an axis."""
    names = symbols_of(size)
    is_merged = str(size) not in names and bool(_factors(size))
    return names if len(names) == 1 and not is_merged else frozenset()


def _factors(size: Size) -> set[str]:
    """`batch` of `12*batch`, but not `seq` of `batch*(seq//4)`."""
    return {name for name in symbols_of(size) if exact_quotient(size, symbol(name)) is not None}
