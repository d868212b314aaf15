"""The pass behind `--shared-cache`: each past of a KV cache and its present may be bound to one buffer."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from shapewise.analysis import SizedModel
from shapewise.analysis.lazy import opset_of
from shapewise.graph.build import standard
from shapewise.graph.metadata import SHARED_CACHE
from shapewise.results.pass_report import Report, Section
from shapewise.rewrite.engine.edit import Refusal
from shapewise.rewrite.options import ONNXRUNTIME, RUNTIME_FROM
from shapewise.rewrite.request import Done, Request
from shapewise.rewrite.shared_cache.calls import FEWEST_KEYS_TO_STACK
from shapewise.rewrite.shared_cache.decoder import LENGTH_AXIS, Unshareable, decoder_of, shared_already
from shapewise.rewrite.shared_cache.reasons import why_no_kernel
from shapewise.rewrite.shared_cache.sharing import Sharing
from shapewise.runtime.buffers import Buffers
from shapewise.runtime.session import operators_in
from shapewise.units import counted


@dataclass(frozen=True)
class SharedCache(Report):
    pairs: Mapping[str, str]  # each past, and the present that may have the same buffer
    mask: str | None = None  # which gives the length. None where the model could share them already
    copied: tuple[str, ...] = ()  # the pasts that no kernel writes in place

    def entries(self, after: SizedModel) -> dict[str, object]:
        return {"buffers": self}

    def sections(self, after: SizedModel) -> Iterator[Section]:
        remark = f"{counted(len(self.pairs), 'past')} may share a buffer with the present"
        if self.mask is None:
            yield Section("Shared KV cache", remark, notes=["The model allowed that already, so nothing changed."])
            return
        capacity = (after.shape(next(iter(self.pairs))) or ())[LENGTH_AXIS]
        notes = [
            f"{capacity} is now the buffers' capacity, and a present is at least that long.",
            f"{self.mask} must be exactly as long as the past and the new tokens.",
            "After a past, the result fails if a row of it has a token and ends in padding.",
        ]
        warnings = [f"No kernel writes these in place, so each run copies them: {', '.join(self.copied)}"]
        yield Section("Shared KV cache", remark, notes=notes, warnings=warnings if self.copied else [], is_warning=True)


def require_shareable(request: Request) -> None:
    """Refuse what is known to fail, before the rules take their time."""
    if request.options.runtime != ONNXRUNTIME:
        raise Unshareable("only onnxruntime's kernels write in place, so it needs --target onnxruntime")
    if request.budget is not None:
        raise Unshareable("a memory budget is not planned for buffers that are bound, so leave out --memory")
    if max(opset_of(request.before), request.opset or 0) < RUNTIME_FROM:
        raise Unshareable(f"fused attention needs --opset {RUNTIME_FROM}")
    if not request.before.roles.cache:
        raise Unshareable("the model has none. Export it with its past keys and values as inputs and outputs")


def share_cache(model: SizedModel, request: Request) -> Done | None:
    if not request.options.shared_cache:
        return None
    if pairs := shared_already(model, request.before.roles):
        return Done(model, SharedCache(pairs))
    domains = {standard(domain) for domain, name in operators_in(model.source.proto) if name.endswith("Attention")}
    if not domains:
        raise Unshareable("no attention is fused. Without --shared-cache, the report says why")
    if domains == {""}:
        raise Unshareable("the standard Attention operator cannot write in place. Export at an opset below 23")
    decoder = decoder_of(model, request.before)
    sharing = Sharing(decoder, request.options.oldest_release(opset_of(model)))
    if not sharing.kernels:
        raise Unshareable(f"no kernel can write it in place: {why_no_kernel(sharing.editor, decoder, request.before)}")
    sharing.editor.metadata[SHARED_CACHE] = json.dumps({"mask": decoder.mask, "pairs": decoder.pairs})
    try:
        result = sharing.result()
    except Refusal as refusal:
        raise Unshareable(str(refusal)) from None
    buffers = Buffers(decoder.pairs, decoder.mask, decoder.new, FEWEST_KEYS_TO_STACK)
    return Done(result, SharedCache(decoder.pairs, decoder.mask, tuple(sharing.copied)), buffers=buffers)
