"""What the plain path decided for a call, in a form that serves every call of the same class."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from nonlin.cache import BoundedCache
from nonlin.frontends.pytorch import internals
from nonlin.frontends.pytorch.devices import Fill
from nonlin.frontends.pytorch.launch import Launch, launch_for
from nonlin.frontends.pytorch.operands import NAMES, TensorOrFloat, has_no_gaps, tensors_in, unsqueezed, view_of
from nonlin.frontends.pytorch.outputs import HUGE_PAGES_FROM, OutputLayout, ask_for_huge_pages
from nonlin.graph.program import Program
from nonlin.runtime.call import OutputSpec
from nonlin.runtime.checks import Check
from nonlin.runtime.cpu import planner, resizing
from nonlin.runtime.layout import View, layout_of
from nonlin.targets.llvm.formats import item_size

Operands: TypeAlias = Sequence[TensorOrFloat]


class Task(NamedTuple):
    """What to do with the operands of a call, whatever their sizes."""

    program: Program
    spec: OutputSpec
    checks: tuple[Check, ...] = ()  # of the operands, before anything is written
    needs_exact_length: bool = False  # whether it serves only rows of this very length
    align: Callable[[Operands], Operands] | None = None  # adds the row's axes to the operands that lack them
    squeezed: Sequence[tuple[int, ...]] = ()  # for the first outputs, the axes that they lack
    finish: Callable[..., Sequence[Tensor]] | None = None  # (outputs, *operands) gives the results
    finish_runs_kernel: bool = False

    def aligned(self, operands: Operands) -> Operands:
        return self.align(operands) if self.align else operands

    def with_all_axes(self, outputs: Sequence[Tensor]) -> list[Tensor]:
        return [*map(unsqueezed, outputs, self.squeezed), *outputs[len(self.squeezed) :]]


class NewOutput(NamedTuple):
    """An output that a replay allocates."""

    dtype: torch.dtype
    shape: list[int]
    stride_factors: list[list[int]]  # for each stride, the sizes whose product it is


class Plans(NamedTuple):
    """The CPU's plans for a call. Either may be empty."""

    checks: bytes
    kernel: bytes


