"""Which of transformers' classes a configuration is for."""

from __future__ import annotations

from collections.abc import Iterator
from difflib import get_close_matches
from typing import Any

import torch

from shapewise.errors import ModelError, import_extra
from shapewise.io.trace_cache.faults import note_error

# Where a configuration names no class: a model that generates has its head, and any other is its base model.
_GENERATING = ("SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "MULTIMODAL_LM", "CAUSAL_LM")
_OLD_HEAD = "WithLMHeadModel"


def choose_class(config: Any, entries: dict[str, Any]) -> tuple[Any, Any]:
    """The class that `architectures` names, and the part of the configuration that it takes."""
    names = entries.get("architectures")
    if not names:
        return _natural_class(config), config
    for name in names:
        for found in _spelled(name, config):
            # A class may take only a part, such as the decoder of a vision-language model, whatever Auto lists it for.
            parts = [config, *(getattr(config, key, None) for key in config.sub_configs if entries.get(key))]
            parts.sort(key=lambda part: type(part) is not found.config_class)
            for part in (part for part in parts if _suits(found, part)):
                return found, part
    for found in _spelled(names[0], config):
        if twin := _twin_of(found, config, entries):
            return twin, config
    nearest = get_close_matches(names[0], automatic_classes(config.model_type), 1, 0)
    version = import_extra("transformers", "transformers").__version__
    raise ModelError(
        f"`architectures` names {names[0]!r:.60}, which transformers {version} does not have for this model type, "
        "and a repository's own code is never run" + "".join(f": if it is a {each}, say so there" for each in nearest)
    )


def automatic_classes(kind: str) -> set[str]:
    """The names of the classes that transformers' Auto classes build for a model type."""
    listed = (table.get(kind, ()) for table in _tasks())
    return {name for each in listed for name in ([each] if isinstance(each, str) else each)}


def _tasks() -> list[dict[str, Any]]:
    """For each Auto class, the name of the class that it builds for each model type."""
    members = vars(import_extra("transformers.models.auto.modeling_auto", "transformers"))
    return [table for name, table in members.items() if name.startswith("MODEL_") and name.endswith("_NAMES")]


def _twin_of(found: Any, config: Any, entries: dict[str, Any]) -> Any:
    """This model type's own class, where another type's is named (LlamaForCausalLM for mistral) and has its weights."""
    transformers = import_extra("transformers", "transformers")

    def weights(model_class: Any, settings: Any) -> dict[str, Any]:
        with torch.device("meta"):
            return {name: each.shape for name, each in model_class(settings).named_parameters()}

    for table in _tasks():
        if found.__name__ in table.values() and isinstance(own := table.get(config.model_type), str):
            twin, others = getattr(transformers, own), {key: entries[key] for key in entries.keys() - {"model_type"}}
            try:
                if weights(twin, config) == weights(found, found.config_class(**others)):
                    return twin
            except Exception as error:  # the configuration may mean nothing to the other class
                note_error(error)
    return None


def _spelled(name: str, config: Any) -> Iterator[Any]:
    """The class for a name, allowing for old spellings: LLaMAForCausalLM, MPTForCausalLM, T5WithLMHeadModel."""
    transformers = import_extra("transformers", "transformers")
    for each in dir(transformers):
        if each.lower() == name.lower() and not each.islower():
            found = getattr(transformers, each)
            if isinstance(found, type) and not each.endswith("PreTrainedModel"):
                if getattr(found, "is_dummy", False):
                    found()  # raises, with the package that it lacks
                if issubclass(found, transformers.PreTrainedModel):
                    yield found
    if name.lower() == (type(config).__name__.removesuffix("Config") + _OLD_HEAD).lower():
        yield from _mapped(config, _GENERATING)


def _suits(found: Any, config: Any) -> bool:
    return type(config) is found.config_class or found.__name__ in automatic_classes(getattr(config, "model_type", ""))


def _natural_class(config: Any) -> Any:
    transformers = import_extra("transformers", "transformers")
    # BERT has a causal head too, for a configuration that says it is a decoder.
    is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not (
        config.is_encoder_decoder or getattr(config, "is_decoder", False)
    )
    for found in () if is_encoder else _mapped(config, _GENERATING):
        return found
    if type(config) in transformers.MODEL_MAPPING:
        bases = transformers.MODEL_MAPPING[type(config)]
        return bases[0] if isinstance(bases, tuple) else bases
    names = sorted(automatic_classes(config.model_type))
    if len(names) != 1:
        choice = f", such as {' or '.join(names)}" if names else ""
        raise ModelError(f"{config.model_type} has no base model: name a class in `architectures`{choice}")
    return getattr(transformers, names[0])


def _mapped(config: Any, tasks: tuple[str, ...]) -> Iterator[Any]:
    transformers = import_extra("transformers", "transformers")
    for task in tasks:
        mapping = getattr(transformers, f"MODEL_FOR_{task}_MAPPING")
        if type(config) in mapping and _suits(found := mapping[type(config)], config):
            yield found
