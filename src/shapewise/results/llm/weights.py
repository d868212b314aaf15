"""The bytes of a decoder's weights: as they are stored, or as a quantiser would leave them."""

from __future__ import annotations

from collections.abc import Iterable
from fractions import Fraction
from math import prod

from shapewise.errors import UsageError
from shapewise.graph.dtypes import FLOATS
from shapewise.results.llm.decoder import Decoder
from shapewise.results.llm.formats import Format
from shapewise.results.llm.products import Product


class WeightBytes:
    """`wanted` is another type for the matrices."""

    def __init__(self, decoder: Decoder, wanted: Format | None) -> None:
        model, self._decoder = decoder.model, decoder
        widths, facts = model.derivation.widths, model.trace.facts
        storage = widths.storage
        if storage and storage.weights_refusal and not wanted:
            raise UsageError(f"{storage.weights_refusal}: give the type of its matrices with --weights, such as int4")
        self._by_name = self._before(wanted)
        self.scale_bytes = 0 if wanted or not storage else storage.scale_bytes
        self.matrices = [name for name in self._by_name if len(facts[name].dims or ()) > 1]
        # A checkpoint that is given another type is counted afresh. Otherwise there may be weights in a
        # subgraph, or tensors that a checkpoint's class does not load.
        is_recounted = wanted and storage
        self.elsewhere = 0 if is_recounted else int(model.weight_bytes) - sum(self._by_name.values())
        if wanted:
            self._retype(wanted)
        self.total = self.elsewhere + sum(self._by_name.values())

    def _before(self, wanted: Format | None) -> dict[str, int]:
        derivation = self._decoder.model.derivation
        widths, own = derivation.widths, derivation.weights.by_name
        if wanted and widths.storage:
            return {name: int(widths.nbytes(derivation.trace.facts[name]) or 0) for name in widths.stored}
        return {name: int(each.nbytes) for name, each in own.items()}

    def _retype(self, wanted: Format) -> None:
        """Recount the matrices in `wanted`. Quantisers leave embeddings, the head, convolutions and towers alone."""
        products, facts = self._decoder.products, self._decoder.model.trace.facts
        names = set(self.matrices)
        if wanted.is_narrow:
            names &= {name for each in products if "conv" not in each.node.op_type.lower() for name in each.weights}
            names -= {name for each in products if each.is_head for name in each.weights}
        for name in (name for name in names if facts[name].dtype in FLOATS):
            count = prod(map(int, facts[name].dims or ()))
            self._by_name[name] = int(wanted.nbytes(count))
            self.scale_bytes += int(wanted.scale_bytes(count))

    def of(self, names: Iterable[str]) -> int:
        return sum(self._by_name.get(name, 0) for name in names)

    def density(self, product: Product) -> Fraction:
        """The bytes for each of its parameters."""
        return Fraction(self.of(product.weights), max(product.whole[1], 1))

    def read_for_a_token(self, *, with_head: bool) -> int:
        """The weight bytes that one token reads. In a mixture of experts, only its own experts count."""
        alike: dict[Fraction, list[Product]] = {}
        for each in self._decoder.products:
            if with_head or not each.is_head:
                alike.setdefault(self.density(each), []).append(each)
        return int(sum(density * self._decoder.parameters_used(products) for density, products in alike.items()))
