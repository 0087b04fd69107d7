"""Run Python code in the default floating-point mode: round to nearest, keep subnormals, trap nothing.

Python's arithmetic follows the thread's mode, and the constants that it computes are cached. So whatever builds a graph
or prints one does it in the default mode.
"""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager

C_LIBRARY = ctypes.PyDLL("ucrtbase" if sys.platform == "win32" else None)

# FE_DFL_ENV, which is a macro in each system's <fenv.h>.
if sys.platform == "win32":
    _DEFAULT = (ctypes.c_uint32 * 2)(0x3F if "ARM64" in sys.version else 0x3F00003F, 0)
elif sys.platform == "darwin":
    _DEFAULT = ctypes.byref(ctypes.c_char.in_dll(C_LIBRARY, "_FE_DFL_ENV"))
else:
    _DEFAULT = ctypes.c_void_p(-1)
_Environment = ctypes.c_uint64 * 8  # room for any fenv_t


@contextmanager
def default_float_mode() -> Iterator[None]:
    """Set that mode, as a context or a decorator. It costs about 2 µs, so it belongs where a cache is filled."""
    C_LIBRARY.fegetenv(callers := _Environment())
    try:
        C_LIBRARY.fesetenv(_DEFAULT)
        yield
    finally:
        C_LIBRARY.fesetenv(callers)
