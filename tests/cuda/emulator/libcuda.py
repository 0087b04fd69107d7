"""A stand-in for NVIDIA's driver library. It hands each launch to Python, and most of its functions do nothing."""

import ctypes
import re
import subprocess
import tempfile
from pathlib import Path

import triton

_SOURCE = """
#include <cuda.h>
static long loads;
static __thread CUcontext current;
int (*on_launch)(long, unsigned, unsigned, unsigned, void *, void **);

CUresult cuLaunchKernelEx(const CUlaunchConfig *c, CUfunction f, void **arguments, void **extra) {
    if (!current) return CUDA_ERROR_INVALID_CONTEXT;
    if (c->gridDimY * c->gridDimZ * c->blockDimY * c->blockDimZ != 1) return CUDA_ERROR_INVALID_VALUE;
    return on_launch ? on_launch((long)f, c->gridDimX, c->blockDimX, c->sharedMemBytes, c->hStream, arguments) : 0;
}
CUresult cuTensorMapEncodeTiled(
    CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank, void *address, const cuuint64_t *sizes,
    const cuuint64_t *strides, const cuuint32_t *tile, const cuuint32_t *steps, CUtensorMapInterleave interleave,
    CUtensorMapSwizzle swizzle, CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill
) {
    map->opaque[0] = (cuuint64_t)address + (rank == 3 ? strides[1] : 0);  /* where its last matrix begins */
    return current ? 0 : CUDA_ERROR_INVALID_CONTEXT;
}
CUresult cuGetErrorString(CUresult error, const char **text) {
    *text = error == CUDA_ERROR_INVALID_CONTEXT ? "invalid device context" : "the emulator failed";
    return 0;
}
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) { *context = (CUcontext)1; return 0; }
CUresult cuCtxGetCurrent(CUcontext *context) { *context = current; return 0; }
CUresult cuCtxSetCurrent(CUcontext context) { current = context; return 0; }
CUresult cuModuleLoadData(CUmodule *module, const void *code) { *module = (CUmodule)++loads; return 0; }
CUresult cuModuleGetFunction(CUfunction *f, CUmodule module, const char *name) { *f = (CUfunction)module; return 0; }
CUresult cuPointerGetAttribute(void *value, CUpointer_attribute which, CUdeviceptr pointer) {
    *(CUdeviceptr *)value = pointer;
    return 0;
}
CUresult cuFuncGetAttribute(int *value, CUfunction_attribute which, CUfunction f) {
    *value = which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0;
    return 0;
}
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice device) {
    *value = 232448;  /* Triton only heeds the size of shared memory */
    return 0;
}
"""


class RealDriverError(RuntimeError):
    """A process holds only one library of a name, and this one has loaded NVIDIA's."""


def load() -> tuple[ctypes.CDLL, tempfile.TemporaryDirectory]:
    """Build and load the library, which then answers every request for libcuda.so.1. Triton links to its folder."""
    backend, folder = Path(triton.__file__).parent / "backends" / "nvidia", tempfile.TemporaryDirectory()
    used = set(re.findall(r"\b(cu[A-Z]\w+)\(", "".join(path.read_text() for path in backend.glob("driver.*"))))
    idle = [name + version for name in used if f"{name}(" not in _SOURCE for version in ("", "_v2")]
    Path(folder.name, "main.c").write_text(_SOURCE)
    Path(folder.name, "idle.c").write_text("".join(f"int {name}() {{ return 0; }}\n" for name in idle))
    compiler = ["gcc", "-shared", "-fPIC", f"-I{backend / 'include'}", "-Wl,-soname,libcuda.so.1"]
    subprocess.run([*compiler, "main.c", "idle.c", "-o", "libcuda.so.1"], cwd=folder.name, check=True)
    ctypes.CDLL(f"{folder.name}/libcuda.so.1")
    library = ctypes.CDLL("libcuda.so.1")
    if not hasattr(library, "on_launch"):
        raise RealDriverError("the emulator cannot run beside NVIDIA's driver")
    triton.knobs.nvidia.libcuda_path = folder.name
    return library, folder
