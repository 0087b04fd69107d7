"""Run as a script, beside a stand-in for libcuda. Triton's own compiler, loader and launcher then run for real.

The stand-in hands each launch to Python, which decodes the arguments as the compiled kernel declares them.
"""

import contextlib
import ctypes
import re
import struct
import subprocess
import sys
from pathlib import Path

import triton

LIBRARY = """
#include <cuda.h>
#include <string.h>
static long loads;
void (*on_launch)(long, unsigned, unsigned, void *, void **);
CUresult cuLaunchKernelEx(const CUlaunchConfig *c, CUfunction f, void **arguments, void **extra) {
    if (on_launch) on_launch((long)f, c->gridDimX * c->gridDimY * c->gridDimZ, c->blockDimX, c->hStream, arguments);
    return 0;
}
CUresult cuTensorMapEncodeTiled(
    CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank, void *address, const cuuint64_t *sizes,
    const cuuint64_t *strides, const cuuint32_t *tile, const cuuint32_t *steps, CUtensorMapInterleave interleave,
    CUtensorMapSwizzle swizzle, CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill
) {
    map->opaque[0] = (cuuint64_t)address + (rank == 3 ? strides[1] : 0);  /* where its last matrix begins */
    return 0;
}
CUresult cuCtxGetCurrent(CUcontext *context) { *context = (CUcontext)1; return 0; }
CUresult cuModuleLoadData(CUmodule *module, const void *code) { *module = (CUmodule)++loads; return 0; }
CUresult cuModuleGetFunction(CUfunction *f, CUmodule module, const char *name) { *f = (CUfunction)module; return 0; }
CUresult cuFuncGetAttribute(int *value, CUfunction_attribute which, CUfunction f) { *value = 1024; return 0; }
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice device) {
    *value = which == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT ? 132 : 232448;
    return 0;
}
"""


def build(folder):
    """Gives the environment in which a new process loads the stand-in."""
    backend = Path(triton.__file__).parent / "backends" / "nvidia"
    used = set(re.findall(r"\b(cu[A-Z]\w+)\(", "".join(path.read_text() for path in backend.glob("driver.*"))))
    rest = sorted(name for name in used if f"{name}(" not in LIBRARY)
    (folder / "main.c").write_text(LIBRARY)
    (folder / "rest.c").write_text("".join(f"int {name}{v}() {{ return 0; }}\n" for name in rest for v in ("", "_v2")))
    compiler = ["gcc", "-shared", "-fPIC", f"-I{backend / 'include'}", "-Wl,-soname,libcuda.so.1"]
    subprocess.run([*compiler, "main.c", "rest.c", "-o", "libcuda.so.1"], cwd=folder, check=True)
    return dict.fromkeys(("LD_LIBRARY_PATH", "TRITON_LIBCUDA_PATH", "TRITON_CACHE_DIR"), str(folder))


class OnDevice:
    """A CPU tensor that claims to be on a GPU."""

    def __init__(self, tensor, index=0):
        self.tensor, self.index, self.device = tensor, index, sys.modules["torch"].device("cuda", index)

    def __getattr__(self, name):
        return getattr(self.tensor, name)

    def get_device(self):
        return self.index

    def new_zeros(self, *args, **options):
        return OnDevice(self.tensor.new_zeros(*args, **options), self.index)

    def new_empty(self, *args, **options):
        return OnDevice(self.tensor.new_empty(*args, **options), self.index)


