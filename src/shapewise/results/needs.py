"""What counts against a memory budget, in each runtime that a verdict can be for."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache, partial

from shapewise.analysis import SizedModel
from shapewise.analysis.branches import at_larger_branches
from shapewise.analysis.replayed import Replayed
from shapewise.cost.devices import accelerator_of
from shapewise.cost.placeholders import known_part
from shapewise.dims import Size, maximum
from shapewise.errors import UsageError, not_found
from shapewise.io.training import Training
from shapewise.memory.budget import ARENA, ONNXRUNTIME, RUNTIMES, TORCH, Budget
from shapewise.memory.margins import (
    CPU_MARGIN_IN_WORDS,
    cudnn_workspace,
    gpu_margin,
    gpu_margin_in_words,
)
from shapewise.results.footprint import estimate_for
from shapewise.results.many_sizes import ManySizes
from shapewise.units import in_bytes, read_bytes


def runtime_for(model: SizedModel, asked: str | None) -> str:
    """The runtime that a verdict is for. By default it is the one that runs the model, if that can be counted."""
    own = ONNXRUNTIME if model.source.is_onnx else TORCH
    if asked is None:
        return ARENA if uncounted_what_if(model, own) else own
    if not isinstance(asked, str) or asked not in RUNTIMES:
        raise not_found("runtime", asked, RUNTIMES)
    if asked not in (own, ARENA):
        kind = "an ONNX model" if model.source.is_onnx else "a torch program"
        raise UsageError(f"{asked} does not run {model.source.name}, which is {kind}: the runtime is {own} or {ARENA}")
    if reason := uncounted_what_if(model, asked):
        raise UsageError(f"{reason}: leave that what-if out, or use the runtime {ARENA}")
    return asked


def memory_for(memory: object, device: str | None, *, is_step: bool) -> int:
    """The bytes that a verdict is about: those given, or else the device's, as its driver reports them."""
    if device is not None and not is_step:
        raise UsageError(
            "what inference takes on a GPU depends on the engine, so fit takes a device only with --train. For a"
            " language model use llm, and for the tensors alone give --memory and --runtime arena"
        )
    if memory is not None:
        return read_bytes(memory)
    accelerator = accelerator_of(device)
    if accelerator is None or accelerator.memory is None:
        lack = "fit needs an amount" if device is None else f"{device!r} does not say how much memory it has"
        raise UsageError(f"{lack}: give --memory, as in --memory 24GiB" + ", or a --device such as h100" * is_step)
    return accelerator.memory


def uncounted_what_if(model: SizedModel, runtime: str) -> str | None:
    """Why a what-if describes something else than this runtime, if it does."""
    derivation = model.derivation
    if runtime != ARENA and derivation.what_if.shared:
        return f"{runtime} shares no KV cache by default"
    dtypes = {fact.dtype for fact in model.trace.facts.values()} if derivation.what_if.float_type else ()
    if runtime == ONNXRUNTIME and any(derivation.widths.dtype(dtype) != dtype for dtype in dtypes):
        return "what onnxruntime takes for another float type depends on the casts in the converted model"
    return None


@lru_cache(16)  # one object for each budget, by which a model remembers its worst case
def count_for(budget: Budget) -> Callable[[SizedModel], Size]:
    """`needed_by`, in the form that a search over sizes takes."""
    count = partial(needed_by, budget=budget)
    if budget.runtime != ONNXRUNTIME:
        return count

    def in_one_session(model: SizedModel, ranged: SizedModel) -> Size:
        return _in_onnxruntime(at_larger_branches(model), budget, ManySizes.of(ranged))

    return Replayed(count, lambda model: estimate_for(at_larger_branches(model)).allocated, in_one_session)


def needed_by(model: SizedModel, budget: Budget) -> Size:
    """The bytes that count against the budget, whichever branches the data takes, and at any size in a range."""
    if model.ranges:
        return model.worst(count_for(budget)).value
    model = at_larger_branches(model)
    if budget.runtime == ONNXRUNTIME:
        return _in_onnxruntime(model, budget)
    if budget.runtime == TORCH and model.source.step:
        peak = model.peak_memory + margin_of(model, model.source.step.training)
    elif budget.runtime == TORCH:
        peak = model.derivation.eager_run.resident(model.figure, model.weight_bytes)
    else:
        peak = model.peak_memory
    return peak + (model.weight_bytes if budget.weights else 0)


def margin_of(model: SizedModel, training: Training) -> Size:
    """What a step of training takes on its device, beyond its weights and its other tensors."""
    held = model.weight_bytes + model.peak_memory
    if known_part(held) != held:
        return 0  # the peak is unknown already
    if accelerator_of(training.device):
        workspaces = cudnn_workspace(model.derivation.trace, model.derivation.widths)
        return gpu_margin(held, training.devices) + maximum(0, *map(model.figure, workspaces))
    return model.derivation.cpu_margin.beside(held, model.figure)


def margin_in_words(training: Training) -> str:
    return gpu_margin_in_words(training.devices) if accelerator_of(training.device) else CPU_MARGIN_IN_WORDS


def least_needed_by(model: SizedModel, budget: Budget) -> Size:
    """No more than what the model takes. It is lower than `needed_by` only for onnxruntime, whose arena may waste."""
    if budget.runtime != ONNXRUNTIME:
        return needed_by(model, budget)
    estimate = estimate_for(at_larger_branches(model))
    return estimate.session + estimate.rise_low


def _in_onnxruntime(model: SizedModel, budget: Budget, many: ManySizes | None = None) -> Size:
    estimate = estimate_for(model, many)
    running = estimate.session + estimate.rise_high
    return maximum(estimate.loading, running) if budget.weights else running - model.weight_bytes


def overhead_advice(model: SizedModel, budget: Budget) -> str | None:
    """What to say of a budget that the runtime would use up on its own, as it would a microcontroller's."""
    if budget.runtime != ONNXRUNTIME:
        return None
    overhead = estimate_for(model).session - model.weight_bytes
    if not isinstance(overhead, int) or overhead < budget.usable:
        return None
    return (
        f"Beside the weights, onnxruntime takes {in_bytes(overhead)} before any run. For a runtime that follows"
        ' a memory plan, as on a microcontroller, give --runtime arena (runtime="arena" in Python)'
    )
