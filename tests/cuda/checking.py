"""Compare results on tensors with those of the CPU's float64 kernels."""

import numpy as np
import torch

from nonlin.accuracy.inputs import numpy_dtype


def to_torch(x, device):
    patterns = torch.from_numpy(np.ascontiguousarray(x).view(f"i{x.itemsize}"))
    return patterns.view(getattr(torch, x.dtype.name)).to(device)


def to_numpy(x):
    patterns = x.detach().cpu().view(getattr(torch, f"int{8 * x.itemsize}"))
    return patterns.numpy().view(numpy_dtype(str(x.dtype).removeprefix("torch.")))


def widened(x):
    """For the CPU's float64 kernels, which are the reference."""
    if not torch.is_tensor(x):
        return x
    return x.detach().cpu().numpy() if x.dtype == torch.bool else x.detach().cpu().double().numpy()


def assert_close(got, want, ulps=16):
    """For tests of indexing. Errors count against the largest value, since gradients may cancel."""
    if isinstance(got, tuple):
        for pair in zip(got, want, strict=True):
            assert_close(*pair, ulps)
        return
    assert tuple(got.shape) == np.shape(want)
    tolerance = torch.finfo(got.dtype).eps * (ulps if got.itemsize > 2 else 1)
    scale = np.abs(want[np.isfinite(want)]).max(initial=0)
    np.testing.assert_allclose(widened(got), want, rtol=tolerance, atol=tolerance * scale)


def check(function, *args, **options):
    """The same call on tensors, and on NumPy's float64."""
    want = function(*map(widened, args), **{name: widened(value) for name, value in options.items()})
    assert_close(function(*args, **options), want)
