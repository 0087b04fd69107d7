"""activation(x·w_gateᵀ, x·w_upᵀ) as one kernel. The products are a template, and the rest is printed from the graph."""

from typing import NamedTuple

from nonlin.graph.lowering import lower
from nonlin.graph.node import walk
from nonlin.graph.program import Program
from nonlin.targets.emitter import NUMBER
from nonlin.targets.triton.rare_branches import evaluate_with_branches, without_rare_sides
from nonlin.targets.triton.values import BlockContext
from nonlin.targets.triton.variant import FORMATS, WIDEST_ACCESS, OperandAccess, Variant
from nonlin.targets.triton.writer import KernelSource

BAND = 8  # tiles of tokens go in bands, which share the weights in the cache


class ProductTile(NamedTuple):
    """A tile of the result has `tokens` by `hidden` values, and sums `depth` terms at a time."""

    tokens: int
    hidden: int
    depth: int
    warps: int
    stages: int
    is_up_first: bool | None = None  # in memory; None if the weights are read through plain pointers


class _ProductPrinter:
    def __init__(self, program: Program, format: str, product: ProductTile) -> None:
        self.program, self.format, self.product = program, format, product
        operands = tuple(OperandAccess("float32" if index < 2 else NUMBER) for index in range(len(program.inputs)))
        self.block = BlockContext(program.inputs, Variant(program.precision(format), operands, approximate=True))
        self.writer, self.let = self.block.writer, self.block.let

    def _activated(self, *projections: str) -> str:
        """Print the activation, without the rare sides of `graph.full_range`: the accumulators leave no registers."""
        arithmetic = self.block.arithmetic
        outputs = lower(without_rare_sides(self.program.outputs), arithmetic.machine)
        known = self.block.read(set(walk(outputs)), projections.__getitem__)
        (value,) = evaluate_with_branches(arithmetic, outputs, known)
        return arithmetic.encode(f"tl.broadcast({value}, {projections[0]})[0]", self.format)

    def _sizes(self, *names: str) -> None:
        for name in ("tokens", "hidden", "depth", *names):
            self.writer.argument(name, "i32")

    def tiled(self) -> dict[str, int]:
        """Print the kernel for many tokens. One descriptor covers both weights, so one accumulator takes both."""
        (tokens, hidden, depth, *_, is_up_first), writer, let = self.product, self.writer, self.let
        for name, shape in (("x", [tokens, depth]), ("weights", [2, hidden, depth]), ("y", [tokens, hidden])):
            writer.argument(name, f"tensordesc<{FORMATS[self.format].name}{shape}>")
        self._sizes()
        down, across = let(f"(tokens + {tokens - 1}) // {tokens}"), let(f"(hidden + {hidden - 1}) // {hidden}")
        with writer.loop("tl.program_id(0)", f"{down} * {across}", "tl.num_programs(0)", "flatten=True") as tile:
            first = let(f"{tile} // ({BAND} * {across}) * {BAND}", "first")
            band = let(f"tl.minimum({down} - {first}, {BAND})", "band")
            token = let(f"({first} + {tile} % {band}) * {tokens}", "token")
            unit = let(f"{tile} % ({BAND} * {across}) // {band} * {hidden}", "unit")
            both = let(f"tl.full([{tokens}, {2 * hidden}], 0, tl.float32)", "both")
            with writer.loop("tl.full([], 0, tl.int32)", f"(depth + {depth - 1}) // {depth}") as step:
                weights = f"weights.load([0, {unit}, {step} * {depth}]).reshape({2 * hidden}, {depth}).T"
                writer.do(f"{both} = tl.dot(x.load([{token}, {step} * {depth}]), {weights}, {both})")
            halves = let(f"tl.split(tl.permute(tl.reshape({both}, [{tokens}, 2, {hidden}]), (0, 2, 1)))")
            gate, up = (f"{halves}[{index}]" for index in ((1, 0) if is_up_first else (0, 1)))
            writer.do(f"y.store([{token}, {unit}], {self._activated(gate, up)})")
        return {}

    def decoding(self) -> dict[str, int]:
        """Print the kernel for a few tokens, where the cost is that of reading the weights."""
        (tokens, hidden, depth, *_), writer, let = self.product, self.writer, self.let
        pointers = [writer.argument(name, f"*{FORMATS[self.format].name}") for name in ("x", "w_gate", "w_up", "y")]
        self._sizes("x_stride", "w_stride")
        token = let(f"tl.arange(0, {tokens})[None, :]", "token")
        unit = let(f"tl.program_id(0) * {hidden} + tl.arange(0, {hidden})[:, None]", "unit")
        starts = let(f"tl.minimum({unit}, hidden - 1).to(tl.int64) * (w_stride // 8 * 8)", "starts")
        sums = [let(f"tl.full([{hidden}, {tokens}], 0, tl.float32)", name) for name in ("gate", "up")]
        with writer.loop("tl.full([], 0, tl.int32)", f"(depth + {depth - 1}) // {depth}") as step:
            k = let(f"{step} * {depth} + tl.arange(0, {depth})", "k")
            in_bounds = let(f"{k} < depth // 8 * 8", "in_bounds")
            offsets = f"{token}.to(tl.int64) * (x_stride // 8 * 8) + {k}[:, None]"
            values = let(f"tl.load(x + {offsets}, ({token} < tokens) & {in_bounds}[:, None], 0)")
            for total, weights in zip(sums, pointers[1:], strict=False):
                loaded = f"tl.load({weights} + {starts} + {k}[None, :], {in_bounds}[None, :], 0)"
                writer.do(f"{total} = tl.dot({loaded}, {values}, {total})")
        mask = f"({token} < tokens) & ({unit} < hidden)"
        writer.do(f"tl.store(y + {token} * hidden + {unit}, {self._activated(*sums)}, {mask})")
        return dict.fromkeys(pointers, WIDEST_ACCESS)


def print_product(program: Program, format: str, product: ProductTile) -> KernelSource:
    """Print the gated product of an elementwise program, whose inputs are the gate, the up value, and numbers."""
    kernel = _ProductPrinter(program, format, product)
    alignments = kernel.decoding() if product.is_up_first is None else kernel.tiled()
    options = {"num_warps": product.warps, "num_stages": product.stages}
    return kernel.writer.kernel_source(program.name, "product", alignments, **options)
