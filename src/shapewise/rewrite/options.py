"""What the user allows a result to be, beside the choice of rules."""

from __future__ import annotations

from dataclasses import dataclass

from shapewise.errors import not_found

STANDARD, ONNXRUNTIME = TARGETS = ("onnx", "onnxruntime")


@dataclass(frozen=True)
class Options:
    target: str = STANDARD
    no_padding: bool = False  # every input that is named as a mask is all ones

    def __post_init__(self) -> None:
        if self.target not in TARGETS:
            raise not_found("target", self.target, TARGETS)


STANDARD_FROM, RUNTIME_FROM = 23, 11  # opsets


def has_attention_kernel(options: Options, opset: int) -> bool:
    return opset >= (RUNTIME_FROM if options.target == ONNXRUNTIME else STANDARD_FROM)
