"""What `patch` did, and how to take it back."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

from torch import nn

from nonlin.torch.patching.standins import StandIn, attach, detach, stand_ins

ALREADY = "it runs on nonlin already"


def _grouped(notes: Mapping[str, str]) -> list[str]:
    """One line for the modules that differ only in the numbers in their names."""
    groups: dict[tuple[str, str], list[str]] = {}
    for name, note in notes.items():
        groups.setdefault((re.sub(r"\b\d+\b", "*", name), note), []).append(name)
    return [
        f"  {pattern} ({len(names)}): {note}" if len(names) > 1 else f"  {names[0] or '(the model)'}: {note}"
        for (pattern, note), names in groups.items()
    ]


@dataclass
class PatchReport:
    """What `patch` did, by the names that `named_modules` gives."""

    runs: dict[str, str] = field(default_factory=dict)  # what each replaced module runs now
    skipped: dict[str, str] = field(default_factory=dict)  # the reason for each
    _undoings: list[Callable[[], None]] = field(default_factory=list, repr=False)

    @property
    def replaced(self) -> list[str]:
        return list(self.runs)

    def undo(self) -> None:
        """Give each module its own code back. Weights stay as they are now."""
        while self._undoings:
            self._undoings.pop()()

    def __str__(self) -> str:
        replaced, skipped = f"{len(self.runs)} replaced", f"{len(self.skipped)} skipped"
        return "\n".join([replaced, *_grouped(self.runs), skipped, *_grouped(self.skipped)])


@dataclass
class Changes:
    """Makes each change to a model, and notes it."""

    runs: dict[nn.Module, list[str]] = field(default_factory=dict)
    reasons: dict[nn.Module, str] = field(default_factory=dict)
    undoings: list[Callable[[], None]] = field(default_factory=list)

    def _note(self, module: nn.Module, what: str | None, undoing: Callable[[], None]) -> None:
        if what:
            self.runs.setdefault(module, []).append(what)
        self.undoings.append(undoing)

    def attach(self, module: nn.Module, stand_in: StandIn, what: str | None) -> StandIn:
        """It gives the stand-in that the module has now, which may be one from an earlier `patch`."""
        if earlier := stand_ins(module).get(stand_in.name):
            self.reasons[module] = ALREADY
            return earlier  # type: ignore[no-any-return]
        self._note(attach(module, stand_in), what, partial(detach, module, stand_in))
        return stand_in

    def turn_on(self, module: nn.Module, owner: object, option: str, what: str) -> None:
        if not getattr(owner, option):
            setattr(owner, option, True)
            self._note(module, what, partial(setattr, owner, option, False))

    def report(self, named: list[tuple[str, nn.Module]]) -> PatchReport:
        runs = {name: ", ".join(dict.fromkeys(self.runs[module])) for name, module in named if module in self.runs}
        skipped = {name: self.reasons[module] for name, module in named if module in self.reasons and name not in runs}
        return PatchReport(runs, skipped, self.undoings)
