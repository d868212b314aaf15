"""What every pass takes, and what it gives back."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Set
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeAlias

from shapewise.analysis import SizedModel
from shapewise.analysis.branches import at_larger_branches
from shapewise.analysis.fitting import require_settled
from shapewise.analysis.followers import completed
from shapewise.dims import Size
from shapewise.io.source import Source
from shapewise.memory.budget import Budget
from shapewise.results.pass_report import Report
from shapewise.rewrite.engine.registry import Selection
from shapewise.rewrite.memory.token_axis import Logits
from shapewise.rewrite.options import Options
from shapewise.runtime.buffers import Buffers


@dataclass(frozen=True)
class Request:
    """The arguments of one call of `optimize`."""

    before: SizedModel  # what the result is compared with
    selection: Selection
    options: Options = field(default_factory=Options)  # those that rules read
    at: Mapping[str, Size | range] = field(default_factory=dict)
    fix: Mapping[str, object] = field(default_factory=dict)
    opset: int | None = None
    budget: Budget | None = None
    logits: Logits | None = None  # of which only the last token is wanted
    quantize: str | None = None  # int8 or int4
    inputs: Mapping[str, object] = field(default_factory=dict)  # the user's, on which quantising is judged

    @cached_property
    def asked(self) -> Mapping[str, Size | range]:
        """The sizes and ranges of `at`. A budget needs them all, so it also gets those that follow from these."""
        if self.budget is None or self.before.free.keys() <= self.at.keys():
            return self.at
        sized = completed(self.before.at(self.at))
        require_settled(sized.worst(_peak).value, "a memory budget")
        return {**self.at, **sized.asked}

    @cached_property
    def sizes(self) -> Mapping[str, Size]:
        """At which costs are judged and tiles are planned. In ranges, that is where the peak is greatest."""
        single = {name: size for name, size in self.asked.items() if not isinstance(size, range)}
        return single if single == self.asked else self.before.at(self.asked).at_worst(_peak).sizes


def _peak(model: SizedModel) -> Size:
    return at_larger_branches(model).peak_memory


@dataclass(frozen=True)
class Done:
    """A pass's new model and its report. The other fields tell verification what it cannot see for itself."""

    model: SizedModel
    report: Report = field(default_factory=Report)
    is_new_baseline: bool = False  # this model takes the place of `Request.before`
    # For a pass that changes the outputs on purpose: the plainest way to do the same to another model.
    expected: Callable[[SizedModel], SizedModel] | None = None
    # Forms of the model to verify as well, in which small inputs reach all that the pass wrote.
    variants: tuple[Callable[[], SizedModel], ...] = ()
    long: Set[str] = frozenset()  # symbols that must be large for that, as the length of an axis with halos
    # Given a test of whether a model fails, a sentence on the part of the pass's work that is at fault.
    blame: Callable[[Callable[[Source], bool]], str] | None = None
    all_ones: Collection[str] = ()  # inputs for which the model takes nothing but ones
    excused: Set[str] = frozenset()  # symbols whose requirements may have gone
    buffers: Buffers | None = None  # the pasts that are now buffers, to be bound to their presents
    is_approximate: bool = False  # its outputs are only close to the original's, so its report measures them
    name: str = ""  # of the pass, which the pipeline fills in


Pass: TypeAlias = Callable[[SizedModel, Request], Done | None]  # None where it has nothing to do
