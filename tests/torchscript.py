"""PyTorch 2.16 removed TorchScript. `make test` pins an older release, so nothing with this mark is skipped there."""

import pytest
import torch

needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has no TorchScript")
