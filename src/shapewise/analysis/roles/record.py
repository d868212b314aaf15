"""The record of roles."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

BATCH, SEQUENCE, PAST, TOTAL, HEIGHT, WIDTH = OF_SYMBOLS = "batch", "sequence", "past", "total", "height", "width"
TOKENS, POSITIONS, MASK = OF_INPUTS = "tokens", "positions", "mask"
CACHE, LOGITS = "cache", "logits"

ADDITIVE = "-inf"  # the padding of a mask that is added to the scores as it is
PADDINGS = "0", "1", ADDITIVE

_MOST_NAMED = 4


@dataclass(frozen=True)
class Roles:
    """What a model's symbols, inputs and outputs are for. What cannot be told is left out, or is None."""

    symbols: Mapping[str, str]  # each is the batch, sequence, past, total (the past and the sequence), height or width
    tokens: tuple[str, ...]  # the inputs that hold token ids
    positions: tuple[str, ...]
    masks: Mapping[str, str | None]  # for each, the value that means padding: "0", "1" or "-inf"
    cache: Mapping[str, str]  # each input of the KV cache or of other state, and the output that replaces it
    logits: str | None
    token_axis: int | None  # of the logits

    def __str__(self) -> str:
        return "\n".join(self.lines())

    def lines(self) -> list[str]:
        """One for the symbols and one for the tensors, where any has a role."""
        masks = [name if value is None else f"{name} ({value} is padding)" for name, value in self.masks.items()]
        caches = list(self.cache) if len(self.cache) < 2 else [f"{len(self.cache)} inputs"]
        of_symbols = {role: self.symbols_for(role) for role in OF_SYMBOLS}
        of_tensors: dict[str, Sequence[str]] = {
            TOKENS: self.tokens,
            POSITIONS: self.positions,
            MASK: masks,
            "KV cache" if of_symbols[PAST] else CACHE: caches,
            LOGITS: [] if self.logits is None else [self.logits],
        }
        return [line for line in (_line(of_symbols), _line(of_tensors)) if line]

    def symbols_for(self, role: str) -> list[str]:
        """The symbols that have this role. An encoder-decoder has two sequences, and CLIP has two batches."""
        return [name for name, own in self.symbols.items() if own == role]


def _line(names: Mapping[str, Sequence[str]]) -> str:
    def listed(each: Sequence[str]) -> str:
        return ", ".join(each[:_MOST_NAMED]) + (f" and {len(each) - _MOST_NAMED} more" if each[_MOST_NAMED:] else "")

    return "; ".join(f"{role}: {listed(each)}" for role, each in names.items() if each)
