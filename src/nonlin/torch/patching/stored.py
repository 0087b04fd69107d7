"""Open the patched models that earlier releases saved. Their pickles name modules and classes that have moved."""

import sys
from types import ModuleType

from torch import nn

from nonlin.torch import overrides
from nonlin.torch.patching import layer_overrides, loss_overrides

# By the module and the name that version 0.2 wrote. The objects' attributes are the same.
_MOVED: dict[str, dict[str, object]] = {
    "standins": {
        "restore_patched": overrides.restore_patched,
        "detach": overrides.detach,
        "Method": overrides.BoundOverride,
        "Copy": overrides.CopyOverride,
        "Guard": overrides.ResetOverride,
    },
    "methods": {"Recognised": layer_overrides.TracedOverride, "Recomputed": layer_overrides.RecomputeOverride},
    "loss": {
        "Model": loss_overrides.ModelOverride,
        "Head": loss_overrides.HeadOverride,
        "LossFunction": loss_overrides.LossFunctionOverride,
        "LossModule": loss_overrides.LossModuleOverride,
    },
}

# Pickle imports this package before it looks for one of its modules, and then finds these.
for _name, _contents in _MOVED.items():
    _module = sys.modules[f"{__package__}.{_name}"] = ModuleType(f"{__package__}.{_name}")
    vars(_module).update(_contents)


def restore_module(original: type[nn.Module], family: str | None) -> nn.Module:
    """Make an empty patched module. The pickles of version 0.1 call this function."""
    return overrides.attach(object.__new__(original), layer_overrides.TracedOverride("forward"))
