"""An amount of memory, and what counts against it."""

from __future__ import annotations

from dataclasses import dataclass
from fractions import Fraction

from shapewise.units import read_bytes, read_share

# What a verdict is for: onnxruntime's process, eager torch, or one arena that holds the live tensors and no more.
ONNXRUNTIME, TORCH, ARENA = RUNTIMES = ("onnxruntime", "torch", "arena")
IN_WORDS = {ONNXRUNTIME: "onnxruntime", TORCH: "eager torch", ARENA: "an arena"}


@dataclass(frozen=True)
class Budget:
    memory: int
    headroom: Fraction = Fraction(0)  # the share of it that must stay free
    weights: bool = True  # False where they lie elsewhere, as in flash
    runtime: str = ARENA

    @staticmethod
    def read(memory: object, headroom: object, weights: object, runtime: str = ARENA) -> Budget:
        return Budget(read_bytes(memory), read_share(headroom), bool(weights), runtime)

    @property
    def usable(self) -> int:
        return int(self.memory * (1 - self.headroom))

    def to_dict(self) -> dict[str, object]:
        return {"memory": self.memory, "headroom": float(self.headroom), "weights": self.weights}
