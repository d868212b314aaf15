"""A decoder with its KV cache, in one graph for the prompt and for each step. For a prompt, the past is empty."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from shapewise.errors import ModelError
from shapewise.exporting.exportable import Case, Exportable, Point, Tensors, as_arrays
from shapewise.runtime.session import RunRefused
from shapewise.runtime.varied import InputMaker
from shapewise.torch.arguments import Input
from shapewise.torch.checkpoints.caches import CACHE, State, cache_keyword, held_by, new_cache, refilled, states_of
from shapewise.torch.checkpoints.inputs import parameters_of
from shapewise.torch.patches.internals import transformers_patches

PAST, PRESENT = "past_key_values", "present"
_EXAMPLE = {"batch": 2, "seq": 3, "past": 5}
# A prompt, one token, a second chunk, a prompt of one token, and a longer prompt with a step after it.
_POINTS = ((1, 7, 0), (1, 1, 7), (3, 4, 9), (2, 1, 0), (2, 19, 0), (2, 1, 19))
_SINGULAR = {"keys": "key", "values": "value"}


class NoCacheError(ModelError):
    pass


class Decoder(Exportable):
    def __init__(self, model: Any) -> None:
        super().__init__(model, {}, _EXAMPLE)
        self._fixed: Point = {}
        self._keyword, self._takes = cache_keyword(model), parameters_of(model)
        try:
            with self.running():
                self._probed, states = self._probe()
        except RunRefused as refusal:
            raise ModelError(f"cannot export {self.name} with a KV cache: {refusal}") from None
        if not states:
            raise NoCacheError(f"{self.name} gives no KV cache")
        self._windows = sorted({each.most + 1 for each in states if each.most})
        # The export keeps every token, and a sliding window is left to the mask.
        self._states = {self._name_of(each): replace(each, most=None) for each in states}
        self._grows = any(each.axis is not None for each in states)
        if not self._grows:  # the mask is then as long as its caller likes
            self.example["total"] = self.example.pop("past") + self.example["seq"]
            if "attention_mask" not in self._takes:
                del self.example["total"]
        self.inputs = self._token_inputs() | {f"{PAST}.{name}": self._input_for(x) for name, x in self._states.items()}

    def _probe(self) -> tuple[Any, list[State]]:
        batch, length = _EXAMPLE["batch"], _EXAMPLE["past"]
        ids = torch.zeros(batch, length, dtype=torch.int64, device=self.device)
        kept = {CACHE: self._step({"input_ids": ids}, self._new_cache())[1]}
        return kept, states_of(kept, batch, length)

    def _new_cache(self) -> Any:
        return new_cache(self.module)

    def _name_of(self, state: State) -> str:
        layer, _, kind = state.name.rpartition(".")
        return f"{layer}.{_SINGULAR.get(kind, kind)}".lstrip(".")

    def _token_inputs(self) -> dict[str, Input]:
        lengths = {"input_ids": "seq", "attention_mask": "past+seq" if self._grows else "total", "position_ids": "seq"}
        return {name: Input(("batch", x), torch.int64) for name, x in lengths.items() if name in self._takes}

    def _input_for(self, state: State) -> Input:
        if state.one_sequence[0] != 1 or state.group != 1:
            raise ModelError(f"cannot export {self.name}: the form of {state.name} in its cache is not understood")
        dims = ("past" if axis == state.axis else size for axis, size in enumerate(state.one_sequence[1:], 1))
        return Input(("batch", *dims), state.dtype)

    def _step(self, tokens: Tensors, cache: Any) -> tuple[torch.Tensor, Any]:
        if "attention_mask" in tokens and not self._grows:  # a state has no place for the earlier tokens' part
            tokens = tokens | {"attention_mask": tokens["attention_mask"][:, -tokens["input_ids"].shape[1] :]}
        result = self.module(**tokens, **{self._keyword: cache}, use_cache=True, return_dict=True)
        return result["logits"], result.get(self._keyword, cache)

    def call(self, inputs: Tensors) -> Tensors:
        states, pasts = list(self._states.values()), [inputs[f"{PAST}.{name}"] for name in self._states]
        length = next((x.shape[state.axis] for state, x in zip(states, pasts) if state.axis is not None), 1)
        # A recurrent state is written in place, which an input must not be.
        pasts = [x.clone() if state.axis is None else x for state, x in zip(states, pasts)]
        tokens = {name: x for name, x in inputs.items() if not name.startswith(f"{PAST}.")}
        cache = refilled(self._probed, states, pasts, length)[CACHE]
        with self.repeating(cache):
            logits, cache = self._step(tokens, cache)
        return {"logits": logits} | {f"{PRESENT}.{name}": x for name, x in self._held(cache).items()}

    def call_eagerly(self, inputs: Tensors) -> Tensors:
        with transformers_patches():  # under which a sliding window keeps every token
            return self.call(inputs)

    def _held(self, cache: Any) -> Tensors:
        return dict(zip(self._states, held_by({CACHE: cache}, list(self._states.values()))))

    def fix(self, sizes: Point) -> None:
        super().fix(sizes)
        self._fixed = sizes

    def points(self) -> list[Point]:
        beyond_windows = [(1, 2, window + 1) for window in self._windows]
        points = (dict(zip(_EXAMPLE, each)) for each in (*_POINTS, *beyond_windows))
        totals = (each | {"total": each["past"] + self._fixed.get("seq", each["seq"])} for each in points)
        return [{name: each.get(name, 1 + 5 * at) for name in self.example} for at, each in enumerate(totals)]

    def case(self, sizes: Point, maker: InputMaker, seed: int) -> Case:
        """The logits come from the model with its own cache, as `generate` calls it, and not from `call`."""
        every = {"past": seed % 2 * _EXAMPLE["past"], **sizes, **self._fixed}
        every["past"] = every["total"] - every["seq"] if "total" in every else every["past"]
        if every["past"] < 0:
            raise RunRefused("the mask is shorter than the new tokens")
        earlier, new = self._text(every["batch"], every["past"], every["seq"], seed)
        with self.running():
            context, constant = self._context(every, seed)
            cache = self._step(earlier | context, self._new_cache())[1] if every["past"] else self._new_cache()
            logits = self._step(new | context, cache)[0]
        feeds = new | {name: x for name, x in context.items() if name in self.inputs}
        for name, state in self._states.items():
            feeds[f"{PAST}.{name}"] = torch.zeros(state.shape(every["batch"], 0), dtype=state.dtype, device=self.device)
        feeds |= constant
        with self.running():
            presents = self.call_eagerly(feeds | earlier) if every["past"] else {}
            feeds |= {name.replace(PRESENT, PAST): x for name, x in presents.items() if name != "logits"}
            return Case(sizes, as_arrays(feeds), as_arrays(self.call_eagerly(feeds) | {"logits": logits}))

    def _context(self, sizes: Point, seed: int) -> tuple[Tensors, Tensors]:
        """What each step takes beside the tokens, and the pasts that no step changes."""
        return {}, {}

    def _text(self, batch: int, past: int, seq: int, seed: int) -> tuple[Tensors, Tensors]:
        """The inputs for the earlier tokens and for the new ones. Rows after the first are padded on the left."""
        rng, total = np.random.default_rng(seed), past + seq
        ids = rng.integers(self.module.get_input_embeddings().weight.shape[0], size=(batch, total))
        mask = (np.arange(total) >= np.minimum(np.arange(batch), (past or seq) - 1)[:, None]).astype(np.int64)
        positions = np.maximum(mask.cumsum(1) - 1, 0)

        def part(start: int, end: int) -> Tensors:
            seen = mask[:, :end]
            arrays = {"input_ids": ids[:, start:end], "attention_mask": seen, "position_ids": positions[:, start:end]}
            return self.as_tensors({name: x for name, x in arrays.items() if name in self.inputs})

        return part(0, past), part(past, total)
