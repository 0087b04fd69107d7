"""The shapes, axes and dtypes of one call, worked out once for every array library and back end.

A `Request` is what the user asked for, whatever the arrays. A `Call` is a request on operands of known shapes and
dtypes. Its program and its `OutputSpec` are all that a back end needs beside the operands.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import lru_cache
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from nonlin.graph.guards import guarded
from nonlin.graph.node import walk
from nonlin.graph.primitive import Precision
from nonlin.graph.program import Memo, Program
from nonlin.graph.stages import needs_whole_rows
from nonlin.runtime.checks import Check, fitted_checks
from nonlin.runtime.layout import broadcast
from nonlin.targets.emitter import NUMBER

Mode: TypeAlias = Literal["value", "vjp", "jvp"]
Shape: TypeAlias = tuple[int, ...]

FLOATS = ("float64", "float32", "float16", "bfloat16")
INTEGERS = tuple(f"{sign}int{width}" for sign in ("", "u") for width in (8, 16, 32, 64))
LONGEST_IN_FLOAT32 = 2**24  # the positions and counts of a longer row need float64


@lru_cache(maxsize=64)
def dtype_name(dtype: Any) -> str:
    """The name of the float type that a user has asked for, in any library's spelling."""
    is_torch = str(dtype).startswith("torch.")
    name = str(dtype).removeprefix("torch.")
    is_numpy = not is_torch and (not isinstance(dtype, str) or name.startswith(("<", ">")))
    if name not in FLOATS and is_numpy:
        name = np.dtype(dtype).name
    if name not in FLOATS:
        raise TypeError(f"dtype must be {', '.join(FLOATS[:-1])} or {FLOATS[-1]}, not {dtype}")
    return name


def widest(*dtypes: str) -> str:
    """The narrowest float type that holds all of these. For float16 with bfloat16, that is float32."""
    distinct = set(dtypes)
    if "float64" in distinct:
        return "float64"
    return distinct.pop() if len(distinct) == 1 else "float32"


def working_dtype(dtype: str) -> str:
    """The type that arithmetic is done in, for results of `dtype`."""
    return "float64" if dtype == "float64" else "float32"


@dataclass(eq=False)
class Request(Memo):
    """What is asked of a program, whatever the arrays.

    Its operands are the seeds (the cotangents of a vjp or the tangents of a jvp), and then the program's inputs.
    """

    program: Program
    mode: Mode = "value"
    by: tuple[int, ...] = ()  # the inputs to differentiate by
    axis: Any = -1
    keepdims: bool = True
    dtype: str | None = None
    checks: tuple[Check, ...] = ()
    unchecked: tuple[Check, ...] | None = None  # those that could not be run; None if the operands tell

    def __post_init__(self) -> None:
        super().__init__()
        program, returns = self.program, self.program.returns
        if self.mode == "vjp":
            # The cotangent of a result with a dtype of its own must not decide that of the gradients.
            has_own_dtype = {*returns.integer, *returns.widened}
            seed_roles = ["parameter" if index in has_own_dtype else "data" for index in range(len(program.outputs))]
            seed_names = ["dy"] * len(seed_roles)
        else:
            seed_roles = [program.roles[index] for index in self.by]
            seed_names = [f"d{program.names[index]}" for index in self.by]
        self.seeds = len(seed_roles)
        self.roles, self.names = (*seed_roles, *program.roles), (*seed_names, *program.names)

    def on(self, program: Program, **changes: Any) -> Request:
        """The same request of another program, whose first inputs are this one's."""
        return request_for(program, **{name: getattr(self, name) for name in _SETTINGS} | changes)

    def changed(self, **changes: Any) -> Request:
        """This request with other settings."""
        return self.recent(tuple(changes.items()), lambda: self.on(self.program, **changes))

    def derived(self, program: Program) -> Program:
        """The program to run for this mode: the forward one itself, its vjp or its jvp."""
        if self.mode == "value":
            return program
        return program.vjp(self.by) if self.mode == "vjp" else program.jvp(self.by)

    def is_dropped(self, operand: int) -> bool:
        """Whether the caller's array for this operand lacks the row's axes."""
        is_seed = operand < self.seeds
        if is_seed and self.mode == "vjp":  # a cotangent is shaped like its result, and a tangent like its input
            return self.drops_axis(operand)
        index = self.by[operand] if is_seed else operand - self.seeds
        return bool(self.program.inputs[index].attr.extent == "dropped")

    def drops_axis(self, output: int) -> bool:
        """Whether this result of the forward call lacks the row's axes."""
        return self.program.per_row[output] and not self.keeps_axis(output)

    def keeps_axis(self, output: int) -> bool:
        """Whether this result keeps the row's axes, with length 1, if it has one value for each row."""
        return self.keepdims or output in self.program.returns.keeps_axis

    def result_dtypes(self, dtype: str) -> tuple[str, ...]:
        """The dtype of each result of the forward call, for data of this dtype."""
        returns = self.program.returns

        def dtype_of(output: int) -> str:
            if output in returns.integer:
                return "int64"
            return self.dtype or (working_dtype(dtype) if output in returns.widened else dtype)

        return tuple(map(dtype_of, range(len(self.program.outputs))))


