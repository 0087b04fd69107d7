"""oneDNN, SLEEF and glibc's libmvec as peers, through a few lines of C that the system's compiler builds.

A library counts as installed if `cc` can link it, so set CPATH, LIBRARY_PATH and LD_LIBRARY_PATH for one that lies
elsewhere. These run on x86-64 Linux, on nonlin's instruction set and thread count. ctypes adds about 2 µs to a call.
"""

import ctypes
import subprocess
import tempfile
from functools import cache, partial
from pathlib import Path

import numpy as np

import nonlin as nl
from nonlin.bench.peers import PEERS, Case, Peer, TimedCall
from nonlin.runtime.cpu.jit import instruction_set

# SLEEF and libmvec have exp, tanh and erf on vectors. A C programmer would build the others from those.
VECTOR_FORMULAS = {
    "exponential": "EXP(x)",
    "tanh": "TANH(x)",
    "sigmoid": "1 / (1 + EXP(-x))",
    "silu": "x / (1 + EXP(-x))",
    "gelu": "(real)0.5 * x * (1 + ERF(x * (real)0.7071067811865476))",
}
VECTOR_LOOP = """
#include <string.h>
typedef {real} real;
typedef real vector __attribute__((vector_size({lanes} * sizeof(real))));
vector EXP(vector) __asm__("{exp}"), TANH(vector) __asm__("{tanh}"), ERF(vector) __asm__("{erf}");

static inline void some(const real *from, real *to, long count) {{
    vector x = {{0}};
    memcpy(&x, from, count * sizeof(real));
    x = {formula};
    memcpy(to, &x, count * sizeof(real));
}}

void run(const real *x, real *y, long size, long threads) {{
    long whole = size - size % {lanes};
    #pragma omp parallel for num_threads(threads) if(size > 10000)
    for (long i = 0; i < whole; i += {lanes}) some(x + i, y + i, {lanes});
    some(x + whole, y + whole, size - whole);
}}
"""

# oneDNN's algorithm for each function, and its alpha.
ONEDNN_ALGORITHMS = {
    "relu": ("dnnl_eltwise_relu", 0),
    "sigmoid": ("dnnl_eltwise_logistic", 0),
    "tanh": ("dnnl_eltwise_tanh", 0),
    "silu": ("dnnl_eltwise_swish", 1),
    "gelu": ("dnnl_eltwise_gelu_erf", 0),
    "gelu_tanh": ("dnnl_eltwise_gelu_tanh", 0),
    "softplus": ("dnnl_eltwise_soft_relu", 1),
    "mish": ("dnnl_eltwise_mish", 0),
    "elu": ("dnnl_eltwise_elu", 1),
    "exponential": ("dnnl_eltwise_exp", 0),
    "softmax": ("dnnl_softmax_accurate", None),
    "log_softmax": ("dnnl_softmax_log", None),
}
ONEDNN_PRIMITIVES = """
#include <dnnl.h>
#include <omp.h>
static dnnl_stream_t stream;
static dnnl_primitive_t primitives[2];
static dnnl_memory_t memories[3];

int prepare(long rows, long length, long threads) {{
    dnnl_engine_t engine;
    dnnl_memory_desc_t layout;
    dnnl_primitive_desc_t forward, backward;
    omp_set_num_threads(threads);
    return dnnl_engine_create(&engine, dnnl_cpu, 0) || dnnl_stream_create(&stream, engine, dnnl_stream_default_flags)
        || dnnl_memory_desc_create_with_tag(&layout, 2, (dnnl_dims_t){{rows, length}}, {dtype}, dnnl_ab)
        || dnnl_{kind}_forward_primitive_desc_create(
               &forward, engine, dnnl_forward_training, {algorithm}, layout, layout, {options}, NULL)
        || dnnl_{kind}_backward_primitive_desc_create(
               &backward, engine, {algorithm}, layout, layout, layout, {options}, forward, NULL)
        || dnnl_primitive_create(&primitives[0], forward) || dnnl_primitive_create(&primitives[1], backward)
        || dnnl_memory_create(&memories[0], layout, engine, NULL)
        || dnnl_memory_create(&memories[1], layout, engine, NULL)
        || dnnl_memory_create(&memories[2], layout, engine, NULL);
}}

static void execute(int which, int count, const int *roles, void **arrays) {{
    dnnl_exec_arg_t arguments[3];
    for (int i = 0; i < count; i++) {{
        dnnl_memory_set_data_handle(memories[i], arrays[i]);
        arguments[i] = (dnnl_exec_arg_t){{roles[i], memories[i]}};
    }}
    dnnl_primitive_execute(primitives[which], stream, count, arguments);
    dnnl_stream_wait(stream);
}}

void run(void *x, void *y, void *dy, void *dx) {{
    execute(0, 2, (int[]){{DNNL_ARG_SRC, DNNL_ARG_DST}}, (void *[]){{x, y}});
    if (dy) execute(1, 3, (int[]){{{saved_role}, DNNL_ARG_DIFF_DST, DNNL_ARG_DIFF_SRC}}, (void *[]){{{saved}, dy, dx}});
}}
"""


