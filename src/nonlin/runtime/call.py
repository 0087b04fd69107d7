"""One call: its shapes, axes and formats, worked out once for every array library and back end."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from functools import lru_cache, reduce
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from nonlin.graph.primitive import Precision
from nonlin.graph.program import Memo, Program
from nonlin.graph.stages import needs_whole_rows
from nonlin.runtime.layout import broadcast
from nonlin.targets.emitter import NUMBER

Mode: TypeAlias = Literal["value", "vjp", "jvp"]
Shape: TypeAlias = tuple[int, ...]

FLOATS = ("float64", "float32", "float16", "bfloat16")
INTEGERS = tuple(f"{sign}int{width}" for sign in ("", "u") for width in (8, 16, 32, 64))
_SCALARS = ("float", "SymFloat", "SymInt")  # testing a compiler's symbol leaves it a guard
LONGEST_IN_FLOAT32 = 2**24  # the positions and counts of a longer row need float64


@lru_cache(maxsize=64)
def dtype_name(dtype: Any) -> str:
    """The name of the float type that a user has asked for, in any library's spelling."""
    name = str(dtype).removeprefix("torch.")
    if name not in FLOATS and (name.startswith(("<", ">")) or not isinstance(dtype, str)) and name == str(dtype):
        name = np.dtype(dtype).name
    if name not in FLOATS:
        raise TypeError(f"dtype must be {', '.join(FLOATS[:-1])} or {FLOATS[-1]}, not {dtype}")
    return name


def widest(*dtypes: str) -> str:
    distinct = set(dtypes)
    return "float64" if "float64" in distinct else distinct.pop() if len(distinct) == 1 else "float32"


def working_dtype(dtype: str) -> str:
    """The type that arithmetic is done in, for results of `dtype`."""
    return "float64" if dtype == "float64" else "float32"


class Check(NamedTuple):
    """A test of the inputs at some positions. `holds` takes numbers, arrays or nodes."""

    positions: tuple[int, ...]
    holds: Callable[..., Any]
    complaint: Callable[..., str]  # from the numbers that fail
    spares_arrays: bool


def run_checks(checks: Sequence[Check], operands: Sequence[Any], readable: Callable[[Any], Any]) -> None:
    """`readable` gives a NumPy array, or None for values on a device or in a trace: reading those would stall it."""
    for positions, holds, complaint, spares_arrays in checks:
        values = [operands[position] for position in positions]
        if all(type(value).__name__ in _SCALARS for value in values):
            if not holds(*values):
                raise ValueError(complaint(*values))
        elif not spares_arrays or all(isinstance(value, int | float | np.number) for value in values):
            arrays = [value if type(value) is float else readable(value) for value in values]
            if not any(array is None for array in arrays):
                _check_arrays(holds, complaint, arrays)


def _check_arrays(holds: Callable[..., Any], complaint: Callable[..., str], arrays: Sequence[Any]) -> None:
    hidden = reduce(np.logical_or, [getattr(array, "mask", False) for array in arrays])
    flags: Any = ["external_loop", "buffered", "zerosize_ok"]
    with np.errstate(all="ignore"):
        for pieces in np.nditer([*arrays, hidden], flags, op_dtypes=[np.float64] * (len(arrays) + 1), casting="unsafe"):
            if not (passes := holds(*pieces[:-1]) | (pieces[-1] != 0)).all():
                raise ValueError(complaint(*(float(piece[passes.argmin()]) for piece in pieces[:-1])))


@dataclass(eq=False)
class Request(Memo):
    """What is asked of a program, whatever the arrays. Its operands are the seeds, and then the program's inputs."""

    program: Program
    mode: Mode = "value"
    by: tuple[int, ...] = ()  # the inputs to differentiate by
    axis: Any = -1
    keepdims: bool = True
    dtype: str | None = None
    checks: tuple[Check, ...] = ()

    def __post_init__(self) -> None:
        super().__init__()
        self.seeds = len(self.program.outputs) if self.mode == "vjp" else len(self.by)  # cotangents or tangents
        roles, names = self.program.roles, self.program.names
        is_vjp = self.mode == "vjp"
        self.roles = (*(["data"] * self.seeds if is_vjp else [roles[index] for index in self.by]), *roles)
        self.names = (*(["dy"] * self.seeds if is_vjp else [f"d{names[index]}" for index in self.by]), *names)

    def on(self, program: Program, **changes: Any) -> Request:
        """The same request of another program, whose first inputs are this one's."""
        return request_for(program, **{name: getattr(self, name) for name in _SETTINGS} | changes)

    def changed(self, **changes: Any) -> Request:
        return self.recent(tuple(changes.items()), lambda: self.on(self.program, **changes))

    def derived(self, program: Program) -> Program:
        """What is run for this mode."""
        return program if self.mode == "value" else (program.vjp if self.mode == "vjp" else program.jvp)(self.by)

    def is_dropped(self, operand: int) -> bool:
        """Whether the caller's array lacks the row's axes."""
        if operand >= self.seeds or self.mode == "jvp":
            index = operand - self.seeds if operand >= self.seeds else self.by[operand]
            return bool(self.program.inputs[index].attr.extent == "dropped")
        return self.program.per_row[operand] and not self.keepdims


