"""Count what the CUDA kernels do for each case of gpu.py, on the tests' emulator. This needs no GPU.

    python benchmarks/gpu_counts.py [--only TEXT]

Each call is planned and compiled for an H100 at full size. The emulator runs the blocks of its first rows, and their
counts are scaled to the grid. Counts are not times. The columns are:

    moved         the bytes loaded and stored, over those of the call's operands; a broadcast input counts once
    reads         how often the inputs of full size are read
    written       the bytes stored, for each value
    instructions  the PTX instructions that run, for each value
    registers     the most that a thread takes in any kernel, according to ptxas
    spilled       the bytes of local memory, likewise
    products      the matrix products that a last layer takes, forward and backward
"""

import argparse
import contextlib
import math
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import gpu
import pytest
import torch
import triton
from cuda import compiling
from cuda.emulator.kernel import Kernel, Schedule
from cuda.emulator.machine import Machine, Record, span_of
from cuda.emulator.memory import WARP
from cuda.routing import install_machine, on_gpu
from routes import send_to_the_device_route

from nonlin.runtime.cuda import launch, product
from nonlin.runtime.cuda.plans import KernelLaunch
from nonlin.runtime.cuda.tiling import ceil_div
from nonlin.targets.triton.arithmetic import machine_of
from nonlin.targets.triton.block_schedule import block_schedule

MOST_VALUES = 2**27  # more rows than this change no kernel
MOST_INSTRUCTIONS = 60
LAYER_TOKENS = 1024
FEW_VALUES = 2**23  # the second reading of so few comes from the cache


class Counts(NamedTuple):
    """Those of one call. The gated product needs Hopper's matrix units, so it is only compiled."""

    name: str
    kernels: list[str]
    registers: int
    spilled: int
    moved: float | None = None
    reads: float | None = None
    instructions: float | None = None
    written: float | None = None  # in bytes a value
    products: float | None = None  # the matrix products of the whole case, if it has a last layer
    values: int = 0
    is_search: bool = False
    may_read_twice: bool = False  # as the manual says of few long rows, and of long rows with a summed gradient

    def misses(self) -> list[str]:
        found = ["spills"] if self.spilled else []
        if self.values and self.reads > (2.01 if self.may_read_twice else 1.01):
            found.append("reads twice")
        if self.values and not self.is_search and self.instructions >= MOST_INSTRUCTIONS:
            found.append("instructions")
        return found


