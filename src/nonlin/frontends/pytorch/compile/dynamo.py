"""What Dynamo must be told of nonlin. Dynamo itself imports this module, when it first traces one of our calls."""

import torch


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def is_exporting() -> bool:
    """Dynamo runs this function for real. If it traced the call instead, torch 2.11 would always answer True."""
    return torch.compiler.is_exporting()
