"""Compare exported C and Zig with textbook loops on libm, built with the same flags.

Usage: python benchmarks/exported_c.py [BUILD ...], where a build is any part of a column's name, such as "gcc" or "v3".

On this processor a figure is the textbook's time over ours. For the Cortex-M4F it is the ratio of the instructions that
an emulator counts, with newlib as the libm. Zig's textbook is the same C, through Zig's own clang.
"""

import ctypes
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

import nonlin as nl
from nonlin.bench.timing import geometric_mean

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from export.cortex_m import CortexM4

TEXTBOOK = Path(__file__).with_name("textbook_loops.c")
ZIG = [sys.executable, "-m", "ziglang"]
VALUES = 65_536  # in the second-level cache, and too many for a branch predictor to learn
CHIP_VALUES = 512

ELEMENTWISE = ["relu", "exponential", "sigmoid", "silu", "tanh", "elu", "gelu", "gelu_tanh", "softplus", "mish"]
GATED = ["swiglu", "geglu", "geglu_tanh"]
ROWS = {
    "softmax": (8, 10, 64, 1000, 32_000),
    "log_softmax": (10, 1000),
    "rms_norm": (8, 64, 576, 4096),
    "layer_norm": (64, 768),
    "top_p": (256, 32_000),
    "sample": (256, 32_000),
}
BOUND = {"top_p": nl.truncated_softmax.bind(top_p=0.9), "sample": nl.sample.bind(uniform=0.5)}
FUNCTIONS = {name: BOUND.get(name) or nl.get(name) for name in (*ELEMENTWISE, *GATED, *ROWS)}
OPTIONS = {"arguments": {"weight": "column"}, "derivatives": False}


