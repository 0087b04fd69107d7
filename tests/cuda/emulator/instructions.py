"""Decode one PTX instruction into a function that runs it on a group of warps."""

import operator
import re
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from .arithmetic import (
    BITS,
    COMPARISONS,
    FLOAT_OPERATIONS,
    INTEGER_OPERATIONS,
    ROUNDINGS,
    TYPES,
    Array,
    decode,
    encode,
    flushed,
    widened,
)
from .memory import POISON, WARP, Fault
from .warps import Mask, Reader, WarpGroup

Action: TypeAlias = Callable[[WarpGroup, Mask], None]


def items_of(operand: str) -> list[str]:
    return [each.strip() for each in operand.strip("{} ").split(",")]


def _constant(text: str, dtype: np.dtype[Any]) -> Array:
    value = 0 if text == "global_smem" else int(text[2:], 16) if text[:2] in ("0f", "0d") else int(text.rstrip("U"), 0)
    bits = np.array([value % 2 ** (8 * dtype.itemsize)], BITS[dtype.itemsize])
    return bits != 0 if dtype.kind == "b" else bits.view(dtype)


class Decoder:
    """Builds the action of one instruction. It has a method for each one that is not in a table of arithmetic."""

    def __init__(self, widths: dict[str, int], name: str, operands: list[str]) -> None:
        self.widths, self.operands, (self.op, *parts) = widths, operands, name.split(".")
        self.kinds = [part for part in parts if part in TYPES]
        self.options = [part.removesuffix("::cta") for part in parts if part not in TYPES]

    def allow(self, pattern: str) -> None:
        if not all(re.fullmatch(pattern, option) for option in self.options):
            raise KeyError(self.options)

    def width(self, name: str) -> int | None:
        return self.widths.get(name) or self.widths.get(name.rstrip("0123456789"))

    def reader(self, text: str, dtype: np.dtype[Any]) -> Reader:
        if text.startswith("!"):
            return lambda group: ~group.get(text[1:], dtype)
        if self.width(text):
            return lambda group: group.get(text, dtype)
        if text.startswith("%"):
            return lambda group: group.registers[text].astype(dtype)
        value = _constant(text, dtype)
        return lambda group: value

    def address(self, text: str) -> Reader:
        base, _, offset = text.strip("[]").replace(" ", "").partition("+")
        read, shift = self.reader(base, TYPES["s64" if self.width(base) == 8 else "s32"]), np.int64(offset or 0)
        return lambda group: np.broadcast_to(read(group) + shift, group.size)

    def pure(self, function: Callable[..., Array], *dtypes: np.dtype[Any]) -> Action:
        target, *sources = self.operands
        if not self.width(target):
            raise KeyError(target)
        readers = [self.reader(*pair) for pair in zip(sources, dtypes, strict=True)]
        return lambda group, mask: group.set(target, function(*[read(group) for read in readers]), mask)

    def action(self) -> Action:
        if method := getattr(self, f"_{self.op}", None):
            return method()
        return self.floating() if "f" in self.kinds[0] and self.op != "selp" else self.integer()

    def integer(self) -> Action:
        (letters, function), own = INTEGER_OPERATIONS[".".join([self.op, *self.options])], TYPES[self.kinds[0]]
        wide = widened(np.zeros(0, own)).dtype if "w" in letters else own
        result, *dtypes = ({"t": own, "w": wide, "u": TYPES["u32"], "p": TYPES["pred"]}[each] for each in letters)
        return self.pure(lambda *args: function(*args).astype(result, copy=False), *dtypes)

    def floating(self) -> Action:
        function = FLOAT_OPERATIONS[".".join([self.op, *(each for each in self.options if each not in ("rn", "ftz"))])]
        kind, dtype, flushes = self.kinds[0].removesuffix("x2"), TYPES[self.kinds[0]], "ftz" in self.options

        def compute(*args: Array) -> Array:
            if "16" in kind:
                args = [decode(np.array(x).view(np.uint16), kind) for x in np.broadcast_arrays(*args)]
            result = flushed(function(*map(flushed, args))) if flushes else function(*args)
            return result if self.op == "copysign" else encode(result, kind).view(dtype)

        return self.pure(compute, *[dtype] * (len(self.operands) - 1))

    def _setp(self) -> Action:
        (test,), (kind,) = (COMPARISONS[option] for option in self.options), self.kinds
        if not kind.endswith("x2"):
            return self.pure(lambda a, b: test(decode(a, kind), decode(b, kind)), *[TYPES[kind]] * 2)
        targets, readers = self.operands[0].split("|"), [self.reader(each, BITS[4]) for each in self.operands[1:]]

        def compare_halves(group: WarpGroup, mask: Mask) -> None:
            a, b = (decode(np.array(read(group)).view(np.uint16), kind[:-2]).reshape(-1, 2) for read in readers)
            for target, holds in zip(targets, test(a, b).T, strict=True):
                group.set(target, holds, mask)

        return compare_halves

    def _mov(self) -> Action:
        (targets, sources), dtype = map(items_of, self.operands), TYPES[self.kinds[0]]
        if len(targets) == len(sources):
            return self.integer()
        readers = [self.reader(source, BITS[dtype.itemsize // len(sources)]) for source in sources]

        def regroup(group: WarpGroup, mask: Mask) -> None:
            whole = np.stack(np.broadcast_arrays(*[read(group) for read in readers]), 1)
            for target, part in zip(targets, whole.view(BITS[dtype.itemsize // len(targets)]).T, strict=True):
                group.set(target, part.copy(), mask)

        return regroup

    def _cvt(self) -> Action:
        self.allow("rn|r[nzmp]i")
        (to, source), whole = self.kinds, ROUNDINGS.get("".join(self.options), lambda x: x)

        def convert(x: Array) -> Array:
            x = whole(decode(x, source))
            if "f" in to:
                return encode(x, to.removesuffix("x2"))
            if "f" in source:
                limits = np.iinfo(TYPES[to])
                x = np.clip(np.nan_to_num(x.astype(np.longdouble)), limits.min, limits.max)
            return x.astype(TYPES[to]).astype(BITS[self.width(self.operands[0])])

        def pack(high: Array, low: Array) -> Array:
            return convert(high).view(np.uint16).astype(np.uint32) << 16 | convert(low).view(np.uint16)

        return self.pure(pack if "x2" in to else convert, *[TYPES[source]] * (len(self.operands) - 1))

    def _createpolicy(self) -> Action:
        return lambda group, mask: None

    def _shfl(self) -> Action:
        self.allow("sync|bfly|idx")
        target, source, choice, clamp, members = self.operands
        if int(clamp, 0) != 31 or int(members, 0) not in (-1, 2**32 - 1):
            raise KeyError("part of a warp")
        value, lane = (self.reader(each, TYPES["b32"]) for each in (source, choice))

        def shuffle(group: WarpGroup, mask: Mask) -> None:
            group.whole_warps(mask)
            own, other = np.arange(group.size), lane(group) & 31
            picks = own ^ other if "bfly" in self.options else own & ~31 | other
            group.set(target, np.broadcast_to(value(group), group.size)[picks], mask)

        return shuffle

    def _redux(self) -> Action:
        """Reduce over a warp. This serves `vote` too."""
        names = {"max": np.max, "min": np.min, "add": np.sum, "any": np.any, "all": np.all}
        combine, dtype, (target, source, members) = names[self.options[1]], TYPES[self.kinds[0]], self.operands
        value, lanes_named = self.reader(source, dtype), self.reader(members, TYPES["s32"])

        def reduce(group: WarpGroup, mask: Mask) -> None:
            group.whole_warps(mask)
            if (lanes_named(group) != -1).any():
                raise NotImplementedError("a reduction over part of a warp")
            lanes = np.broadcast_to(value(group), group.size).reshape(-1, WARP)
            group.set(target, combine(lanes, 1).astype(dtype).repeat(WARP), mask)

        return reduce

    _vote = _redux

    def _ld(self) -> Action:
        self.allow(r"param|global|shared|volatile|v[24]|L[12]::(evict_\w+|cache_hint)|c[ag]")
        targets, dtype = items_of(self.operands[0]), TYPES[self.kinds[0]]
        size, register = dtype.itemsize * len(targets), BITS[self.width(targets[0])]
        dtype = dtype if dtype.kind == "i" else BITS[dtype.itemsize]
        if "param" in self.options:
            name = self.operands[1].strip("[]")
            return lambda group, mask: group.set(
                targets[0], np.frombuffer(group.launch.arguments[name], dtype, 1).astype(register), mask
            )
        address = self.address(self.operands[1])

        def load(group: WarpGroup, mask: Mask) -> None:
            addresses, threads = group.places(address, size, mask)
            if "shared" in self.options:
                data = group.shared.read(addresses, size, threads)
            else:
                data = operator.getitem(*group.launch.cells(addresses, size, "read"))
            values = np.zeros((len(targets), group.size), register)
            values[:, slice(None) if mask is None else mask] = data.view(dtype).reshape(-1, len(targets)).T
            for target, value in zip(targets, values, strict=True):
                group.set(target, value, mask)

        return load

    def _st(self) -> Action:
        self.allow(r"global|shared|v[24]")
        address, dtype = self.address(self.operands[0]), BITS[TYPES[self.kinds[0]].itemsize]
        readers = [self.reader(source, dtype) for source in items_of(self.operands[1])]
        size = dtype.itemsize * len(readers)

        def store(group: WarpGroup, mask: Mask) -> None:
            addresses, threads = group.places(address, size, mask)
            data = np.stack([np.broadcast_to(read(group), group.size) for read in readers], 1)
            data = np.ascontiguousarray(data if mask is None else data[mask])
            if "shared" in self.options:
                group.shared.write(addresses, data.view(np.uint8), threads)
                return
            cells, indices = group.launch.cells(addresses, size, "written")
            cells[indices] = data.view(cells.dtype).ravel()
            if cells[indices].tobytes() != data.tobytes():
                raise Fault("two threads store different values at one address")

        return store

    def _atom(self) -> Action:
        self.allow("global|gpu|relaxed|exch")
        (target, place, source), dtype = self.operands, TYPES[self.kinds[0]]
        address, value = self.address(place), self.reader(source, dtype)

        def exchange(group: WarpGroup, mask: Mask) -> None:
            addresses, _ = group.places(address, dtype.itemsize, mask)
            cells, indices = group.launch.cells(addresses, dtype.itemsize, "written")
            values, cells = np.broadcast_to(value(group), group.size).copy(), cells.view(dtype)
            for lane, index in zip(range(group.size) if mask is None else np.flatnonzero(mask), indices, strict=True):
                cells[index], values[lane] = values[lane], cells[index]
            group.set(target, values, mask)

        return exchange

    def _ldmatrix(self) -> Action:
        """Also `stmatrix`. Each eight lanes address the rows of one 8 by 8 matrix, and four lanes hold a row."""
        self.allow("sync|aligned|m8n8|x[124]|trans|shared")
        is_load, axes = self.op == "ldmatrix", (0, 1, 3, 2) if "trans" in self.options else (0, 1, 2, 3)
        registers, address = items_of(self.operands[not is_load]), self.address(self.operands[is_load])
        count = len(registers)

        def move(group: WarpGroup, mask: Mask) -> None:
            group.whole_warps(mask)
            active = np.ones(group.size, bool) if mask is None else mask
            addresses, threads = group.places(address, 16, active & (group.threads % WARP < 8 * count))
            if is_load:
                rows = group.shared.read(addresses, 16, threads).view(np.uint16).reshape(-1, count, 8, 8)
                words = rows.transpose(axes).copy().view(np.uint32).reshape(-1, count, WARP)
                for index, name in enumerate(registers):
                    value = np.zeros(group.size, np.uint32)
                    value[active] = words[:, index].ravel()
                    group.set(name, value, mask)
                return
            held = [np.broadcast_to(self.reader(name, BITS[4])(group), group.size) for name in registers]
            words = np.stack([each[active].reshape(-1, WARP) for each in held], 1)
            rows = words.view(np.uint16).reshape(-1, count, 8, 8).transpose(axes).copy()
            group.shared.write(addresses, rows.view(np.uint8).reshape(-1, 16), threads)

        return move

    _stmatrix = _ldmatrix

    def _mma(self) -> Action:
        """Ampere's product of a 16 by 16 and a 16 by 8 matrix of halves, spread over a warp, added up in float32."""
        self.allow("sync|aligned|m16n8k16|row|col")
        targets, *sources = map(items_of, self.operands)
        left, right, addend = ([self.reader(name, BITS[4]) for name in names] for names in sources)

        def held(group: WarpGroup, readers: list[Reader], kind: str) -> Array:
            """Its axes are the warp, the lane divided by 4, the remainder, and the lane's values."""
            words = np.stack([np.broadcast_to(read(group), group.size) for read in readers], 1)
            return decode(words.view(BITS[TYPES[kind].itemsize]), kind).reshape(group.size // WARP, 8, 4, -1)

        def multiply(group: WarpGroup, mask: Mask) -> None:
            group.whole_warps(mask)
            a = held(group, left, self.kinds[1]).reshape(-1, 8, 4, 2, 2, 2).transpose(0, 4, 1, 3, 2, 5)
            b = held(group, right, self.kinds[2]).reshape(-1, 8, 4, 2, 2).transpose(0, 3, 2, 4, 1)
            product = a.reshape(-1, 16, 16).astype(np.float64) @ b.reshape(-1, 16, 8).astype(np.float64)
            spread = product.reshape(-1, 2, 8, 4, 2).transpose(0, 2, 3, 1, 4).reshape(group.size, 4)
            totals = spread + held(group, addend, "f32").reshape(group.size, 4)
            for target, total in zip(targets, totals.T, strict=True):
                group.set(target, total.astype(np.float32), mask)

        return multiply

    def _cp(self) -> Action:
        """The target holds poison until the wait that covers it."""
        self.allow("async|c[ag]|shared|global|commit_group|wait_group")

        def wait(group: WarpGroup, mask: Mask) -> None:
            while len(group.copies) > int(self.operands[0]) + 1:
                for copy in group.copies.pop(0):
                    group.shared.write(*copy)

        if "global" not in self.options:
            return wait if self.operands else lambda group, mask: group.copies.append([])
        (target, source), size = map(self.address, self.operands[:2]), int(self.operands[2], 0)
        filled = self.reader(self.operands[-1], TYPES["u32"])

        def start(group: WarpGroup, mask: Mask) -> None:
            active, counts = np.ones(group.size, bool) if mask is None else mask, filled(group)
            if ((counts != 0) & (counts != size)).any():
                raise NotImplementedError("a partial cp.async")
            data, reads = np.zeros(group.size, f"V{size}"), active & (counts != 0)
            if reads.any():
                addresses, threads = group.places(source, size, reads)
                data[reads] = operator.getitem(*group.launch.cells(addresses, size, "read"))
            (addresses, threads), data = group.places(target, size, mask), data[active].view(np.uint8).reshape(-1, size)
            group.shared.write(addresses, np.full_like(data, POISON), threads)
            group.copies[-1].append((addresses, data, threads))

        return start

    def _bar(self) -> Action:
        """Only `bar.warp.sync` comes here."""
        if self.options != ["warp", "sync"]:
            raise KeyError(self.options)
        return WarpGroup.whole_warps