class Machine:
    """Two GPUs, each with a current stream of its own."""

    def __init__(self):
        import torch
        from triton.backends.nvidia.driver import CudaDriver

        from nonlin.runtime.cuda import kernels as cuda_kernels

        self.device, self.streams, self.launches, self.loaded = 0, {0: 0, 1: 0x7000}, [], []
        driver = CudaDriver()
        driver.get_current_device, driver.get_current_stream = lambda: self.device, self.streams.get
        driver.get_device_capability = lambda _: (9, 0)
        triton.runtime.driver.set_active(driver)
        torch.cuda.device = self.switched_to
        compile_for = cuda_kernels.compile_for

        def compile_and_note(*args):
            self.loaded.append((compile_for(*args), self.device))
            return self.loaded[-1][0]

        cuda_kernels.compile_for = compile_and_note
        word = ctypes.c_void_p
        kind = ctypes.CFUNCTYPE(None, ctypes.c_long, ctypes.c_uint, ctypes.c_uint, word, ctypes.POINTER(word))
        self.callback, self.hook = kind(self.on_launch), word.in_dll(ctypes.CDLL("libcuda.so.1"), "on_launch")
        self.hook.value = ctypes.cast(self.callback, word).value

    @contextlib.contextmanager
    def switched_to(self, index):
        before, self.device = self.device, index
        yield
        self.device = before

    def on_launch(self, function, blocks, threads, stream, pointers):
        compiled, loaded_on = self.loaded[function - 1]
        widths = re.findall(r"\.param .*?\.[a-z](\d+) ", compiled.asm["ptx"].split(".entry")[1].split(")")[0])
        names = [  # a descriptor brings its sizes and strides
            each
            for name, kind in compiled.src.signature.items()
            for each in [name, *[""] * 2 * (kind.count("[") + kind.count(","))]
        ]
        raw = [
            ctypes.string_at(pointers[index], int(width) // 8 if int(width) > 8 else 8)
            for index, width in enumerate(widths)
        ]
        arguments = dict(zip(names, raw, strict=False))
        launch = {"name": compiled.name, "blocks": blocks, "threads": threads, "stream": stream or 0}
        self.launches.append(launch | {"devices": (loaded_on, self.device)} | arguments)


def main():
    import torch

    import nonlin as nl
    from nonlin.runtime.call import OutputSpec
    from nonlin.runtime.cuda import launch as cuda
    from nonlin.runtime.cuda.product import gated_product

    machine = Machine()

    def call(f, *shape, index=0, dtype=torch.float32, **options):
        x, y = (OnDevice(torch.empty(shape, dtype=dtype), index) for _ in range(2))
        request, operands = f.resolve([x], options)
        machine.launches.clear()
        name = str(dtype).removeprefix("torch.")
        cuda.filler(request.program, OutputSpec((-1,), (name,), name), operands, index)(operands, [y])
        assert machine.launches[-1]["operand0"] == struct.pack("Q", x.data_ptr())
        assert machine.launches[-1][f"operand{len(operands)}"] == struct.pack("Q", y.data_ptr())
        return machine.launches

    (launch,) = call(nl.soft_shrink, 5000, lambd=0.1)
    assert (launch["blocks"], launch["threads"], launch["stream"], launch["devices"]) == (5, 128, 0, (0, 0))
    assert (launch["operand1"], launch["length"]) == (struct.pack("f", 0.1), struct.pack("i", 5000))
    assert launch["leftover1"] == struct.pack("f", 0.1 - struct.unpack("f", launch["operand1"])[0])

    machine.streams[0] = 0x7F00_0000_1000
    (launch,) = call(nl.soft_shrink, 3, 8, 1024, lambd=1.0)
    assert (launch["blocks"], launch["stream"], launch["operand1"]) == (24, 0x7F00_0000_1000, struct.pack("f", 1))
    assert len(machine.loaded) == 1, "a new shape or value compiled a kernel"

    (launch,) = call(nl.soft_shrink, 5000, lambd=0.1, index=1)
    assert (launch["stream"], launch["devices"], machine.device) == (0x7000, (1, 1), 0)

    (launch,) = call(nl.soft_shrink, 5000, lambd=0.1, dtype=torch.float64)
    assert launch["operand1"] == struct.pack("d", 0.1)

    first, second = call(nl.softmax, 2, 128_256)
    assert (first["name"], second["name"]) == ("nonlin_softmax_reduce", "nonlin_softmax_finish")
    assert first["workspace"] == second["workspace"] != bytes(8)
    assert first["blocks"] == second["blocks"] == 2 * struct.unpack("i", second["count"])[0]

    (launch,) = call(nl.softmax, 100, 128_256, dtype=torch.bfloat16)
    assert (launch["name"], launch["patience"]) == ("nonlin_softmax_met", struct.pack("i", 2000))

    w_up, w_gate = map(OnDevice, torch.empty(2, 8192, 64, dtype=torch.bfloat16))
    x, program = OnDevice(torch.empty(1000, 64, dtype=torch.bfloat16)), nl.reglu.resolve([w_gate] * 2, {})[0].program
    y, launch = gated_product(program, [], x, w_gate, w_up), machine.launches[-1]
    assert (launch["blocks"], launch["threads"], launch["tokens"]) == (132, 256, struct.pack("i", 1000))
    for name, matrix in (("x", x), ("weights", w_gate), ("y", y)):
        assert launch[name] == struct.pack("Q", matrix.data_ptr())

    count = len(machine.loaded)
    for _ in range(3):
        call(nl.activation(lambda x: x * x), 64)
    assert len(machine.loaded) == count + 1, "equal formulas share no kernel"

    assert "llvmlite" not in sys.modules
    print("ok")


if __name__ == "__main__":
    main()
