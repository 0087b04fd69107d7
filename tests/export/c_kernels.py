"""A C file that offers each function of an exported header to the driver."""

from export import cases

import nonlin as nl


def write_kernels(folder, functions, dtype, *, own_loops=False):
    """With `own_loops`, the caller's own loop calls each scalar function, amid arithmetic with the caller's flags."""
    (folder / "nl.h").write_text(nl.export(functions, "c", dtype=dtype))
    real, signatures = "float" if dtype == "float32" else "double", cases.signatures(functions)
    lines = ['#include "nl.h"', f"{real} unit = 1;"]
    for index, (name, count) in enumerate(signatures.items()):
        arrays = ", ".join(f"at[{position}]" for position in range(count + 1))
        if name.removesuffix("_vjp") in cases.ROWS:
            call = f"nl_{name}({arrays}, rows, cols)"
        elif own_loops:
            entries = ", ".join(f"{x}[i] * one" for x in "xz"[:count])
            names = f"const {real} one = unit, *x = at[0]{', *z = at[1]' * (count > 1)}; {real} *y = at[{count}];"
            call = f"{names} for (size_t i = 0; i < rows * cols; i++) y[i] = nl_{name}({entries}) * one"
        else:
            call = f"nl_{name}_array({arrays}, rows * cols)"
        head = f"void kernel{index}({real} **at, void *a, void *b, size_t rows, size_t cols)"
        lines.append(f"{head} {{ (void)a; (void)b; {call}; }}")
    (folder / "kernels.c").write_text("\n".join(lines) + "\n")
    return list(signatures)
