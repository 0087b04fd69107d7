"""What `patch` did, and how to take it back."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

from torch import nn

from nonlin.torch.overrides import Override, attach, detach, overrides_of

ALREADY_PATCHED = "it runs on nonlin already"


def _grouped(notes: Mapping[str, str]) -> list[str]:
    """Return one line for each group of modules whose names differ only in their numbers."""
    groups: dict[tuple[str, str], list[str]] = {}
    for name, note in notes.items():
        groups.setdefault((re.sub(r"\b\d+\b", "*", name), note), []).append(name)
    return [
        f"  {pattern} ({len(names)}): {note}" if len(names) > 1 else f"  {names[0] or '(the model)'}: {note}"
        for (pattern, note), names in groups.items()
    ]


@dataclass
class PatchReport:
    """What `patch` did. Print it for a summary.

    `runs` maps the name of each replaced module to what it runs now. `skipped` maps the name of each module that was
    left alone to the reason. The names are those that `named_modules` gives.
    """

    runs: dict[str, str] = field(default_factory=dict)  # what each replaced module runs now
    skipped: dict[str, str] = field(default_factory=dict)  # the reason for each
    _undoings: list[Callable[[], None]] = field(default_factory=list, repr=False)

    @property
    def replaced(self) -> list[str]:
        """The names of the modules that now run on nonlin."""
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
    """Makes each change to a model, and records it for the report and for `undo`."""

    runs: dict[nn.Module, list[str]] = field(default_factory=dict)
    reasons: dict[nn.Module, str] = field(default_factory=dict)
    undoings: list[Callable[[], None]] = field(default_factory=list)

    def _record(self, module: nn.Module, what: str | None, undo: Callable[[], None]) -> None:
        if what:
            self.runs.setdefault(module, []).append(what)
        self.undoings.append(undo)

    def attach(self, module: nn.Module, override: Override, what: str | None) -> Override:
        """Return the override that the module has now, which may be one from an earlier `patch`."""
        if earlier := overrides_of(module).get(override.name):
            self.reasons[module] = ALREADY_PATCHED
            return earlier  # type: ignore[no-any-return]
        self._record(attach(module, override), what, partial(detach, module, override))
        return override

    def turn_on(self, module: nn.Module, owner: object, option: str, what: str) -> None:
        """Set an option of `owner`, and report it under `module`."""
        if not getattr(owner, option):
            setattr(owner, option, True)
            self._record(module, what, partial(setattr, owner, option, False))

    def report(self, named: list[tuple[str, nn.Module]]) -> PatchReport:
        runs = {name: ", ".join(dict.fromkeys(self.runs[module])) for name, module in named if module in self.runs}
        skipped = {name: self.reasons[module] for name, module in named if module in self.reasons and name not in runs}
        return PatchReport(runs, skipped, self.undoings)
