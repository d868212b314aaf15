"""What a decoder's graph says of serving it: its dimensions, its KV cache, and its work for each token."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache, cached_property
from math import gcd
from typing import NamedTuple

import numpy as np

from shapewise.analysis import SizedModel
from shapewise.analysis.branches import branches_of
from shapewise.analysis.fitting import require_settled
from shapewise.analysis.roles import record
from shapewise.analysis.samples import SampleSizes
from shapewise.cost.placeholders import known_part
from shapewise.dims import Dim, Size, Substitution, product, symbol, symbols_of, total
from shapewise.dims.expr.core import terms_of
from shapewise.errors import ShapeError, UsageError
from shapewise.graph.dtypes import INTEGERS
from shapewise.io.checkpoint import NO_CACHE_KEY
from shapewise.opkit.tensor import Tensor
from shapewise.results.lint import position_limits
from shapewise.results.llm.products import Product, Products, is_attention

_ENDLESS = 2**70
_LAST_NODES = 8  # within which the logits may be cast, scaled or capped
BATCH, CONTEXT = symbol("batch"), symbol("context")  # the sequences that are served at once, and the tokens in each


class Work(NamedTuple):
    """Multiply-accumulates."""

    token: int  # for each new token, without attention and the head
    head: int  # for each row of logits
    pair: int  # for each query and key


class Cache(NamedTuple):
    """One tensor of the KV cache, or of recurrent state."""

    name: str
    tensor: Tensor  # for one sequence of CONTEXT tokens
    grows: bool
    heads: int
    token_size: int  # its elements after one token


class Decoder:
    """`seq` is None where the graph takes one token at a time, and `past` where its state has a fixed size."""

    def __init__(self, model: SizedModel) -> None:
        model = next((each.model for each in branches_of(model) if each.model and each.name == "then"), model)
        roles, pairs, tokens = model.roles, model.roles.cache, _inputs_for_each_token(model)
        if not pairs or not tokens:
            raise UsageError(f"{model.source.name} is no decoder with a KV cache: {_what_it_is(model)}")
        rows, columns = _batch_and_length(model, tokens[0])
        self.batch, self.seq = (str(each) if isinstance(each, Dim) else None for each in (rows, columns))
        # An encoder-decoder's step gives empty outputs for the encoder's keys, and its inputs hold them.
        pairs = {old: old if 0 in (model.shape(new) or ()) else new for old, new in pairs.items()}
        grows = any(model.shape(old) != model.shape(new) for old, new in pairs.items())
        pasts = [name for name in roles.symbols_for(record.PAST) if name in model.symbols]
        if (grows and not pasts) or any(isinstance(size, int) and size != 1 for size in (rows, columns)):
            raise UsageError("the batch, the new tokens and the past must be free: --batch and --context set them")
        _require_growing(model, pairs, pasts, {self.batch, self.seq})
        self.past = pasts[0] if pasts else None
        new_tokens = model.free[self.seq] if self.seq else 1
        length = (model.free[self.past] if self.past else 0) + new_tokens
        ties: dict[str, Size] = {name: model.free[self.past] for name in pasts[1:] if self.past}
        ties |= {name: length for name in roles.symbols_for(record.TOTAL) if name in model.symbols}
        of_masks = {
            str(size) for name in roles.masks for size in model.shape(name) or ()
        }  # such as an encoder's length
        for name in tokens[1:]:
            batch, size = map(str, _batch_and_length(model, name))
            is_open = size in model.symbols and size not in (self.seq, self.past, *ties, *of_masks)
            if is_open and len(model.shape(name) or ()) == 2:
                ties[size] = new_tokens
            if self.batch and batch in model.symbols and batch != self.batch:
                ties[batch] = model.free[self.batch]
        ties |= {name: SampleSizes(model).sizes[name] for name in model.derivation.pinned if name in model.symbols}
        self.model, self.outputs = model.at(ties) if ties else model, list(pairs.values())
        self._put = cache(self._number)  # like layers ask for the same figures
        if others := set(self.model.symbols) - {self.batch, self.seq, self.past}:
            raise UsageError(f"give sizes for the dimensions that are no batch or length: {', '.join(sorted(others))}")

    def _formula(self, figure: Size, batch: Size, seq: Size, past: Size) -> Size:
        """The figure at these sizes, without checking requirements. A data-dependent size is taken at its bound."""
        sizes = {name: size for name, size in ((self.batch, batch), (self.seq, seq), (self.past, past)) if name}
        put = Substitution(sizes)
        bounds = {each.name: put(each.bound) for each in self.model.unknowns if each.bound is not None}
        return Substitution(bounds | sizes)(known_part(figure))

    def _for_one_token(self, figure: Size) -> int:
        return self._put(figure, 1, 1, 0)

    def _number(self, figure: Size, batch: int, seq: int, past: int) -> int:
        require_settled(size := self._formula(figure, batch, seq, past), "sizing a language model")
        return int(size)

    @cached_property
    def caches(self) -> list[Cache]:
        facts = {name: fact for name in self.outputs if isinstance(fact := self.model.fact(name), Tensor)}
        forms = {(fact.dtype, fact.dims): fact for fact in facts.values()}
        alike = {form: self._cache(fact) for form, fact in forms.items()}
        return [alike[fact.dtype, fact.dims]._replace(name=name) for name, fact in facts.items()]

    def _cache(self, fact: Tensor) -> Cache:
        fixed = [self._put(size, 1, 1, 0) for size in fact.shape if self.past not in symbols_of(size)]
        grows = len(fixed) < fact.rank
        # Keys are [batch, heads, tokens, width] or a permutation of it, and a state is [batch, heads or channels, ...].
        heads = [*(fixed[-2:-1] if grows else fixed[1:2]), 1][0]
        tensor = fact.with_shape([self._formula(size, 1, 1, CONTEXT - 1) for size in fact.shape])
        return Cache("", tensor, grows, heads, self._put(fact.size, 1, 1, 0))

    @cached_property
    def products(self) -> Products:
        return Products(self.model)

    @cached_property
    def width(self) -> int:
        """The hidden size: the width that most products read or write."""
        widths = Counter(size for each in self.products for size in {each.inner, each.outer} if isinstance(size, int))
        return max(widths, key=widths.__getitem__, default=0)

    @cached_property
    def heads(self) -> int:
        """The number of query heads, or their gcd over the layers. 0 where there is no attention."""
        steps = dict(zip(self.model.trace.graph.nodes, self.model.trace.steps))
        # Beside attention kernels, other products over the past only choose which keys to attend to.
        nodes = [node for node in steps if is_attention(node)] or steps.keys() - self.products.by_node.keys()
        heads = 0
        for step in {steps[node] for node in nodes}:
            for factors in step.contractions:
                sizes = [self.model.sized(each.size if isinstance(each, Tensor) else each) for each in factors]
                # Scores are a sum along a head's width, so one query and one key give one score for each head.
                if self.past in symbols_of(scores := product(sizes[:-1])) and isinstance(sizes[-1], int):
                    heads = gcd(heads, self._put(scores, 1, 1, 0))
        return heads

    def parameters_used(self, products: Iterable[Product]) -> int:
        """The parameters that one token uses. Where tokens are routed to experts, only their sum is known."""
        own, met = {self.batch, self.seq, self.past}, Counter[tuple[str, int]]()
        routed: list[Product] = []
        for each in products:
            if symbols_of(each.macs) <= own:
                met[each.whole] += min(self._for_one_token(each.macs), each.parameters)
            else:
                routed.append(each)
        macs = self.model.derivation.with_known_sums(total([each.macs for each in routed]))
        among_routed = min(self._put(macs, 1, 1, 0), _parameters_of(routed))
        return among_routed + sum(min(count, whole) for (_, whole), count in met.items())

    @cached_property
    def idle_parameters(self) -> int:
        """The parameters of the experts that one token does not use."""
        return _parameters_of(self.products) - self.parameters_used(self.products)

    @cached_property
    def work(self) -> Work:
        def macs(seq: int, past: int) -> int:
            return self._put(self.model.macs - self.model.load_macs, 1, seq, past)

        pair = macs(1, 1) - macs(1, 0)
        if self.seq:  # leave out the work per key that does not depend on the queries
            pair = macs(2, 1) - macs(2, 0) - pair
        head = self._put(self.products.head_macs, 1, 1, 0)
        return Work(macs(1, 0) - pair - head, head, pair)

    def activation_bytes(self, tokens: Size, rows: Size) -> Size:
        """The peak of one chunk, without the cache, the scores and the masks, for so many sequences."""
        per_token, per_sequence = self._activations
        return per_token * tokens + per_sequence * rows

    @cached_property
    def _activations(self) -> tuple[int, int]:
        """The bytes for each token, and for each sequence: its row of logits, and the updates of its state."""
        model, lifetimes = self.model, self.model.derivation.lifetimes
        shape = model.walked(model.roles.logits).dims if model.roles.logits else None
        kept = {lifetimes.buffer_of.get(name) for name in (*self.outputs, *model.inputs)}
        states = {each.token_size for each in self.caches if not each.grows}
        (changes, updates), logits = np.zeros((2, lifetimes.end + 2), object), 0
        figure, is_scores_or_mask = cache(model.figure), cache(self._grows_with_context)
        for buffer in lifetimes.buffers:
            if buffer.nbytes is None or buffer in kept or not buffer.names:
                continue
            nbytes, dims = figure(buffer.nbytes), model.walked(buffer.names[0]).dims
            if shape and dims == shape and buffer.last >= lifetimes.end - _LAST_NODES:
                logits = max(logits, self._for_one_token(nbytes))
            elif not is_scores_or_mask(nbytes):
                size = self._for_one_token(nbytes)
                if self.seq:
                    size = self._put(nbytes, 1, 2, 0) - size
                is_state = not self.seq and self._for_one_token(model.sized(product(dims or ()))) in states
                live = updates if is_state else changes
                live[buffer.start + (buffer.overwrites is not None)] += size
                live[buffer.last + 1] -= size
        return int(changes.cumsum().max()), logits + int(updates.cumsum().max())

    def _grows_with_context(self, nbytes: Size) -> bool:
        """Whether a token's share of a buffer depends on the past, or on the other new tokens."""
        is_square = any([str(atom) for atom in monomial].count(self.seq or "") > 1 for monomial in terms_of(nbytes))
        return is_square or self.past in symbols_of(nbytes)

    @cached_property
    def context_limit(self) -> int | None:
        """What its configuration, its table of positions or its requirements allow."""
        checkpoint = self.model.source.checkpoint
        limits = [checkpoint.context_limit] if checkpoint and checkpoint.context_limit else []
        limits += [rows for _, rows in position_limits(self.model)]
        if self.past and any(self.past in each.symbols for each in self.model.requirements):
            with suppress(ShapeError, UsageError):
                one = self.model.at({name: 1 for name in (self.batch, self.seq) if name})
                limits += [] if (most := one.largest(self.past, _ENDLESS, lambda _: 0)) is None else [most + 1]
        return min(limits, default=None)