class PreparedTask:
    """A task, made ready for the class of these operands and given outputs. It keeps none of them alive."""

    def __init__(self, task: Task, operands: Operands, given_outputs: Sequence[Tensor]) -> None:
        self.task = task
        operands, given_outputs = task.aligned(operands), task.with_all_axes(given_outputs)
        launch = launch_for(task.program, task.spec, operands)
        layout = launch.layout
        self.allocate = _allocator(layout)
        self.new_outputs: list[NewOutput] = []
        output_views = list(map(view_of, given_outputs)) or self._add_new_outputs(layout, operands)
        views = [*map(view_of, operands), *output_views]

        # A plan is cut by the number of rows and their length, so the class holds each to a factor of two.
        row_axes = task.spec.axes if task.program.spans_rows else _evenly_strided_axes(views)
        sizes = dict(enumerate(layout.shape, -len(layout.shape)))
        self.length_factors = [sizes[axis] for axis in row_axes]
        self.row_count_factors = [size for axis, size in sizes.items() if axis not in row_axes]

        self.fill = None if task.finish_runs_kernel else self._python_fill(launch)
        self._kernel_plan = b"" if task.finish_runs_kernel or self.fill else launch.plan(tuple(output_views))
        # Whether the replay can fit that plan to other sizes by itself.
        self.resizes = self._can_resize(tensors_in([*operands, *given_outputs]), views)

        checks_arrays = any(view and math.prod(view.shape) > 1 for view in self._checked_views(operands))
        depends_on_sizes = checks_arrays or (bool(self._kernel_plan) and not self.resizes)
        self.fixed_plans = None if depends_on_sizes else Plans(self._plan_checks(operands), self._kernel_plan)
        self.plans_by_layout: BoundedCache[bytes, Plans] = BoundedCache(256)

    def _add_new_outputs(self, layout: OutputLayout, operands: Operands) -> list[View]:
        """Fill in `new_outputs`. The result says how they lie, with all their axes."""
        views = []
        for index, (dtype, shape) in enumerate(zip(layout.dtypes, layout.shapes, strict=True)):
            factors = layout.stride_factors(index, operands)
            missing = self.task.squeezed[index] if index < len(self.task.squeezed) else ()
            kept = [axis for axis in range(-len(shape), 0) if axis not in missing]
            self.new_outputs.append(NewOutput(dtype, [shape[axis] for axis in kept], [factors[axis] for axis in kept]))
            views.append(View(NAMES[dtype], shape, tuple([math.prod(each) * dtype.itemsize for each in factors])))
        return views

    def _python_fill(self, launch: Launch) -> Fill | None:
        """The function that runs the kernel on a device or under the profiler. Otherwise the replay runs a plan."""
        task, fill = self.task, launch.fill
        if internals.is_profiling():
            fill = lambda operands, outputs: launch_for(task.program, task.spec, operands).run(operands, outputs)  # noqa: E731
        if fill is None or not (task.align or any(task.squeezed)):
            return fill
        return lambda operands, outputs: fill(task.aligned(operands), task.with_all_axes(outputs))

    def _can_resize(self, tensors: Sequence[Tensor], views: Sequence[View]) -> bool:
        if not self._kernel_plan or not all(map(has_no_gaps, tensors)):
            return False
        rows, length = math.prod(self.row_count_factors), math.prod(self.length_factors)
        return resizing.can_resize(self._kernel_plan, rows, length, [item_size(view.format) for view in views])

    def _checked_views(self, aligned: Operands) -> list[View | None]:
        """For each operand, how it lies if a check reads it. None reads a device's memory, which would stall it."""
        checks = self.task.checks
        numbers = {position for check in checks for position in check.positions}
        arrays = {position for check in checks if not check.spares_arrays for position in check.positions}
        views: list[View | None] = []
        for position, x in enumerate(aligned):
            is_read = position in arrays and x.is_cpu if isinstance(x, Tensor) else position in numbers
            views.append(view_of(x) if is_read else None)
        return views

    def _plan_checks(self, aligned: Operands) -> bytes:
        views = self._checked_views(aligned)
        return planner.plan_checks(self.task.program, self.task.checks, views) if any(views) else b""

    def make_plans(self, layout_key: bytes, operands: Operands, outputs: Sequence[Tensor]) -> Plans:
        """Plan for sizes and strides that `plans_by_layout` lacks. The replay calls this."""
        task, kernel_plan = self.task, self._kernel_plan
        operands = task.aligned(operands)
        if kernel_plan and not self.resizes:
            views = list(map(view_of, (*operands, *task.with_all_axes(outputs))))
            kernel_plan = planner.plan(task.program, task.spec, views)
        return self.plans_by_layout.put(layout_key, Plans(self._plan_checks(operands), kernel_plan))


def _evenly_strided_axes(views: Sequence[View]) -> list[int]:
    """The fastest axes of the last output, as far as every operand steps through them as through one axis."""
    shape, _, strides, _ = layout_of(views)
    axes = sorted((axis for axis in range(-len(shape), 0) if shape[axis] > 1), key=strides[-1].__getitem__)
    for count, (inner, outer) in enumerate(pairwise(axes), 1):
        if any(each[outer] != each[inner] * shape[inner] for each in strides):
            return axes[:count]
    return axes


def _allocator(layout: OutputLayout) -> Callable[..., Tensor]:
    """Choose the quickest `allocate(shape, strides, dtype)` for outputs of up to about twice these sizes."""
    device, direct = layout.device, internals.allocators()

    def on_any_device(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return ask_for_huge_pages(torch.empty_strided(shape, strides, dtype=dtype, device=device))

    if direct is None:
        return on_any_device

    def on_one_of_several_gpus(*how: Any) -> Tensor:
        return direct.cuda(*how) if direct.current_cuda_device() == device.index else on_any_device(*how)

    if device.type == "cuda":
        return direct.cuda if torch.cuda.device_count() == 1 else on_one_of_several_gpus
    largest = max(math.prod(shape) * dtype.itemsize for shape, dtype in zip(layout.shapes, layout.dtypes, strict=True))
    return direct.cpu if device.type == "cpu" and 2 * largest < HUGE_PAGES_FROM else on_any_device