_SETTINGS = [entry.name for entry in fields(Request)[1:]]


def row_axes(axis: Any, rank: int) -> tuple[int, ...]:
    """In ascending order. An array with no axes counts as a row of one entry."""
    if axis is None:
        return tuple(range(rank))
    axes = axis if isinstance(axis, tuple) else (axis,)
    if not all(type(entry) is int for entry in axes):
        raise TypeError(f"axis must be an int, a tuple of ints or None, not {axis!r}")
    return () if rank == 0 and axes in ((0,), (-1,)) else tuple(sorted(normalize_axis_tuple(axes, rank, "axis")))


def request_for(program: Program, **settings: Any) -> Request:
    """Equal requests are one object, so that they share what has been prepared for them."""
    return program.recent((Request, *sorted(settings.items())), lambda: Request(program, **settings))


class OutputSpec(NamedTuple):
    """What a back end needs beside a program and operands. Axes count from the end, so vmap leaves it as it is."""

    axes: tuple[int, ...]  # of a row, in ascending order
    dtypes: tuple[str, ...]  # of the outputs
    widest: str  # the dtype that decides the precision
    sums: tuple[tuple[int, ...], ...] = ()  # for each output, the axes over which it is summed; or nothing

    def precision(self, program: Program) -> Precision:
        return program.precision(self.widest)

    def collapsed(self, program: Program) -> list[tuple[int, ...]]:
        """For each output, the axes on which it has length 1."""
        sums = self.sums or [()] * len(program.outputs)
        return [
            tuple(sorted((*own, *self.axes))) if flag else own for own, flag in zip(sums, program.per_row, strict=True)
        ]

    def shapes(self, program: Program, full: Shape) -> list[Shape]:
        return [_collapse(full, axes) if axes else full for axes in self.collapsed(program)]

    def of_outputs(self, outputs: Sequence[int]) -> OutputSpec:
        sums = tuple([self.sums[index] for index in outputs]) if self.sums else ()
        return self._replace(dtypes=tuple([self.dtypes[index] for index in outputs]), sums=sums)

    def of_gradients(
        self, backward: Program, shapes: Sequence[Shape], full: Shape, dtypes: Sequence[str]
    ) -> OutputSpec:
        """The output spec of a vjp by inputs of these shapes: each gradient is summed where its input was broadcast."""
        sums = tuple(
            tuple(axis for axis in _broadcast_axes(shape, full) if not (flag and axis in self.axes))
            for shape, flag in zip(shapes, backward.per_row, strict=True)
        )
        return OutputSpec(self.axes, tuple(dtypes), self.widest, sums if any(sums) else ())


def _collapse(shape: Shape, axes: Sequence[int]) -> Shape:
    return tuple([1 if axis in axes else size for axis, size in enumerate(shape, -len(shape))])


def _broadcast_axes(shape: Shape, full: Shape) -> list[int]:
    return [axis for axis in range(-len(full), 0) if (axis < -len(shape) or shape[axis] == 1) and full[axis] != 1]


def common_shape(program: Program, shapes: Sequence[Shape]) -> Shape:
    try:
        return broadcast(shapes)
    except ValueError as error:
        listed = ", ".join(
            f"{name} {tuple(shape)}" for name, shape in zip(program.names, shapes, strict=False) if shape
        )
        raise ValueError(f"{program.name}: {error}: {listed}") from None


def check_dtypes(request: Request, dtypes: Sequence[str]) -> None:
    program = request.program
    for dtype, name, role in zip(dtypes, request.names, request.roles, strict=True):
        if dtype not in (NUMBER, *FLOATS, *INTEGERS, "bool"):
            raise TypeError(
                f"{program.name}, argument {name}: expected real numbers "
                f"(float64, float32, float16, bfloat16, integers or booleans), not {dtype}"
            )
        if role == "mask" and dtype != "bool":
            raise TypeError(f"{name} must be boolean, not {dtype}: pass an additive mask as bias, or {name} != 0")
        if role == "index" and dtype not in (NUMBER, *INTEGERS):
            raise TypeError(f"{program.name}, argument {name}: expected integers, not {dtype}")
        if (name, dtype) == ("bias", "bool") and program.spans_rows:
            raise TypeError(f"{program.name} adds bias, so it cannot be boolean: pass a mask as where")


