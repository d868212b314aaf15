"""The proof that no output depends on a tensor at the positions that are dropped.

It goes back from the outputs. A node that keeps positions apart hands the claim on from its outputs to its inputs.
Attention's mask, a product with a mask, a Where and a Gather each start one, and make a demand on what is dropped.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from typing import TypeAlias

from shapewise.dims import symbols_of
from shapewise.graph.records import Node
from shapewise.opkit.indexing import Part
from shapewise.rewrite.padding.demands import Demand, Picked, RowsWith, VisibleKeys, Weighted
from shapewise.rewrite.padding.grid import Grid, Place
from shapewise.rewrite.padding.kernels import KEYS, QUERIES, VALUES, Kernel, is_causal, kernel_of, unrepeated
from shapewise.rewrite.padding.products import place_in_other_factor
from shapewise.rewrite.padding.scores import Masked, is_readable, masking_of, softmax_axis

Proof: TypeAlias = frozenset[Demand]  # the dropped positions do not matter if these are met


class Needs:
    """`proofs` has, for each tensor that is read, the places at which dropped positions do not matter."""

    def __init__(self, grid: Grid, outputs: Mapping[str, Collection[Place]], opset: int) -> None:
        """`outputs` has the places at which each is taken not to matter, to see what making it 0 there would allow."""
        self._grid, self._flow, self._opset = grid, grid.flow, opset
        real = Weighted(grid.like, 2, grid.at(0, 1))
        self.proofs: dict[str, dict[Place, Proof]] = {
            name: dict.fromkeys(places, frozenset([real])) for name, places in outputs.items()
        }
        self._readers: list[tuple[Node, str]] = []  # that may read a tensor's dropped positions, from the last
        self.masks_of: dict[str, set[str]] = {}  # by input, the masks that hide its tokens as keys
        self._hidden: dict[tuple[Node, int], dict[Place, Proof]] = {}  # scores that a mask is about to hide
        for node in reversed(self._flow.nodes):
            if not grid.reads_no_data(node) and any(map(self._is_read, node.outputs)):
                self._go_back(node)

    @property
    def obstacle(self) -> Node | None:
        """The last node that may read dropped positions, other than those that the model has just masked."""

        def is_masked(name: str) -> bool:
            return any(place.token for each in self._flow.producer[name].inputs for place in self.proofs.get(each, ()))

        return next((node for node, name in self._readers if not is_masked(name)), None)

    def _is_read(self, name: str) -> bool:
        return name in self.proofs

    def _go_back(self, node: Node) -> None:
        for at, name in enumerate(node.inputs):
            places = self._grid.places.get(name, {}) if name in self._grid.activations else {}
            found = {place: proof for place in places if (proof := self.of_input(node, at, place)) is not None}
            if name in self._grid.by_token and not any(place.token for place in found):
                self._readers.append((node, name))
            earlier = self.proofs.get(name, found)
            self.proofs[name] = {place: proof | earlier[place] for place, proof in found.items() if place in earlier}
        self.proofs.update({name: {} for name in node.signature.captures})
        self.proofs.pop("", None)

    def of_input(self, node: Node, at: int, place: Place) -> Proof | None:
        """For what one node reads. A claim about whole rows covers their tokens too."""
        return next(self._proofs(node, at, place), None)

    def _proofs(self, node: Node, at: int, place: Place) -> Iterator[Proof]:
        if kernel := kernel_of(self._flow, node):
            yield from self._in_kernel(node, kernel, at, place)
            if kernel.projects:  # its input is the keys and values too, so a claim on the result is not enough
                return
        elif place.token and place.token.axis == softmax_axis(self._grid, node, self._opset):
            self._hide_scores(node, place)
        yield from self._handed_on(node, at, place)
        if place in self._hidden.get((node, at), ()):
            yield self._hidden[node, at][place]
        if place.token:
            yield from self._handed_on(node, at, place.row)
            yield from self._times_zero(node, at, place)
            yield from self._picked(node, at, place)
        yield from self._not_chosen(node, at, place)

    def _handed_on(self, node: Node, at: int, place: Place) -> Iterator[Proof]:
        outputs = range(1 if self._grid.takes_a_range(node) else len(node.outputs))
        if (proof := self._of_outputs(node, outputs, self._grid.onward(node, at, place))) is not None:
            yield proof

    def _of_outputs(self, node: Node, outputs: range, places: Mapping[int, Place]) -> Proof | None:
        found = frozenset[Demand]()
        for at in outputs:
            if self._is_read(name := node.outputs[at]):
                if at not in places or places[at] not in self.proofs[name]:
                    return None
                found |= self.proofs[name][places[at]]
        return found

    # Attention

    def _in_kernel(self, node: Node, kernel: Kernel, at: int, place: Place) -> Iterator[Proof]:
        grid, bias = self._grid, node.inputs[kernel.bias]
        rank = len(self._flow.dims(node.inputs[at]))
        is_bias, causal = at == kernel.bias, is_causal(node, kernel)
        if place != grid.at(0, 3 if is_bias else rank - 2) or not (
            at == QUERIES if kernel.projects else is_bias or at in (KEYS, VALUES)
        ):
            return
        # The other outputs are the keys and values again.
        proof = self._of_outputs(node, range(1, len(node.outputs)), grid.onward(node, at, place.row))
        by_query = self.proofs.get(node.outputs[0], {}).get(grid.at(0, len(self._flow.dims(node.outputs[0])) - 2))
        if proof is None or (kernel.projects and (by_query is None or bias in grid.activations)):
            return
        keys, queries = grid.at(0, 3), None if by_query is None else Part(2, grid.seq)
        proof |= by_query or set()
        if bias not in grid.activations:
            if bias in grid.masked:
                demand = VisibleKeys(unrepeated(self._flow, bias), 4, keys, queries, causal, kernel.projects)
                yield proof | {self._noted(demand, node.inputs[at], place)}
        elif len(self._flow.dims(bias)) == 4 and (masked := masking_of(grid, bias, keys.parts)) and masked.name == bias:
            proof |= {self._noted(VisibleKeys(masked.steps, 4, keys, queries, causal), node.inputs[at], place)}
            if is_bias:
                self._hidden.setdefault(masked.entry, {})[keys] = proof
            else:
                yield proof

    def _hide_scores(self, softmax: Node, keys: Place) -> None:
        later = self.proofs[softmax.outputs[0]]
        if found := self._visible_keys(softmax, keys, later):
            masked, proof = found
            self._hidden.setdefault(masked.entry, {})[Place(*masked.parts[:2])] = proof

    def _visible_keys(self, softmax: Node, keys: Place, later: Mapping[Place, Proof]) -> tuple[Masked, Proof] | None:
        """`later` has the places at which the Softmax's result does not matter."""
        by_query = next((x for x in later if x.batch == keys.batch and x != keys and is_readable(x)), None)
        masked = masking_of(self._grid, softmax.inputs[0], keys.parts + (by_query.parts[1:] if by_query else []))
        if masked is None:
            return None
        batch, key, *query = masked.parts
        if not all(is_readable(Place(batch, each)) for each in (key, *query)):
            return None
        rank = len(self._flow.dims(masked.name))
        demand = VisibleKeys(masked.steps, rank, Place(batch, key), next(iter(query), None))
        return masked, frozenset([self._noted(demand, softmax.inputs[0], keys), *(later[by_query] if by_query else ())])

    def _noted(self, demand: VisibleKeys, keys: str, place: Place) -> VisibleKeys:
        for name in self._grid.places.get(keys, {}).get(place, ()):
            self.masks_of.setdefault(name, set()).update(self._grid.masks_in(demand.sources))
        return demand

    # Products with zeros

    def _times_zero(self, node: Node, at: int, place: Place) -> Iterator[Proof]:
        if (found := place_in_other_factor(self._flow, node, at, place)) is None:
            return
        if next(self._softmax_zeros(node.inputs[at], place, {}), None):
            return  # its own zeros may excuse the other factor, so they must stay
        place, rank = found
        name = node.inputs[1 - at]
        if name not in self._grid.activations:
            if name in self._grid.masked:
                yield frozenset([Weighted(name, rank, place)])
        elif len(self._flow.dims(name)) == rank:
            handed_on = ((x, self._handed_on(node, 1 - at, x)) for x in self._grid.places.get(name, ()))
            yield from self._softmax_zeros(name, place, {x: proof for x, proofs in handed_on for proof in proofs})

    def _softmax_zeros(self, name: str, keys: Place, later: Mapping[Place, Proof]) -> Iterator[Proof]:
        """For weights that are a Softmax's, after any nodes that leave a 0 as it is."""
        grid = self._grid
        while name in grid.activations:
            node = self._flow.producer[name]
            if keys.parts[1].axis == softmax_axis(grid, node, self._opset):
                if keys in grid.places.get(name, ()) and (found := self._visible_keys(node, keys, later)):
                    yield found[1]
                return
            if (at := self._keeping_zeros(node)) is None:
                return
            name = node.inputs[at]
            behind = {grid.onward(node, at, place).get(0): place for place in grid.places.get(name, ())}
            if keys not in behind:
                return
            keys, later = behind[keys], {behind[place]: proof for place, proof in later.items() if place in behind}

    def _keeping_zeros(self, node: Node) -> int | None:
        if self._flow.node_map(node).is_view or node.signature.qualified_name in ("Cast", "Transpose"):
            return 0
        if node.signature.qualified_name == "Where":
            return next((3 - at for at in (1, 2) if set(self._flow.facts[node.inputs[at]].values or [1]) == {0}), None)
        return None

    # Selections

    def _not_chosen(self, node: Node, at: int, place: Place) -> Iterator[Proof]:
        """A Where reads an input only where its condition says so."""
        grid, result = self._grid, node.outputs[0]
        if node.signature.qualified_name != "Where" or at == 0 or (condition := node.inputs[0]) in grid.activations:
            return
        if condition not in grid.masked or (onward := grid.onward(node, at, place).get(0)) is None:
            return
        rank = len(self._flow.dims(result))
        if is_readable(onward):
            yield frozenset([Weighted(condition, rank, onward, is_negated=at == 2)])
        for by_token, proof in self.proofs[result].items():
            if by_token.row == onward and is_readable(by_token):
                yield proof | {RowsWith(Weighted(condition, rank, by_token, is_negated=at == 2))}

    def _picked(self, node: Node, at: int, place: Place) -> Iterator[Proof]:
        grid, flow, op_type = self._grid, self._flow, node.signature.qualified_name
        if op_type not in ("Slice", "Gather", "GatherND", "GatherElements") or at != 0:
            return
        dims, result = flow.dims(node.inputs[0]), flow.shape(node.outputs[0])
        if result is None or not grid.activations.isdisjoint(node.inputs[1:]):
            return
        if any(symbols_of(size) & symbols_of(grid.seq) for size in result):
            return  # it may take nearly all the positions
        route, (batch, token) = flow.node_map(node).forward, place.parts
        acts_along = {axis for axis, size in enumerate(dims) if not route(Part(axis, size)).outputs}
        if token.axis not in acts_along:
            return
        # The numbers need their true size only along the axes that it acts along, or that its indices spell out.
        sized = range(len(dims)) if op_type == "GatherElements" else acts_along
        others = tuple(
            size if axis in sized and axis not in (batch.axis, token.axis) else 1 for axis, size in enumerate(dims)
        )
        is_merged = batch.axis == token.axis and grid.is_matrix(node.inputs[0], place)
        is_plain = is_readable(place) and (batch.is_whole or (batch.axis not in sized and op_type != "GatherND"))
        if (is_merged or is_plain) and all(isinstance(size, int) for size in others):
            yield frozenset([Picked(node, place, others)])
