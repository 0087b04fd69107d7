"""Send CPU tensors down the CUDA route, into Triton's interpreter, in a process that can also compile kernels."""

import numpy as np
import torch
import triton.language as tl
from routes import route_as_a_device

from nonlin.accuracy.inputs import numpy_dtype


def route_through_interpreter(monkeypatch):
    """Gives the list to which each launched program is added."""

    def reduction(combine):
        return lambda values, axis, keep_dims=False: tl.reduce(values, axis, combine, keep_dims)

    monkeypatch.setenv("TRITON_INTERPRET", "1")
    # Triton settles whether these two are interpreted when it is imported.
    monkeypatch.setattr(tl, "sum", reduction(tl.standard._sum_combine))
    monkeypatch.setattr(tl, "max", reduction(tl.standard._elementwise_max))
    return route_as_a_device(monkeypatch, has_kernels=True)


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