_SETTINGS = [entry.name for entry in fields(Request)[1:]]


def row_axes(axis: Any, rank: int) -> tuple[int, ...]:
    """The axes that make up a row, in ascending order. An array with no axes counts as a row of one entry."""
    if axis is None:
        return tuple(range(rank))
    axes = axis if isinstance(axis, tuple) else (axis,)
    if not all(type(entry) is int for entry in axes):
        raise TypeError(f"axis must be an int, a tuple of ints or None, not {axis!r}")
    return () if rank == 0 and axes in ((0,), (-1,)) else tuple(sorted(normalize_axis_tuple(axes, rank, "axis")))


def request_for(program: Program, **settings: Any) -> Request:
    """The request with these settings. Equal ones are one object, so that they share what is cached on them."""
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
        pairs = zip(sums, program.per_row, strict=True)
        return [tuple(sorted((*summed, *self.axes))) if is_per_row else summed for summed, is_per_row in pairs]

    def shapes(self, program: Program, full: Shape) -> list[Shape]:
        """The shape of each output, for operands that broadcast to `full`."""
        return [_collapse(full, axes) if axes else full for axes in self.collapsed(program)]

    def of_outputs(self, outputs: Sequence[int]) -> OutputSpec:
        """The spec of only these outputs."""
        sums = tuple([self.sums[index] for index in outputs]) if self.sums else ()
        return self._replace(dtypes=tuple([self.dtypes[index] for index in outputs]), sums=sums)

    def of_gradients(
        self, backward: Program, shapes: Sequence[Shape], full: Shape, dtypes: Sequence[str]
    ) -> OutputSpec:
        """The output spec of a vjp by inputs of these shapes: each gradient is summed where its input was broadcast."""
        sums = []
        for shape, is_per_row in zip(shapes, backward.per_row, strict=True):
            summed_by_program = self.axes if is_per_row else ()
            sums.append(tuple([axis for axis in _broadcast_axes(shape, full) if axis not in summed_by_program]))
        return OutputSpec(self.axes, tuple(dtypes), self.widest, tuple(sums) if any(sums) else ())


def _collapse(shape: Shape, axes: Sequence[int]) -> Shape:
    return tuple([1 if axis in axes else size for axis, size in enumerate(shape, -len(shape))])


def _broadcast_axes(shape: Shape, full: Shape) -> list[int]:
    """The axes, counted from the end, along which `shape` is repeated to give `full`."""
    return [axis for axis in range(-len(full), 0) if (axis < -len(shape) or shape[axis] == 1) and full[axis] != 1]


def common_shape(program: Program, shapes: Sequence[Shape]) -> Shape:
    """The shape to which the inputs of a program broadcast. The error names each of them."""
    try:
        return broadcast(shapes)
    except ValueError as error:
        listed = ", ".join(
            f"{name} {tuple(shape)}" for name, shape in zip(program.names, shapes, strict=False) if shape
        )
        raise ValueError(f"{program.name}: {error}: {listed}") from None


def check_dtypes(request: Request, dtypes: Sequence[str]) -> None:
    """Raise TypeError for an operand whose dtype does not suit its role."""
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
    for x, dtype in zip(program.inputs, dtypes[request.seeds :], strict=True):
        if x.attr.accepts == "no booleans" and dtype == "bool":
            raise TypeError(f"{program.name} adds {x.attr.name}, so it cannot be boolean: pass a mask as where")
        if x.attr.accepts == "booleans" and dtype not in ("bool", NUMBER):
            raise TypeError(
                f"{program.name} uses {x.attr.name} as a mask, or with & | or ~, so it must be boolean, not {dtype}: "
                f"pass {x.attr.name} != 0, or add an additive mask as a bias"
            )


