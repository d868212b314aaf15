"""What the user allows a result to be, beside the choice of rules."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import NamedTuple

from shapewise.errors import UsageError, not_found

FIRST_OPSET = 11  # the first that can compute with sizes: it has Range and GatherND
STANDARD, ONNXRUNTIME = TARGETS = ("onnx", "onnxruntime")


class Release(NamedTuple):
    """Of onnxruntime."""

    major: int
    minor: int

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}"


OLDEST = Release(1, 23)
# The releases that first loaded a newer opset, each with the newest that it loads.
_NEWEST_OPSETS = {OLDEST: 23, Release(1, 24): 25, Release(1, 25): 26, Release(1, 32): 28}


def first_to_load(opset: int) -> Release:
    """For an opset that no release is known to load, the one after the last that is known."""
    last = max(_NEWEST_OPSETS)
    loading = (release for release, newest in _NEWEST_OPSETS.items() if opset <= newest)
    return min(loading, default=Release(last.major, last.minor + 1))


@dataclass(frozen=True)
class Options:
    target: str = STANDARD  # `onnxruntime` may name its oldest release, as in `onnxruntime:1.32`
    no_padding: bool = False  # attention's masks are all ones
    skip_padding: bool = False  # outputs may become 0 at padded positions
    shared_cache: bool = False  # each past and its present may be one buffer

    def __post_init__(self) -> None:
        if not isinstance(self.target, str) or self.runtime not in TARGETS:
            raise not_found("target", self.target, TARGETS)
        if self._named_release() < OLDEST:
            raise UsageError(f"results are for onnxruntime {OLDEST} and later, so the target cannot be {self.target}")

    @property
    def runtime(self) -> str:
        """The target without its release."""
        return self.target.partition(":")[0]

    def _named_release(self) -> Release:
        if self.target == self.runtime:
            return OLDEST
        if found := re.fullmatch(rf"{ONNXRUNTIME}:(\d+)\.(\d+)(\.\d+)?", self.target):
            return Release(int(found[1]), int(found[2]))
        raise UsageError(f"a target with a release is written as in onnxruntime:1.32, not {self.target!r}")

    def oldest_release(self, opset: int) -> Release:
        """The oldest in which a result at this opset must be right. One that cannot load the opset does not count."""
        return max(self._named_release(), first_to_load(opset))

    def require_loadable(self, own_opset: int, opset: int) -> None:
        """Raising the opset must not shut out a release that the target names."""
        oldest, needed = self.oldest_release(own_opset), first_to_load(opset)
        if self.runtime == ONNXRUNTIME and oldest < needed:
            raise UsageError(
                f"onnxruntime {oldest} cannot load opset {opset}: give a lower one, or --target onnxruntime:{needed}"
            )


STANDARD_FROM, RUNTIME_FROM = 23, 11  # opsets


def has_attention_kernel(options: Options, opset: int) -> bool:
    return opset >= (RUNTIME_FROM if options.runtime == ONNXRUNTIME else STANDARD_FROM)
