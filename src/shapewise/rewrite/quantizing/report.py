"""What was quantised, what stayed in float, and what that did to the outputs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Final

from shapewise.analysis import SizedModel
from shapewise.analysis.sizes import spelt
from shapewise.dims import Size
from shapewise.results.documents import attributes_of
from shapewise.results.pass_report import Kind, Report, Section
from shapewise.rewrite.quantizing.forms import Form
from shapewise.runtime.deviation import Deviation, OutputError
from shapewise.units import counted, in_bytes

# The error from which little of an output is left: zeros have 1, and unrelated numbers 1.4. A small language model
# that still writes well can have 0.55 on made-up tokens.
DESTROYED = 0.85
_LARGE = 0.2
_MOST_OUTPUTS = 8
_HOW = {
    Form.DYNAMIC: "MatMulInteger, with one range for the activations",
    Form.SMOOTHED: "MatMulInteger, with outlier channels moved into the weights",
    Form.ROWS: "MatMulInteger, with a scale for each row of the activations",
    Form.COLUMNS: "MatMul, by weights that are dequantised",
    Form.BLOCKS_4: "MatMulNBits, in 4 bits",
    Form.BLOCKS_8: "MatMulNBits, in 8 bits",
}
_ERROR_COLUMNS: Sequence[tuple[str, Kind]] = (
    ("Output", "name"),
    ("Error", "number"),
    ("Cosine", "number"),
    ("Same choice", "number"),
)


@dataclass(frozen=True)
class InFloat:
    tensor: str
    bytes: int
    reason: str


@dataclass(frozen=True)
class Quantization(Report):
    type: str
    products: Mapping[Form, int]
    partly_in_float: int  # the products that keep their outlier channels in float
    tables: int  # of embeddings
    tied: int  # the tables that a product reads too
    in_float: tuple[InFloat, ...]  # the matrices, the largest first
    bytes_before: Size  # of the original's weights
    bytes_after: Size
    outside_standard: tuple[str, ...]  # operators that it wrote although the target is standard ONNX
    deviation: Deviation | None = None
    unmeasured: str | None = None  # why there is none

    @property
    def has_changed(self) -> bool:
        return bool(self.products or self.tables)

    @property
    def worst(self) -> OutputError | None:
        return self.deviation.worst if self.deviation else None

    @property
    def error(self) -> float | None:
        """That of the worst output."""
        return self.worst.error if self.worst else None

    @property
    def damage(self) -> str | None:
        """A sentence, where the result is of no use."""
        if not (worst := self.worst) or (worst.error or 0) < DESTROYED:
            return None
        advice = "Try --quantize int8" if self.type == "int4" else "Leave it in float"
        advice += "" if self.deviation and self.deviation.given else ", or judge it on real inputs"
        return f"quantising destroyed output {worst.name!r}: its error is {_percent(worst.error)}. {advice}"

    def entries(self, after: SizedModel) -> dict[str, object]:
        products = {form.value: self.products.get(form, 0) for form in Form}
        return {"quantization": attributes_of(self) | {"products": products, "error": self.error}}

    def sections(self, after: SizedModel) -> Iterator[Section]:
        yield self._what_changed() if self.has_changed else self._nothing_changed()
        if self.in_float:
            yield self._what_stayed()
        if self.deviation:
            yield self._errors(self.deviation)
        elif self.unmeasured:
            yield Section("The error is not known", warnings=[self.unmeasured], is_warning=True)

    def _nothing_changed(self) -> Section:
        return Section(
            "Nothing was quantised", "no MatMul, Gemm or Gather has a float weight that suits", is_warning=True
        )

    def _what_changed(self) -> Section:
        rows = [(counted(count, "product"), how) for form, how in _HOW.items() if (count := self.products.get(form))]
        if self.partly_in_float:
            rows.append((f"{self.partly_in_float:,} of them", "with their outlier channels in float"))
        tables = {"stored once, with the output layer": self.tied, "looked up in integers": self.tables - self.tied}
        rows += [(counted(count, "embedding"), how) for how, count in tables.items() if count]
        old, new = self.bytes_before, self.bytes_after
        sizes = (
            f"weights of {in_bytes(old)} now take {in_bytes(new)}"
            if isinstance(old, int) and isinstance(new, int)
            else ""
        )
        own = f"The result is no longer standard ONNX: it needs onnxruntime's {' and '.join(self.outside_standard)}."
        columns: Final = (("", "number"), ("", "prose"))
        return Section(
            f"Quantised to {self.type}", sizes, columns, rows, warnings=[own] if self.outside_standard else []
        )

    def _what_stayed(self) -> Section:
        alike: dict[str, list[InFloat]] = {}
        for each in self.in_float:
            alike.setdefault(each.reason, []).append(each)
        rows = [
            (first.tensor, f"+{len(others):,}" if others else "", in_bytes(sum(x.bytes for x in alike[why])), why)
            for why, (first, *others) in alike.items()
        ]
        columns: Final = (("", "name"), ("", "aside"), ("", "number"), ("", "prose"))
        return Section("Still in float", "beside biases, norms and other vectors", columns, rows)

    def _errors(self, deviation: Deviation) -> Section:
        on = f"on the given {', '.join(deviation.given)}" if deviation.given else "on made-up inputs"
        ranked = sorted(deviation.outputs, key=lambda each: -(each.error or 0))
        rows = [
            (x.name, _percent(x.error), "-" if x.cosine is None else f"{x.cosine:.4f}", _percent(x.agreement))
            for x in ranked[:_MOST_OUTPUTS]
        ]
        notes = [f"{counted(len(rest), 'other output')} moved less."] if (rest := ranked[_MOST_OUTPUTS:]) else []
        if (self.error or 0) > _LARGE and not self.damage:
            check = "Try it on your task" if deviation.given else "Real inputs often show less: give some with --inputs"
            notes.append(f"That is large. {check}" + (". int8 is closer." if self.type == "int4" else "."))
        shown = None if any(x.agreement is not None for x in ranked) else -1
        return Section(
            "Error against the original",
            on + (f", at {spelt(deviation.sizes)}" if deviation.sizes else ""),
            _ERROR_COLUMNS[:shown],
            [row[:shown] for row in rows],
            notes,
            [f"{damage[0].upper()}{damage[1:]}."] if (damage := self.damage) else [],
            is_warning=damage is not None,
        )


def _percent(share: float | None) -> str:
    return "-" if share is None else "over 1,000%" if share > 10 else f"{share:.1%}"
