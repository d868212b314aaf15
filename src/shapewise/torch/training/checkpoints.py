"""A step of training a transformers checkpoint, with its own loss and without its weights."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from shapewise.errors import ModelError, UsageError
from shapewise.io.checkpoint import Storage
from shapewise.io.checkpoint_files import CheckpointFiles
from shapewise.io.source import Source
from shapewise.io.training import Training
from shapewise.torch.arguments import Input
from shapewise.torch.checkpoints import describe_checkpoint
from shapewise.torch.checkpoints.building import fetching_nothing
from shapewise.torch.checkpoints.calls import Call
from shapewise.torch.checkpoints.inputs import content_of, parameters_of, value_assumptions
from shapewise.torch.checkpoints.layers import NotRepeatableError
from shapewise.torch.checkpoints.probing import Signature, find_signature
from shapewise.torch.checkpoints.tracing import is_decoder
from shapewise.torch.checkpoints.values import Values
from shapewise.torch.exporting import ModuleError
from shapewise.torch.snapshot import Snapshot
from shapewise.torch.training.losses import NoLossError
from shapewise.torch.training.recorder import STORED
from shapewise.torch.training.tracer import StepTracer, Trainee

_MASK = "attention_mask"
_LABELS = 5  # in a transcript, at the first trace
_OF_EACH_SAMPLE = "next_sentence_label", "sentence_order_label"  # without them, some heads give no loss at all
_UNPADDED = "no text is padded: the option `padded` gives it an attention mask"
_ADVICE = "give `analyze` a module that returns the loss"


def read_checkpoint_step(files: CheckpointFiles, training: Training) -> Source:
    model, checkpoint = describe_checkpoint(files)
    if not is_decoder(model):  # only a table of positions limits its length, and that is a requirement
        checkpoint = replace(checkpoint, context_limit=None)
    _mark_quantized(model, checkpoint.storage)
    call = Call(model)
    with Snapshot(model).restored(), fetching_nothing():  # a run may leave a fake tensor in a buffer
        signature = find_signature(call, is_paired=True)  # a loss pairs each text with its image
    assumptions = [f"no `{name}` is given" for name in content_of(model) if name not in signature.inputs]

    def trace(training: Training) -> Source:
        if training.padded and _MASK not in trainee.inputs:
            raise UsageError(f"{type(model).__name__} takes no attention mask, so it cannot be padded")
        own = trainee if training.padded or not is_decoder(model) else _without_mask(trainee)
        try:
            source = StepTracer(own, training, trace).first()
        except NotRepeatableError:
            source = StepTracer(replace(own, kinds={}), training, trace).first()
        source.proto.graph.name = files.location.name
        return replace(source, checkpoint=checkpoint)

    trainees = _trainees(call, Snapshot(model), signature, assumptions)
    trainee = _first_with_a_loss(trainees, lambda each: StepTracer(each, training, trace))
    trainee = replace(trainee, quantization=checkpoint.storage.quantization)
    return trace(training)


def _mark_quantized(model: Any, storage: Storage) -> None:
    if storage.weights_refusal:
        raise ModelError(f"the bytes of its weights are not known: {storage.weights_refusal}")
    for path, weight in model.named_parameters() if storage.quantization else ():
        if (stored := storage.weights.get(path)) and stored.is_quantized:
            setattr(weight, STORED, stored)


def _without_mask(trainee: Trainee) -> Trainee:
    inputs = {name: each for name, each in trainee.inputs.items() if name != _MASK}
    return replace(trainee, inputs=inputs, assumptions=[*trainee.assumptions, _UNPADDED])


def _trainees(call: Call, original: Snapshot, signature: Signature, assumptions: list[str]) -> Iterator[Trainee]:
    """One for each kind of labels, and then again with values for the inputs, in case its code reads some."""
    model, templates = call.model, signature.layers.templates if signature.layers else {}
    kinds = {path: path for path in templates.values()} | templates
    options = {"return_loss": True} if "return_loss" in parameters_of(model) else {}

    def run(reads_values: bool, tensors: Mapping[str, torch.Tensor]) -> Any:
        for name, tensor in tensors.items():
            for size, length in zip(signature.inputs[name].shape if name in signature.inputs else (), tensor.shape):
                if size in signature.limits and length > signature.limits[size]:
                    raise ModelError(f"it has positions for a {size} of at most {signature.limits[size]}")
        with call.experts.through_loops():
            return call.run(tensors, Values(answers=True) if reads_values else None, **options)

    for reads_values in dict.fromkeys([signature.reads_values, True]):
        for labels in _labels_for(model, signature.inputs):
            inputs = signature.inputs | labels
            example = {size: _LABELS for each in labels.values() for size in each.named_axes.values()}
            assumed = assumptions + (value_assumptions(inputs) if reads_values else [])
            yield Trainee(
                model, original, inputs, partial(run, reads_values), [example | signature.examples], kinds, assumed
            )


def _first_with_a_loss(trainees: Iterable[Trainee], tracer_of: Callable[[Trainee], StepTracer]) -> Trainee:
    failures, runs_without_labels = [], False
    for trainee in trainees:
        try:
            tracer_of(trainee).try_out(trainee.examples[0])
        except NoLossError:
            runs_without_labels = True
        except ModuleError as error:
            failures.append(error)
        else:
            return trainee
    if not runs_without_labels:
        raise failures[0]
    model, name = trainee.module, type(trainee.module).__name__
    if failures:
        raise ModelError(f"no labels were found that {name} takes: {_ADVICE}. With the first kind, {failures[0]}")
    if model.base_model is model:
        raise ModelError(f"{name} has no loss of its own: name a class with a head in `architectures`, or {_ADVICE}")
    raise ModelError(f"no inputs were found for which {name} gives a loss: {_ADVICE}")


def _labels_for(model: Any, inputs: Mapping[str, Input]) -> Iterator[dict[str, Input]]:
    parameters, first = parameters_of(model), next(iter(inputs.values()))
    each_sample = Input(first.shape[:1], torch.int64)
    if "start_positions" in parameters:
        yield {"start_positions": each_sample, "end_positions": each_sample}
    if "labels" in parameters:
        shapes = [inputs[name].shape for name in ("decoder_input_ids", "input_ids") if name in inputs][:1]
        shapes.append(each_sample.shape)
        shapes += [(x.shape[0], *x.shape[-2:]) for name, x in inputs.items() if name == "pixel_values"]  # each pixel's
        shapes.append((*each_sample.shape, "labels_seq"))  # a transcript
        if getattr(model.config, "problem_type", None) in ("regression", "multi_label_classification") or (
            getattr(model.config, "num_labels", None) == 1
        ):
            yield {"labels": Input((*each_sample.shape, model.config.num_labels), model.dtype)}
        others = {name: each_sample for name in _OF_EACH_SAMPLE if name in parameters}
        yield from ({"labels": Input(shape, torch.int64), **others} for shape in shapes)
    yield {}  # it may learn from its inputs alone