@cache
def build(source: str, library: str) -> ctypes.CDLL | None:
    """None if the library is not installed."""
    isa = "-march=x86-64-v4" if instruction_set().name == "avx512" else "-march=x86-64-v3"
    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder, "peer.so")
        command = ["cc", "-O3", isa, "-fopenmp", "-shared", "-fPIC", "-xc", "-", f"-l{library}", "-o", built]
        if subprocess.run([*command, "-Wl,--no-undefined"], input=source.encode(), capture_output=True).returncode:
            return None
        return ctypes.CDLL(str(built))


def address(array: np.ndarray) -> ctypes.c_void_p:
    return ctypes.c_void_p(array.ctypes.data)


def is_plain(case: Case) -> bool:
    return len(case.inputs) == 1 and case.inputs[0].flags.c_contiguous and not case.options


def vector_math_call(library: str, case: Case) -> TimedCall | None:
    x = case.inputs[0]
    if case.name not in VECTOR_FORMULAS or case.dy is not None or x.itemsize < 4 or not is_plain(case):
        return None
    is_wide, is_single = instruction_set().name == "avx512", x.itemsize == 4
    lanes = (64 if is_wide else 32) // x.itemsize
    if library == "sleef":  # the quickest of its variants that is within 4 ULP
        ulps = {"exp": 10, "tanh": 35, "erf": 10}
        symbols = {name: f"Sleef_{name}{'f' if is_single else 'd'}{lanes}_u{ulp}" for name, ulp in ulps.items()}
    else:
        prefix, suffix = f"_ZGV{'e' if is_wide else 'd'}N{lanes}v_", "f" if is_single else ""
        symbols = {name: prefix + name + suffix for name in ("exp", "tanh", "erf")}
    real, formula = "float" if is_single else "double", VECTOR_FORMULAS[case.name]
    if (built := build(VECTOR_LOOP.format(real=real, lanes=lanes, formula=formula, **symbols), library)) is None:
        return None
    source, size, threads = address(x), ctypes.c_long(x.size), ctypes.c_long(nl.get_num_threads())

    def call() -> np.ndarray:
        built.run(source, address(y := np.empty_like(x)), size, threads)
        return y

    return call


def onednn_call(case: Case) -> TimedCall | None:
    """Only the latest call for a function and dtype may be used, since its primitives replace the last ones."""
    x, dtype = case.inputs[0], {"float32": "dnnl_f32", "bfloat16": "dnnl_bf16"}.get(case.inputs[0].dtype.name)
    if case.name not in ONEDNN_ALGORITHMS or dtype is None or not is_plain(case):
        return None
    algorithm, alpha = ONEDNN_ALGORITHMS[case.name]
    if alpha is None:
        details = {"kind": "softmax", "options": "1", "saved_role": "DNNL_ARG_DST", "saved": "y"}
    else:
        details = {"kind": "eltwise", "options": f"{alpha}, 0", "saved_role": "DNNL_ARG_SRC", "saved": "x"}
    built = build(ONEDNN_PRIMITIVES.format(algorithm=algorithm, dtype=dtype, **details), "dnnl")
    sizes = x.size // x.shape[-1], x.shape[-1], nl.get_num_threads()
    if built is None or built.prepare(*map(ctypes.c_long, sizes)):
        return None
    source, cotangent = address(x), None if case.dy is None else address(case.dy)

    def call() -> object:
        y = np.empty_like(x)
        if cotangent is None:
            built.run(source, address(y), None, None)
            return y
        built.run(source, address(y), cotangent, address(dx := np.empty_like(x)))
        return y, dx

    return call


def register() -> None:
    PEERS["onednn"] = Peer(onednn_call)
    PEERS["sleef"] = Peer(partial(vector_math_call, "sleef"))
    PEERS["libmvec"] = Peer(partial(vector_math_call, "mvec"))
