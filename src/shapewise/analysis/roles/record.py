"""The record of roles."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

BATCH, SEQUENCE, PAST, TOTAL, HEIGHT, WIDTH = OF_SYMBOLS = "batch", "sequence", "past", "total", "height", "width"
TOKENS, POSITIONS, MASK = OF_INPUTS = "tokens", "positions", "mask"
CACHE, LOGITS = "cache", "logits"

ADDITIVE = "-inf"  # the padding of a mask that is added to the scores as it is
PADDINGS = "0", "1", ADDITIVE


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
        parts = [f"{role}: {', '.join(names)}" for role in OF_SYMBOLS if (names := self.symbols_for(role))]
        masks = [name if value is None else f"{name} ({value} is padding)" for name, value in self.masks.items()]
        inputs = {TOKENS: self.tokens, POSITIONS: self.positions, MASK: masks}
        parts += [f"{role}: {', '.join(each)}" for role, each in inputs.items() if each]
        if self.cache:
            title = "KV cache" if self.symbols_for(PAST) else CACHE
            parts.append(f"{title}: {next(iter(self.cache)) if len(self.cache) == 1 else f'{len(self.cache)} inputs'}")
        if self.logits is not None:
            parts.append(f"{LOGITS}: {self.logits}")
        return "; ".join(parts)

    def symbols_for(self, role: str) -> list[str]:
        """The symbols that have this role. An encoder-decoder has two sequences, and CLIP has two batches."""
        return [name for name, own in self.symbols.items() if own == role]