@cache
def _normal_values(dtype: torch.dtype) -> torch.Tensor:
    return torch.randn(2**19, generator=torch.Generator().manual_seed(0)).to(dtype).repeat(MOST_VALUES // 2**19)


def _operand(kind: str, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """Large ones share their memory."""
    kind = kind.removeprefix(gpu.FROZEN)
    if kind == "matrix" and shape[1] > 8:
        return torch.empty(shape[:0:-1], dtype=dtype)
    if kind not in ("x", "flat", "peaked"):
        return gpu.operand(kind, shape, dtype, "cpu")
    x = _normal_values(dtype)[: math.prod(shape)].view(shape).detach()
    return x if kind == "x" else x * gpu.SPREADS[kind]


def _resources(records: list[Record]) -> tuple[int, int]:
    used = [compiling.resources(record.module.cubin_path) for record in records]
    return max(registers for registers, _ in used), max(spilled for _, spilled in used)


def _run_sample(step: KernelLaunch, record: Record, *, is_search: bool) -> float:
    """Run the blocks of the first rows. Return the factor that scales their counts to the whole grid."""
    tiles, groups = step.integers["tiles"], step.integers["groups"]
    sample = (
        step.integers["chunks"] if step.program.spans_rows or (tiles > 1 and not step.variant.pipeline_stages) else 1
    )
    if is_search and sample == 1:  # the number of steps varies from row to row
        sample = min(4, step.blocks)
    unevenness = tiles / groups / ceil_div(tiles, groups)  # the first block may walk one tile more than others
    Kernel(record.module.ptx).run(record.launch, Schedule(resident=sample, limit=sample))
    return step.blocks / sample * unevenness


def _bytes_read(record: Record, tensors: list[torch.Tensor]) -> int:
    spans = list(map(span_of, tensors))
    loads = [(addresses, size) for verb, addresses, size in record.launch.log if verb == "read"]
    return sum(size * len(addresses) for addresses, size in loads if any(a <= addresses[0] < b for a, b in spans))


def _count(machine: Machine, case: compiling.Case) -> Counts:
    inputs, values = [x for x in case.inputs if torch.is_tensor(x)], math.prod(case.shape)
    full = [x for x in inputs if x.numel() == values]
    broadcast = [x for x in inputs if x.numel() < values]
    steps = case.plan().launches
    is_search = block_schedule(case.program, machine_of(steps[0].variant), chunked=True).searches
    moved, read, written, instructions = sum(x.nbytes for x in broadcast), 0.0, 0.0, 0.0
    for step, record in zip(steps, machine.records, strict=True):
        assert step.blocks == record.launch.blocks, "this is not the plan that was launched"
        scale = _run_sample(step, record, is_search=is_search)
        moved += scale * (record.launch.moved.total() - _bytes_read(record, broadcast))
        read += scale * _bytes_read(record, full)
        written += scale * record.launch.moved["written"]
        instructions += scale * WARP * record.launch.executed.total()
    least, full_bytes = sum(x.nbytes for x in (*inputs, *case.outputs)), sum(x.nbytes for x in full)
    return Counts(
        case.program.name,
        [step.variant.strategy for step in steps],
        *_resources(machine.records),
        moved=moved / least,
        reads=read / max(full_bytes, 1),
        instructions=instructions / values,
        written=written / values,
        values=values,
        is_search=is_search,
        may_read_twice=case.program.spans_rows
        and steps[0].variant.chunked
        and (values <= FEW_VALUES or any(case.spec.sums)),
    )


def counting_route(patches: pytest.MonkeyPatch) -> list[Counts]:
    """Send CPU tensors down the CUDA route. Return the list to which the counts of each call are added."""
    machine, found, filler, gated_product = install_machine(patches), [], launch.filler, product.gated_product
    machine.executes, machine.logs_accesses = False, True

    def counting_filler(program, spec, operands, _):
        def fill(inputs, outputs):
            machine.records.clear()
            with machine.launching(*inputs, *outputs):
                filler(program, spec, on_gpu(inputs), 0)(on_gpu(inputs), on_gpu(outputs))
                case = compiling.Case(program, spec, list(inputs), list(outputs))
                found.append(_count(machine, case))
            for y in outputs:  # the rows that did not run get plausible values, for later calls
                if y.numel() < math.prod(case.shape):
                    y.data.fill_(y.data.flatten()[0].item())

        return fill

    def compiled_product(program, numbers, *matrices):
        machine.records.clear()
        y = gated_product(program, numbers, *on_gpu(matrices))
        found.append(Counts(program.name, ["product"], *_resources(machine.records)))
        return y

    patches.setattr(launch, "filler", counting_filler)
    patches.setattr(product, "gated_product", compiled_product)
    send_to_the_device_route(patches, has_kernels=True)
    return found


def counts_of(case: gpu.Case, dtype: torch.dtype) -> Iterator[Counts]:
    """Calls are eager, and those of one kind are reported once. Tiny calls that only finish a loss are left out."""
    rows, *rest = case.shape
    if case.group == "gated product":
        shape = case.shape
    elif "matrix" in case.operands:  # the CPU takes the products, so the layer is narrow and has few tokens
        shape = (LAYER_TOKENS, 8, rest[1])
    else:
        shape = (min(rows, MOST_VALUES // math.prod(rest)), *rest)
    operands = [_operand(kind, shape, dtype) for kind in case.operands.split()]
    is_last_layer = "matrix" in case.operands and case.group != "gated product"
    profiler = torch.profiler.profile(with_flops=True) if is_last_layer else contextlib.nullcontext()
    with pytest.MonkeyPatch.context() as patches, profiler:
        found = counting_route(patches)
        if "backward" in case.mode:
            leaves = gpu.require_gradients(case, operands)
            results = gpu.differentiable(case.ours(*operands))
            cotangents = [_operand("x", y.shape, y.dtype) if y.ndim > 1 else torch.ones_like(y) for y in results]
            torch.autograd.grad(results, leaves, cotangents)
        else:
            case.ours(*operands)
    if is_last_layer:
        flops = sum(event.flops for event in profiler.events() if "mm" in event.name)
        found = [counts._replace(products=flops / (2 * math.prod(shape))) for counts in found]
    largest = max(counts.values for counts in found)
    yield from {counts.name: counts for counts in found if counts.values == largest}.values()


def table_row(case: gpu.Case, dtype: torch.dtype, counts: Counts) -> str:
    figures = ((counts.moved, ".2f"), (counts.reads, ".2f"), (counts.written, ".2f"), (counts.instructions, ".0f"))
    cells = [case.name, " × ".join(map(str, case.shape)), str(dtype).removeprefix("torch."), counts.name]
    cells += [", ".join(counts.kernels), *("" if value is None else format(value, style) for value, style in figures)]
    cells += [str(counts.registers), str(counts.spilled), f"{counts.products:.1f}" if counts.products else ""]
    cells += [", ".join(counts.misses()) or "met"]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", default="", help="run the cases whose groups or names hold this text")
    only = parser.parse_args().only
    heads = ["work", "shape", "dtype", "call", "kernels", "moved", "reads", "written", "instructions"]
    heads += ["registers", "spilled", "products", "targets"]
    print(f"Triton {triton.__version__}\n\n| {' | '.join(heads)} |\n{'|---' * len(heads)}|")
    for case, dtype in gpu.cases():
        if only in f"{case.group}, {case.title}":
            for counts in counts_of(case, dtype):
                print(table_row(case, dtype, counts), flush=True)


if __name__ == "__main__":
    main()
