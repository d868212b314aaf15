"""An amount of memory, and what counts against it."""

from __future__ import annotations

from dataclasses import dataclass
from fractions import Fraction

from shapewise.units import read_bytes, read_share


@dataclass(frozen=True)
class Budget:
    memory: int
    headroom: Fraction = Fraction(0)  # the share of it that must stay free
    weights: bool = True  # False where they lie elsewhere, as in flash

    @staticmethod
    def read(memory: object, headroom: object, weights: object) -> Budget:
        return Budget(read_bytes(memory), read_share(headroom), bool(weights))

    @property
    def usable(self) -> int:
        return int(self.memory * (1 - self.headroom))

    def to_dict(self) -> dict[str, object]:
        return {"memory": self.memory, "headroom": float(self.headroom), "weights": self.weights}
