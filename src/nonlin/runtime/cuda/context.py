"""Make a CUDA context current, through the driver's documented functions."""

import ctypes
import sys
from functools import cache


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def ensure_context(device: int) -> None:
    """Give this thread the device's primary context, which PyTorch uses, if it has none.

    A new thread has none until its first CUDA call, and `torch.cuda.device` makes no call for the default device.
    A failure here shows in the launch that follows.
    """
    driver, context = _driver(), ctypes.c_void_p()
    driver.cuCtxGetCurrent(ctypes.byref(context))
    if not context:
        handle = ctypes.c_int()
        driver.cuDeviceGet(ctypes.byref(handle), device)
        driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), handle)
        driver.cuCtxSetCurrent(context)