class Call:
    """A request on operands of these shapes. `dtype` is that of the data together, by their library's rules."""

    def __init__(self, request: Request, shapes: Sequence[Shape], dtypes: Sequence[str], dtype: str) -> None:
        forward, seeds = request.program, request.seeds
        self.shapes = list(shapes)  # with the row's axes put back
        self.restored: dict[int, tuple[Any, ...]] = {}  # for each operand that lacks those, the index that does so
        axes = self._restore_axes(request) if forward.spans_rows else ()
        self.shape = common_shape(forward, self.shapes[seeds:])
        if axes:
            forward = self._fitted(forward, self.shapes[seeds:], axes)
        self.program = request.derived(forward)
        own = request.dtype or dtype
        is_long = needs_whole_rows(forward) and math.prod(self.shape[axis] for axis in axes) > LONGEST_IN_FLOAT32
        self.spec = OutputSpec(axes, (own,) * len(forward.outputs), "float64" if is_long else widest(dtype, own))
        if request.mode == "vjp":
            self._differentiate(request, forward, dtypes)
            return
        if seeds:
            self.shape = common_shape(self.program, self.shapes)
            self._check_extents(self.program, self.shapes, axes)
        self.squeezed = [axes if flag and not request.keepdims else () for flag in self.program.per_row]

    def _restore_axes(self, request: Request) -> tuple[int, ...]:
        operands = range(request.seeds, len(self.shapes))
        # An operand without the row's axis may have more of the others than those with it, as labels have.
        is_last = request.axis == -1
        rank = max(len(self.shapes[i]) + request.is_dropped(i) * is_last * bool(self.shapes[i]) for i in operands)
        axes = tuple(axis - rank for axis in row_axes(request.axis, rank))
        for index, shape in enumerate(self.shapes):
            if shape and request.is_dropped(index):
                missing = rank - len(axes) - len(shape)
                if missing < 0 or (missing and index < request.seeds and request.mode == "vjp"):
                    name = request.names[index]
                    raise ValueError(
                        f"{name} has {len(shape)} axes, but the result of {request.program.name} has {rank - len(axes)}"
                    )
                entries = iter([None] * missing + [slice(None)] * len(shape))
                self.restored[index] = tuple([None if axis in axes else next(entries) for axis in range(-rank, 0)])
                sizes = iter(shape)
                self.shapes[index] = tuple([1 if entry is None else next(sizes) for entry in self.restored[index]])
        return axes

    def _is_shared(self, shape: Shape, axes: tuple[int, ...]) -> bool:
        return all(axis < -len(shape) or shape[axis] == 1 for axis in axes)

    def _check_extents(self, program: Program, shapes: Sequence[Shape], axes: tuple[int, ...]) -> None:
        for node, shape in zip(program.inputs, shapes, strict=True):
            if node.attr.extent == "scalar" and shape:
                raise ValueError(
                    f"{program.name}: {node.attr.name} must be one number, not of shape {tuple(shape)}. A formula "
                    "takes an array there only if it reduces with keepdims=True"
                )
            if not node.per_element and not self._is_shared(shape, axes):
                raise ValueError(
                    f"{program.name}: {node.attr.name} has shape {tuple(shape)}, but may hold only one value for each "
                    f"row: give it shape {_collapse(self.shape, axes)}, as with keepdims"
                )

    def _fitted(self, program: Program, shapes: Sequence[Shape], axes: tuple[int, ...]) -> Program:
        """The program, told which inputs do not vary along the row."""
        self._check_extents(program, shapes, axes)
        if self._is_shared(self.shape, axes):
            return program
        inputs = enumerate(zip(program.inputs, shapes, strict=True))
        shared = tuple([index for index, (x, shape) in inputs if x.per_element and self._is_shared(shape, axes)])
        return program.cached(("sharing", shared), lambda: program.sharing(shared)) if shared else program

    def _differentiate(self, request: Request, forward: Program, dtypes: Sequence[str]) -> None:
        """A gradient has the shape of its input. A parameter's has its own float type too."""
        seeds, spec = request.seeds, self.spec
        for dy, result in zip(self.shapes, spec.shapes(forward, self.shape), strict=False):
            if len(dy) > len(result) or _broadcast_axes(result, common_shape(self.program, [dy, result])):
                raise ValueError(f"dy has shape {tuple(dy)}, but the result of {forward.name} has shape {result}")
        shapes, own = [self.shapes[seeds + index] for index in request.by], []
        for index in request.by:
            kind = dtypes[seeds + index]
            is_own = forward.roles[index] == "parameter" and not request.dtype
            own.append(kind if is_own and kind in FLOATS else working_dtype(spec.widest) if is_own else spec.dtypes[0])
        self.spec = spec.of_gradients(self.program, shapes, self.shape, own)
        self.squeezed = []
        for index, shape in zip(request.by, shapes, strict=True):
            restored = self.restored.get(seeds + index, ())
            added = [axis for axis, entry in enumerate(restored, -len(restored)) if entry is None]
            self.squeezed.append((*range(-len(self.shape), -len(shape)), *added))

    def aligned(self, operands: Sequence[Any]) -> Sequence[Any]:
        """The operands, so that they broadcast together."""
        return (
            [x[self.restored[i]] if i in self.restored else x for i, x in enumerate(operands)]
            if self.restored
            else operands
        )

    def result_shape(self, output: int) -> Shape:
        shape = self.spec.shapes(self.program, self.shape)[output]
        return tuple([size for axis, size in enumerate(shape, -len(shape)) if axis not in self.squeezed[output]])