def _uses_positions(program: Program) -> bool:
    """Whether the program or its gradient counts the entries of a row, which float32 can do only so far."""

    def find() -> bool:
        return needs_whole_rows(program) or any(node.op == "position" for node in walk(program.outputs))

    return program.spans_rows and program.cached("uses positions", find)


def _is_same_along_row(shape: Shape, axes: tuple[int, ...]) -> bool:
    return all(axis < -len(shape) or shape[axis] == 1 for axis in axes)


def _guarded(program: Program, checks: tuple[Check, ...]) -> Program:
    conditions = [(check.positions, check.holds) for check in checks]
    return program.cached(("guarded", checks), lambda: guarded(program, conditions))


class Call:
    """A request on operands of these shapes and dtypes.

    `dtype` is that of the data together, by their library's rules. `unchecked` has the checks whose operands cannot be
    read: the program is then guarded, so that a failure gives NaN.
    """

    def __init__(
        self,
        request: Request,
        shapes: Sequence[Shape],
        dtypes: Sequence[str],
        dtype: str,
        unchecked: tuple[Check, ...] = (),
    ) -> None:
        forward, seeds = request.program, request.seeds
        self.shapes = list(shapes)  # with the row's axes put back
        self.restored: dict[int, tuple[Any, ...]] = {}  # for each operand that lacks those, the index that does so
        axes = self._restore_axes(request) if forward.spans_rows else ()
        self.shape = common_shape(forward, self.shapes[seeds:])
        length = math.prod(self.shape[axis] for axis in axes)
        if axes:
            forward = self._with_shared_inputs(forward, self.shapes[seeds:], axes)
        self._check_result_shapes(forward, self.shapes[seeds:], axes)

        result_dtypes = request.result_dtypes(dtype)
        is_long = _uses_positions(forward) and length > LONGEST_IN_FLOAT32
        deciding = "float64" if is_long else widest(dtype, *[name for name in result_dtypes if name in FLOATS])
        self.spec = OutputSpec(axes, result_dtypes, deciding)
        self.checks = fitted_checks(request.checks, deciding, length)
        if unchecked:
            forward = _guarded(forward, fitted_checks(unchecked, deciding))
        self.program = request.derived(forward)

        self.squeezed: list[tuple[int, ...]] = []  # for each output, the axes that the caller's result lacks
        if request.mode == "vjp":
            self._describe_gradients(request, forward, dtypes, request.dtype or dtype)
            return
        if seeds:
            self.shape = common_shape(self.program, self.shapes)
            self._check_extents(self.program, self.shapes, axes)
        for output, is_per_row in enumerate(self.program.per_row):
            self.squeezed.append(axes if is_per_row and not request.keeps_axis(output) else ())

    def _check_result_shapes(self, program: Program, shapes: Sequence[Shape], axes: tuple[int, ...]) -> None:
        """One kernel gives all the results of a tuple one shape, so refuse a call in which NumPy would not."""
        shape_by_name = dict(zip(program.names, shapes, strict=True))
        for output, names in enumerate(program.returns.reads):
            own = broadcast([(), *[shape_by_name[name] for name in names if name in shape_by_name]])
            skipped = axes if program.per_row[output] else ()
            if any(axis not in skipped for axis in _broadcast_axes(own, self.shape)):
                raise ValueError(
                    f"result {output} of {program.name} is made of arguments of shape {own}, but the call has shape "
                    f"{self.shape}. The results of a tuple share one shape: broadcast those arguments, or compute that "
                    "result outside the formula"
                )

    def _restore_axes(self, request: Request) -> tuple[int, ...]:
        """Put the row's axes back in the shapes that lack them, and return those axes, counted from the end."""
        rank = 0
        for index, shape in enumerate(self.shapes[request.seeds :], request.seeds):
            # An operand without the last axis may have more of the others than those with it, as labels may.
            gains_an_axis = request.axis == -1 and bool(shape) and request.is_dropped(index)
            rank = max(rank, len(shape) + 1 if gains_an_axis else len(shape))
        axes = tuple(axis - rank for axis in row_axes(request.axis, rank))
        result_rank = rank - len(axes)
        for index, shape in enumerate(self.shapes):
            if not shape or not request.is_dropped(index):
                continue
            missing = result_rank - len(shape)
            is_cotangent = request.mode == "vjp" and index < request.seeds
            if missing < 0 or (missing and is_cotangent):
                raise ValueError(
                    f"{request.names[index]} has {len(shape)} axes, but the result of {request.program.name} has "
                    f"{result_rank}"
                )
            entries, sizes = iter([None] * missing + [slice(None)] * len(shape)), iter(shape)
            self.restored[index] = tuple([None if axis in axes else next(entries) for axis in range(-rank, 0)])
            self.shapes[index] = tuple([1 if entry is None else next(sizes) for entry in self.restored[index]])
        return axes

    def _check_extents(self, program: Program, shapes: Sequence[Shape], axes: tuple[int, ...]) -> None:
        """Refuse an operand that varies along an axis on which the formula needs it to be the same."""
        for node, shape in zip(program.inputs, shapes, strict=True):
            if node.attr.length is not None and node.attr.role == "data":
                length = math.prod(self.shape[axis] for axis in axes)
                if length < node.attr.length or length > node.attr.length:  # an unknown one is NaN
                    raise ValueError(f"{program.name} is written for rows of {node.attr.length} entries, not {length}")
            if node.attr.extent == "scalar" and shape:
                raise ValueError(
                    f"{program.name}: {node.attr.name} must be one number, not of shape {tuple(shape)}. A formula "
                    "takes an array there only if it reduces with keepdims=True"
                )
            if not node.per_element and not _is_same_along_row(shape, axes):
                raise ValueError(
                    f"{program.name}: {node.attr.name} has shape {tuple(shape)}, but may hold only one value for each "
                    f"row: give it shape {_collapse(self.shape, axes)}, as with keepdims"
                )

    def _with_shared_inputs(self, program: Program, shapes: Sequence[Shape], axes: tuple[int, ...]) -> Program:
        """The program, specialised for the inputs that do not vary along the row in this call."""
        self._check_extents(program, shapes, axes)
        if _is_same_along_row(self.shape, axes):
            return program
        inputs = enumerate(zip(program.inputs, shapes, strict=True))
        shared = tuple([index for index, (x, shape) in inputs if x.per_element and _is_same_along_row(shape, axes)])
        return program.cached(("sharing", shared), lambda: program.sharing(shared)) if shared else program

    def _describe_gradients(self, request: Request, forward: Program, dtypes: Sequence[str], dtype: str) -> None:
        """Set the outputs of a vjp. A gradient has the shape of its input, and a parameter's has its dtype too."""
        seeds, spec = request.seeds, self.spec
        for dy, result in zip(self.shapes, spec.shapes(forward, self.shape), strict=False):
            if len(dy) > len(result) or _broadcast_axes(result, common_shape(self.program, [dy, result])):
                raise ValueError(f"dy has shape {tuple(dy)}, but the result of {forward.name} has shape {result}")
        shapes, gradient_dtypes = [self.shapes[seeds + index] for index in request.by], []
        for index in request.by:
            given = dtypes[seeds + index]
            if forward.roles[index] == "parameter" and not request.dtype:
                gradient_dtypes.append(given if given in FLOATS else working_dtype(spec.widest))
            else:
                gradient_dtypes.append(dtype)
        self.spec = spec.of_gradients(self.program, shapes, self.shape, gradient_dtypes)
        for index, shape in zip(request.by, shapes, strict=True):
            restored = self.restored.get(seeds + index, ())
            added = [axis for axis, entry in enumerate(restored, -len(restored)) if entry is None]
            self.squeezed.append((*range(-len(self.shape), -len(shape)), *added))

    def aligned(self, operands: Sequence[Any]) -> Sequence[Any]:
        """The operands with the row's axes put back where they lack them, so that they broadcast together."""
        if not self.restored:
            return operands
        return [x[self.restored[index]] if index in self.restored else x for index, x in enumerate(operands)]

    def result_shape(self, output: int) -> Shape:
        """The shape of a result as the caller gets it."""
        shape = self.spec.shapes(self.program, self.shape)[output]
        return tuple([size for axis, size in enumerate(shape, -len(shape)) if axis not in self.squeezed[output]])