class Case(NamedTuple):
    function: str
    cols: int = 0  # 0 for an elementwise function

    def __str__(self) -> str:
        return f"`{self.function}`, rows of {self.cols:,}" if self.cols else f"`{self.function}`"

    def operands(self, values: int) -> list[np.ndarray]:
        """Return x, y and the second input, which is the up values or the weights. Draws overwrite it."""
        shape = (max(values // self.cols, 1), self.cols) if self.cols else (1, values)
        x, second = (np.random.default_rng(0).standard_normal((2, *shape)) * 2).astype(np.float32)
        return [x, np.empty_like(x), second]

    def check(self, x: np.ndarray, y: np.ndarray, second: np.ndarray) -> None:
        if self.function == "sample":
            drawn = second.ravel().view(np.int64)[: len(x)]
            np.testing.assert_allclose(drawn, FUNCTIONS["sample"](x), atol=20)  # the textbook's total drifts
            return
        others = [second] if self.function in GATED else [second[0]] if self.function.endswith("norm") else []
        np.testing.assert_allclose(y, FUNCTIONS[self.function](x, *others), rtol=1e-3, atol=2e-5, err_msg=str(self))


CASES = [*map(Case, ELEMENTWISE + GATED), *(Case(name, cols) for name in ROWS for cols in ROWS[name])]


def write_c(folder: Path) -> None:
    lines = [nl.export(FUNCTIONS, "c", **OPTIONS)]
    for name in FUNCTIONS:
        inputs = "at[0], at[2]" if name in GATED or name.endswith("norm") else "at[0]"
        y = "(int64_t *)at[2]" if name == "sample" else "at[1]"
        call = f"{name}({inputs}, {y}, rows, cols)" if name in ROWS else f"{name}_array({inputs}, {y}, rows * cols)"
        lines.append(f"void ours_{name}(float **at, void *a, void *b, size_t rows, size_t cols) {{ nl_{call}; }}")
    (folder / "ours.c").write_text("\n".join(lines))


def write_zig(folder: Path) -> None:
    (folder / "nl.zig").write_text(nl.export(FUNCTIONS, "zig", **OPTIONS))
    lines = ['const nl = @import("nl.zig");']
    for name in FUNCTIONS:
        first, *others = name.split("_")
        x, y, up = (f"at[{index}][0 .. rows * cols]" for index in range(3))
        y = "@as([*]i64, @ptrCast(@alignCast(at[2])))[0..rows]" if name == "sample" else y
        inputs = f"{x}, {up}" if name in GATED else f"{x}, at[2][0..cols]" if name.endswith("norm") else x
        call = f"(f32, {inputs}, {y}, rows, cols)" if name in ROWS else f"Slice(f32, {inputs}, {y})"
        head = f"export fn ours_{name}(at: [*][*]f32, _: usize, _: usize, rows: usize, cols: usize) void"
        lines.append(f"{head} {{ nl.{first}{''.join(map(str.title, others))}{call}; }}")
    (folder / "ours.zig").write_text("\n".join(lines))


def build(folder: Path, compiler: str, flags: list[str]) -> ctypes.CDLL:
    """Return a library that holds both contenders. For Zig, the one flag names the processor."""
    if compiler == "zig":
        write_zig(folder)
        commands = [
            [*ZIG, "build-obj", "-OReleaseFast", "-fstrip", "-fPIC", *flags, "ours.zig"],
            [*ZIG, "cc", "-O3", "-g0", "-fPIC", *flags, "-c", TEXTBOOK, "-o", "textbook.o"],
            ["cc", "-shared", "ours.o", "textbook.o", "-o", "both.so", "-lm"],
        ]
    else:
        write_c(folder)
        commands = [[compiler, *flags, "-shared", "-fPIC", "ours.c", TEXTBOOK, "-o", "both.so", "-lm"]]
    for command in commands:
        subprocess.run(command, cwd=folder, check=True)
    return ctypes.CDLL(str(folder / "both.so"))


def timed(library: ctypes.CDLL, case: Case) -> dict[str, float]:
    """Return each contender's nanoseconds a value: the least time of many alternating calls."""
    operands = case.operands(VALUES)
    table = (ctypes.c_void_p * 3)(*(x.ctypes.data for x in operands))
    arguments = table, None, None, *map(ctypes.c_size_t, operands[0].shape)
    best = {"textbook": np.inf, "ours": np.inf}
    for turn in range(25):
        for kind in best:
            function = library[f"{kind}_{case.function}"]
            start = time.perf_counter_ns()
            function(*arguments)
            best[kind] = min(best[kind], (time.perf_counter_ns() - start) / operands[0].size)
            if turn == 0:
                case.check(*operands)
    return best


def on_this_processor(folder: Path, compiler: str, flags: list[str]) -> dict[Case, tuple[float, str]]:
    library = build(folder, compiler, flags)
    times = {case: timed(library, case) for case in CASES}
    return {case: (ns["textbook"] / ns["ours"], f"{ns['ours']:.2f} ns") for case, ns in times.items()}


def on_cortex_m4(folder: Path, compiler: str, flags: list[str]) -> dict[Case, tuple[float, str]]:
    write_c(folder)
    chip, results = CortexM4(folder, ["ours.c", TEXTBOOK], flags), {}
    for case in (case for case in CASES if case.cols <= 4096):  # longer rows would not fit in such a chip
        operands, costs = case.operands(CHIP_VALUES), {}
        for kind in ("textbook", "ours"):
            call = f"{kind}_{case.function}", operands, *operands[0].shape
            case.check(*chip.call(*call))
            costs[kind] = chip.cost(*call)
        ours = costs["ours"]
        note = f"{ours.instructions / operands[0].size:.0f}, {ours.stack_bytes} B"
        results[case] = costs["textbook"].instructions / ours.instructions, note
    return results


BUILDS = {
    "gcc -O2": (on_this_processor, "gcc", "-O2"),
    "clang -O2": (on_this_processor, "clang", "-O2"),
    "zig fast": (on_this_processor, "zig", "-mcpu=baseline"),
    "gcc v3": (on_this_processor, "gcc", "-O2 -march=x86-64-v3"),
    "clang v3": (on_this_processor, "clang", "-O2 -march=x86-64-v3"),
    "zig v3": (on_this_processor, "zig", "-mcpu=x86_64_v3"),
    "gcc native": (on_this_processor, "gcc", "-O3 -march=native"),
    "M4F -Os": (on_cortex_m4, "gcc", "-Os"),
    "M4F -O2": (on_cortex_m4, "gcc", "-O2"),
}


def main() -> None:
    columns = {}
    for name, (measure, compiler, flags) in BUILDS.items():
        if any(wanted in name for wanted in sys.argv[1:] or [""]):
            with tempfile.TemporaryDirectory() as folder:
                columns[name] = measure(Path(folder), compiler, flags.split())
    print("In brackets: our time a value, or our instructions a value and bytes of stack.\n")
    print(f"| | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")
    for case in CASES:
        cells = ["{:.2f} ({})".format(*column[case]) if case in column else "" for column in columns.values()]
        print(f"| {case} | {' | '.join(cells)} |")
    for title, summary in (("geometric mean", geometric_mean), ("lowest", min)):
        cells = [f"{summary(ratio for ratio, _ in column.values()):.2f}" for column in columns.values()]
        print(f"| {title} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
