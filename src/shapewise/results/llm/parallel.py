"""Tensor parallelism: what one of several devices holds, when each takes some of the heads and of the MLP."""

from __future__ import annotations

from fractions import Fraction
from functools import cached_property
from math import ceil, gcd

from shapewise.errors import UsageError
from shapewise.results.llm.decoder import Cache, Decoder
from shapewise.results.llm.products import Product
from shapewise.results.llm.weights import WeightBytes


class TensorParallel:
    def __init__(self, decoder: Decoder, weights: WeightBytes) -> None:
        self._decoder, self._weights = decoder, weights

    @cached_property
    def _heads(self) -> int:
        """A model with no attention is divided by the heads or channels of its state."""
        return self._decoder.heads or gcd(*(each.heads for each in self._decoder.caches))

    @cached_property
    def _kv_heads(self) -> list[int]:
        return sorted({each.heads for each in self._decoder.caches if each.grows})

    @cached_property
    def counts(self) -> tuple[int, ...]:
        """Each device takes whole heads. Where the key-value heads are fewer than the devices, several hold each."""
        divisors = (count for count in range(1, max(self._heads, 1) + 1) if count == 1 or self._heads % count == 0)
        return tuple(n for n in divisors if all(heads % n == 0 or n % heads == 0 for heads in self._kv_heads))

    def require(self, devices: int) -> None:
        if devices != 1 and devices not in self.counts:
            kv_heads = " or ".join(map(str, self._kv_heads))
            heads = f"{self._heads} heads and {kv_heads} key-value heads" if kv_heads else f"{self._heads} channels"
            raise UsageError(f"{devices} devices cannot share {heads}: give one of {', '.join(map(str, self.counts))}")

    @staticmethod
    def parts(cache: Cache, devices: int) -> int:
        """The number of shards of a KV cache tensor. A latent cache has one head, so each device holds all of it."""
        return gcd(cache.heads, devices)

    def weight_bytes(self, devices: int) -> int:
        """Matrices are divided, and norms and biases are not."""
        weights, products = self._weights, self._decoder.products
        if devices == 1:
            return weights.total
        divided = weights.of(set(weights.matrices) - self._copied) + weights.elsewhere
        nbytes = weights.total - divided + Fraction(divided, devices)
        for cache in (each for each in self._decoder.caches if each.grows):
            # The rows that make a key-value head go wherever that head goes.
            projections = (each for each in products.projecting(cache.name) if each.inner == self._decoder.width)
            if (projection := next(projections, None)) and self._copied.isdisjoint(projection.weights):
                rows = cache.token_size * int(projection.inner) * weights.density(projection)
                nbytes += rows / self.parts(cache, devices) - rows / devices
        return ceil(nbytes)

    @cached_property
    def _copied(self) -> set[str]:
        return {name for each in self._decoder.products if self._is_needed_whole(each) for name in each.weights}

    def _is_needed_whole(self, product: Product) -> bool:
        """Whether each device needs its whole output: a router, or the first of two low-rank factors."""
        width = self._decoder.width
        narrows = product.inner == width and isinstance(product.outer, int) and product.outer < width
        return narrows and any(each.outer != width for each in self._decoder.products.following(product))
