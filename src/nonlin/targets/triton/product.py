"""activation(x·w_gateᵀ, x·w_upᵀ) as one kernel. The products are a template, and the rest is printed from the graph."""

from typing import NamedTuple

from nonlin.graph.lowering import lower
from nonlin.graph.node import walk
from nonlin.graph.program import Program
from nonlin.targets.emitter import NUMBER
from nonlin.targets.triton.branches import without_rare_sides
from nonlin.targets.triton.source import Printed
from nonlin.targets.triton.values import Block
from nonlin.targets.triton.variant import FORMATS, WIDEST_ACCESS, Access, Variant

BAND = 8  # tiles of tokens go in bands, which share the weights in the cache


class Product(NamedTuple):
    """A tile of the result has `tokens` by `hidden` values, and sums `depth` terms at a time."""

    tokens: int
    hidden: int
    depth: int
    warps: int
    stages: int
    is_up_first: bool | None = None  # in memory; None if the weights are read through plain pointers


class _Kernel:
    def __init__(self, program: Program, format: str, product: Product) -> None:
        self.program, self.format, self.product = program, format, product
        operands = (Access("float32"), Access("float32"), *[Access(NUMBER)] * (len(program.inputs) - 2))
        self.block = Block(program.inputs, Variant(program.precision(format), operands, rough=True))
        self.source, self.let = self.block.source, self.block.let

    def _activated(self, *projections: str) -> str:
        """Without the rare sides of `graph.full_range`, for which the accumulators leave no registers."""
        arithmetic = self.block.arithmetic
        outputs = lower(without_rare_sides(self.program.outputs), arithmetic.machine)
        known = self.block.read(set(walk(outputs)), projections.__getitem__)
        (value,) = arithmetic.evaluate(outputs, known)
        return arithmetic.encode(f"tl.broadcast({value}, {projections[0]})[0]", self.format)

    def _sizes(self, *names: str) -> None:
        for name in ("tokens", "hidden", "depth", *names):
            self.source.argument(name, "i32")

    def tiled(self) -> dict[str, int]:
        """One descriptor covers both weights where they lie, so one accumulator takes both products."""
        (tokens, hidden, depth, *_, is_up_first), source, let = self.product, self.source, self.let
        for name, shape in (("x", [tokens, depth]), ("weights", [2, hidden, depth]), ("y", [tokens, hidden])):
            source.argument(name, f"tensordesc<{FORMATS[self.format][0]}{shape}>")
        self._sizes()
        down, across = let(f"(tokens + {tokens - 1}) // {tokens}"), let(f"(hidden + {hidden - 1}) // {hidden}")
        with source.loop("tl.program_id(0)", f"{down} * {across}", "tl.num_programs(0)", "flatten=True") as tile:
            first = let(f"{tile} // ({BAND} * {across}) * {BAND}", "first")
            band = let(f"tl.minimum({down} - {first}, {BAND})", "band")
            token = let(f"({first} + {tile} % {band}) * {tokens}", "token")
            unit = let(f"{tile} % ({BAND} * {across}) // {band} * {hidden}", "unit")
            both = let(f"tl.full([{tokens}, {2 * hidden}], 0, tl.float32)", "both")
            with source.loop("tl.full([], 0, tl.int32)", f"(depth + {depth - 1}) // {depth}") as step:
                weights = f"weights.load([0, {unit}, {step} * {depth}]).reshape({2 * hidden}, {depth}).T"
                source.do(f"{both} = tl.dot(x.load([{token}, {step} * {depth}]), {weights}, {both})")
            halves = let(f"tl.split(tl.permute(tl.reshape({both}, [{tokens}, 2, {hidden}]), (0, 2, 1)))")
            gate, up = (f"{halves}[{index}]" for index in ((1, 0) if is_up_first else (0, 1)))
            source.do(f"y.store([{token}, {unit}], {self._activated(gate, up)})")
        return {}

    def decoding(self) -> dict[str, int]:
        """For a few tokens, where the cost is that of reading the weights."""
        (tokens, hidden, depth, *_), source, let = self.product, self.source, self.let
        pointers = [source.argument(name, f"*{FORMATS[self.format][0]}") for name in ("x", "w_gate", "w_up", "y")]
        self._sizes("x_stride", "w_stride")
        token = let(f"tl.arange(0, {tokens})[None, :]", "token")
        unit = let(f"tl.program_id(0) * {hidden} + tl.arange(0, {hidden})[:, None]", "unit")
        starts = let(f"tl.minimum({unit}, hidden - 1).to(tl.int64) * (w_stride // 8 * 8)", "starts")
        sums = [let(f"tl.full([{hidden}, {tokens}], 0, tl.float32)", name) for name in ("gate", "up")]
        with source.loop("tl.full([], 0, tl.int32)", f"(depth + {depth - 1}) // {depth}") as step:
            k = let(f"{step} * {depth} + tl.arange(0, {depth})", "k")
            live = let(f"{k} < depth // 8 * 8", "live")
            offsets = f"{token}.to(tl.int64) * (x_stride // 8 * 8) + {k}[:, None]"
            values = let(f"tl.load(x + {offsets}, ({token} < tokens) & {live}[:, None], 0)")
            for total, weights in zip(sums, pointers[1:], strict=False):
                loaded = f"tl.load({weights} + {starts} + {k}[None, :], {live}[None, :], 0)"
                source.do(f"{total} = tl.dot({loaded}, {values}, {total})")
        mask = f"({token} < tokens) & ({unit} < hidden)"
        source.do(f"tl.store(y + {token} * hidden + {unit}, {self._activated(*sums)}, {mask})")
        return dict.fromkeys(pointers, WIDEST_ACCESS)


def print_product(program: Program, format: str, product: Product) -> Printed:
    """The program is elementwise. Its inputs are the gate, the up value, and numbers."""
    kernel = _Kernel(program, format, product)
    alignments = kernel.decoding() if product.is_up_first is None else kernel.tiled()
    options = {"num_warps": product.warps, "num_stages": product.stages}
    return kernel.source.printed(program.name, "product", alignments, **options)