def _require_growing(model: SizedModel, pairs: Mapping[str, str], pasts: list[str], of_tokens: set[str | None]) -> None:
    """The KV cache is counted from its outputs, so they must hold the past."""
    if clash := next((name for name in pasts if name in of_tokens), None):
        raise UsageError(f"{clash} cannot be the past, since it is the batch or the number of new tokens")

    def has_past(name: str) -> bool:
        return any(symbols_of(size).intersection(pasts) for size in model.shape(name) or ())

    for old, new in pairs.items():
        if has_past(old) and model.shape(new) is not None and not has_past(new):
            raise UsageError(f"cannot size the KV cache: {new!r} is {model.fact(new)!r}, without the past of {old!r}")


def _inputs_for_each_token(model: SizedModel) -> list[str]:
    """The inputs with an entry for each token. The first counts the new tokens: their ids, or else embeddings."""
    roles = model.roles

    def rank(name: str) -> tuple[bool, ...]:
        return name not in roles.tokens, name in roles.masks, name in roles.positions, model.dtype(name) not in INTEGERS

    return sorted((x for x in model.inputs if x not in roles.cache and len(model.shape(x) or ()) in (2, 3)), key=rank)


def _batch_and_length(model: SizedModel, name: str) -> tuple[Size, Size]:
    first, second = (model.shape(name) or ())[:2]
    roles = [model.roles.symbols.get(str(size)) for size in (first, second)]
    is_time_major = roles[0] in (record.SEQUENCE, record.TOTAL) or (roles[1] == record.BATCH != roles[0])
    return (second, first) if is_time_major else (first, second)


def why_no_cache(model: SizedModel) -> str | None:
    """For a checkpoint that generates text, and that was traced without its cache."""
    reasons = (each.value for each in model.source.proto.graph.metadata_props if each.key == NO_CACHE_KEY)
    return next((f"it has no KV cache, since with one shapewise {each}" for each in reasons), None)


def _what_it_is(model: SizedModel) -> str:
    if (checkpoint := model.source.checkpoint) is None:
        return "no input of tokens and past has a matching output"
    return why_no_cache(model) or f"it is a {checkpoint.architecture}, which `shapewise fit` and `cost` can size"


def _parameters_of(products: Iterable[Product]) -> int:
    return sum(count for _, count in {each.whole for each in products})
