"""One call of a transformers model, without a KV cache."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import torch

from shapewise.exporting.exportable import Exportable, Tensors
from shapewise.torch.checkpoints.building import levels_of
from shapewise.torch.checkpoints.calls import Call, without_cache
from shapewise.torch.checkpoints.inputs import parameters_of
from shapewise.torch.checkpoints.probing import find_signature
from shapewise.torch.exporting import blaming_its_line
from shapewise.torch.outputs import named_outputs


class Forward(Exportable):
    """Its inputs are those that a copy of the model without weights is found to take."""

    def __init__(self, model: Any) -> None:
        with blaming_its_line(f"cannot export {type(model).__name__}"), torch.device("meta"):
            twin = type(model)._from_config(copy.deepcopy(model.config))  # noqa: SLF001 (what the Auto classes call)
        signature = find_signature(Call(twin.to("meta", model.dtype).eval()))
        inputs = dict(signature.inputs)
        has_segments = any((getattr(each, "type_vocab_size", 0) or 0) > 1 for each in levels_of(model.config))
        if has_segments and "token_type_ids" in parameters_of(model) and "input_ids" in inputs:
            inputs["token_type_ids"] = inputs["input_ids"]
        self._options = without_cache(model)
        super().__init__(model, inputs, signature.examples)
        if any(getattr(each, "image_size", None) for each in levels_of(model.config)):
            self.stated = {name: signature.usual[name] for name in ("height", "width") if name in self.example}

    def call(self, inputs: Tensors) -> Tensors:
        with self.repeating(None):
            result = self.module(**inputs, **self._options)
        if isinstance(result, Mapping) and any(map(torch.is_tensor, result.values())):  # leave out its towers' own
            result = {name: each for name, each in result.items() if not isinstance(each, Mapping)}
        return named_outputs(result, inputs)
