"""Send CPU tensors down the CUDA route, into Triton's interpreter, in a process that can also compile kernels."""

import inspect
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
import triton.language as tl
from routes import route_as_a_device
from triton.runtime import interpreter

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


def run_blocks_together(monkeypatch):
    """The interpreter runs one block after another. This gives each a thread, so that they can meet."""
    own, builder, initialise = threading.local(), interpreter.interpreter_builder, interpreter.GridExecutor.__init__
    load = type(builder).create_masked_load

    def in_threads(self, kernel, *rest):
        def run_one(block, arguments):
            own.block = block
            with np.errstate(all="ignore"):
                kernel(**arguments)

        def run_all(**arguments):
            if builder.grid_idx[0] == 0:
                with ThreadPoolExecutor(blocks := builder.grid_dim[0]) as pool:
                    list(pool.map(run_one, range(blocks), [arguments] * blocks))

        run_all.__signature__ = inspect.signature(kernel)
        initialise(self, run_all, *rest)

    def program_id(self, axis):
        return interpreter.TensorHandle(np.array([0 if axis else own.block], np.int32), tl.int32)

    def load_politely(self, *args):
        time.sleep(0.005 if args[-1] is True else 0)  # a volatile load is a block that waits
        return load(self, *args)

    monkeypatch.setattr(interpreter.GridExecutor, "__init__", in_threads)
    monkeypatch.setattr(type(builder), "create_get_program_id", program_id)
    monkeypatch.setattr(type(builder), "create_masked_load", load_politely)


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
