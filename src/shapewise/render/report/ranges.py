"""What the page says of the ranges that it was asked about. Its sliders are for one size at a time."""

from __future__ import annotations

from shapewise.analysis import SizedModel
from shapewise.analysis.sizes import spelt
from shapewise.memory.budget import IN_WORDS, Budget
from shapewise.render.figures import PEAK
from shapewise.render.text import safe
from shapewise.results.needs import needed_by


def ranges_in_words(asked: SizedModel, runtime: str) -> str | None:
    """None without ranges. The worst cases are left out while they depend on another size."""
    if not asked.ranges:
        return None
    text = f"At {spelt(asked.asked)}, the sliders start where the peak is greatest."
    peak, needed = map(PEAK.number, (asked.peak_memory, needed_by(asked, Budget(0, runtime=runtime))))
    if peak and needed:
        text += f" In the worst case, the peak is {peak}, and the model needs {needed} in {IN_WORDS[runtime]}."
    return safe(f"{text} The figures and the verdict below are for the sliders' sizes alone.")
