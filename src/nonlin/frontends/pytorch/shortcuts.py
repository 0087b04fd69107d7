"""Learn calls on ordinary tensors, so that compiled code does all of the next one of the same class of layouts."""

import math
from array import array
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C._dynamo.guards import TensorGuards

from nonlin.frontends.fast_path import decline
from nonlin.frontends.pytorch import quick, threads
from nonlin.frontends.pytorch.launch import launch_for
from nonlin.frontends.pytorch.operands import NAMES, Operand, restored, shares_storage, tensors_in, view_of
from nonlin.frontends.pytorch.results import faster_sizes
from nonlin.frontends.pytorch.signatures import TENSOR_TYPES, distinct_sizes
from nonlin.graph.program import Program
from nonlin.runtime.call import OutputSpec, Request
from nonlin.runtime.cpu import plan
from nonlin.runtime.cpu.arguments import MAX_RANK, MAX_VALUES, is_described_fully, size_class_of
from nonlin.runtime.cpu.planner import plan as make_plan
from nonlin.runtime.cpu.planner import plan_checks
from nonlin.runtime.layout import View, layout_of
from nonlin.targets.llvm.formats import item_size

NO_OPTIONS: dict[str, Any] = {}
_KEPT, _ALIKE_KEPT = 256, 32


class Task(NamedTuple):
    """What to do with operands, whatever their sizes."""

    program: Program
    spec: OutputSpec
    finish: Callable[..., tuple[Tensor, ...]] | None = None  # (context, outputs, *operands) gives the results
    context: Any = ()
    squeezed: Sequence[tuple[int, ...]] = ()  # for the first outputs, the axes that they lack
    align: Callable[[Sequence[Operand]], Sequence[Operand]] | None = None  # if any operand lacks the row's axes
    checked: Request | None = None
    is_left_to_finish: bool = False  # all but the checks

    def run(self, operands: Sequence[Operand]) -> tuple[Tensor, ...]:
        """The long way, for a task with nothing to align, squeeze or check."""
        outputs = launch_for(self.program, self.spec, operands).run(operands)
        return self.finish(self.context, outputs, *operands) if self.finish else outputs

    def aligned(self, operands: Sequence[Operand]) -> Sequence[Operand]:
        return self.align(operands) if self.align else operands

    def unsqueezed(self, outputs: Sequence[Tensor]) -> list[Tensor]:
        return [*map(restored, outputs, self.squeezed), *outputs[len(self.squeezed) :]]

    def checked_views(self, aligned: Sequence[Operand]) -> list[View | None]:
        """Of the inputs that checks read. Reading one on a device would stall it."""
        checks, seeds = (self.checked.checks, self.checked.seeds) if self.checked else ((), 0)
        numbers = {at for check in checks for at in check.positions}
        arrays = {at for check in checks if not check.spares_arrays for at in check.positions}
        return [
            view_of(x) if (at in arrays and x.is_cpu if isinstance(x, Tensor) else at in numbers) else None
            for at, x in enumerate(aligned[seeds:])
        ]

    def plan_checks(self, aligned: Sequence[Operand]) -> bytes:
        if (request := self.checked) is None or not any(views := self.checked_views(aligned)):
            return b""
        return request.recent(tuple(views), lambda: plan_checks(request.program, request.checks, views, request.seeds))


class _Route:
    """A task, made ready for the class of these operands, and of the outputs if they are given. It keeps neither."""

    def __init__(self, task: Task, operands: Sequence[Operand], outs: Sequence[Tensor]) -> None:
        self.task, operands, outs = task, task.aligned(operands), task.unsqueezed(outs)
        launch = launch_for(task.program, task.spec, operands)
        results, inputs, outputs = launch.results, list(map(view_of, operands)), list(map(view_of, outs))
        self.allocate = results.allocator()
        self.fresh: list[tuple[torch.dtype, list[int], list[list[int]]]] = []  # each stride as a list of factors
        for index, factors in enumerate([] if outs else results.factors(operands)):
            dtype, shape, lacks = results.dtypes[index], results.shapes[index], [*task.squeezed[index:], ()][0]
            kept = [axis for axis in range(-len(shape), 0) if axis not in lacks]
            self.fresh.append((dtype, [shape[axis] for axis in kept], [factors[axis] for axis in kept]))
            outputs.append(View(NAMES[dtype], shape, tuple([math.prod(each) * dtype.itemsize for each in factors])))
        inner = task.spec.axes if task.program.spans_rows else _alike_axes([*inputs, *outputs])
        self.length = [results.shape[axis] for axis in inner]
        self.rows = [size for axis, size in enumerate(results.shape, -len(results.shape)) if axis not in inner]

        self.fill = fill = None if task.is_left_to_finish else launch.fill
        if fill and (task.align or any(task.squeezed)):
            self.fill = lambda operands, outputs: fill(task.aligned(operands), task.unsqueezed(outputs))
        self.steps = b"" if fill or task.is_left_to_finish else launch.plan(tuple(outputs))
        self.stretches = bool(self.steps) and all(map(is_packed, tensors_in([*operands, *outs])))
        if self.stretches:
            sizes = [item_size(view.format) for view in (*inputs, *outputs)]
            self.stretches = plan.can_resize(self.steps, math.prod(self.rows), math.prod(self.length), sizes)
        checks_arrays = any(view and math.prod(view.shape) > 1 for view in task.checked_views(operands))
        is_fixed = (self.stretches or not self.steps) and not checks_arrays
        self.fixed_plans = (task.plan_checks(operands), self.steps) if is_fixed else None
        self.plans: dict[bytes, tuple[bytes, bytes]] = {}

    def make_plans(self, key: bytes, operands: Sequence[Operand], outputs: Sequence[Tensor]) -> tuple[bytes, bytes]:
        task, operands, steps = self.task, self.task.aligned(operands), self.steps
        if steps and not self.stretches:
            steps = make_plan(task.program, task.spec, list(map(view_of, (*operands, *task.unsqueezed(outputs)))))
        if len(self.plans) >= _KEPT:
            self.plans.clear()
        return self.plans.setdefault(key, (task.plan_checks(operands), steps))


def _has_tied_strides(x: Tensor) -> bool:
    """Then its sizes decide the order of a result's axes."""
    strides = [stride for size, stride in zip(x.shape, x.stride(), strict=True) if stride and size > 1]
    return len(set(strides)) < len(strides)


def is_packed(x: Tensor) -> bool:
    """Whether its sizes tell its strides, but for those that are zero."""
    axes = zip(x.shape, x.stride(), faster_sizes(x), strict=True)
    return all(size == 1 or stride in (0, math.prod(factors)) for size, stride, factors in axes)


def _alike_axes(views: Sequence[View]) -> list[int]:
    """The fastest axes of the last output, as far as every operand steps through them evenly."""
    shape, _, strides, _ = layout_of(views)
    axes = sorted((axis for axis in range(-len(shape), 0) if shape[axis] > 1), key=strides[-1].__getitem__)
    for count, (inner, outer) in enumerate(pairwise(axes), 1):
        if any(each[outer] != each[inner] * shape[inner] for each in strides):
            return axes[:count]
    return axes


def _guard(values: Sequence[Any]) -> Callable[..., bool]:
    tensors = list({id(x): x for x in tensors_in(values)}.values())
    free: Any = [[None] * x.ndim for x in tensors]
    return TensorGuards(*tensors, dynamic_dims_sizes=free, dynamic_dims_strides=free).check


def _entry(
    route: _Route, values: Sequence[Any], operands: Sequence[Operand], places: Sequence[int], keep: Any
) -> tuple[Any, ...]:
    symbols, held = {size: index for index, size in enumerate(distinct_sizes(values))}, [route, keep]

    def product(sizes: Sequence[int]) -> int:
        return int.from_bytes(bytes([symbols[size] for size in sizes if size != 1]), "little")

    def address(value: Any) -> int:
        held.append(value)
        return 0 if value is None else id(value)

    task, header = route.task, [0] * quick.HEADER
    for word, value in {
        quick.GUARD: _guard(values),
        quick.ALLOCATE: route.allocate,
        quick.PLANS: route.fixed_plans or route.plans,
        quick.MAKE_PLANS: None if route.fixed_plans else route.make_plans,
        quick.TEAM_SIZE: threads.team_size,
        quick.FILL: route.fill,
        quick.FINISH: task.finish,
        quick.CONTEXT: task.context,
    }.items():
        header[word] = address(value)
    header[quick.ROWS], header[quick.LENGTH] = product(route.rows), product(route.length)
    header[quick.BUCKETS] = size_class_of(math.prod(route.rows)) << 8 | size_class_of(math.prod(route.length))
    header[quick.OPERANDS], header[quick.OUTPUTS] = len(operands), len(route.fresh) + len(places) - len(operands)
    header[quick.STRETCHES], words = route.stretches, header
    for place, x in zip(places, operands, strict=False):
        words += (place, 0) if place < len(values) and values[place] is x else (0, address(x))
    for place in places[len(operands) :]:
        words += [place] + [0] * (quick.OUTPUT - 1)
    for dtype, shape, strides in route.fresh:
        spare = [0] * (MAX_RANK - len(shape))
        words += [0, address(dtype), len(shape), *(symbols[size] for size in shape), *spare]
        words += [*map(product, strides), *spare]
    return array("Q", words).tobytes(), held


class Shortcuts:
    """`call(args, options)` gives the results of a call like one that was learned, or None."""

    def __init__(self, bound_values: tuple[Any, ...] = (), *, is_single: bool = False) -> None:
        self.bound_values, self._is_single = bound_values, is_single
        self._entries: dict[bytes, tuple[tuple[Any, ...], ...]] = {}
        self.call: Callable[[tuple[Any, ...], Any], Any] = decline
        self._sign: Callable[..., bytes | None] | None = None

    def signature(self, args: tuple[Any, ...], options: Mapping[str, Any]) -> bytes | None:
        if self._sign is None:
            with suppress(PermissionError):  # a process that may compile no more keeps what it has
                self.call, self._sign = quick.functions_for(self._entries, self.bound_values, self._is_single)
        return self._sign and self._sign(args, options)

    def learn(self, task: Task, operands: Sequence[Operand], outs: Sequence[Tensor] = ()) -> None:
        """For the call `((*operands, *outs), NO_OPTIONS)`. Each of `outs` must never overlap itself in its class."""
        self.learn_call(task, args := (*operands, *outs), NO_OPTIONS, operands, range(len(args)))

    def learn_call(
        self,
        task: Task,
        args: tuple[Any, ...],
        options: Mapping[str, Any],
        operands: Sequence[Operand],
        places: Sequence[int],
    ) -> None:
        """`places` are those of the operands among the values, and then those of any outputs that are given."""
        values = (*args, *options.values(), *self.bound_values)
        others = [x for x in values if type(x) not in TENSOR_TYPES]
        if not all(is_described_fully(x) or type(x) is torch.dtype for x in others):
            return
        for x, place in zip(operands, places, strict=False):
            if place < len(values) and values[place] is not x and (type(x), type(values[place])) != (float, int):
                return
        is_too_wide = max(len(operands), len(task.spec.dtypes)) > MAX_VALUES
        if is_too_wide or not (signature := self.signature(args, options)):
            return
        if not any(map(_has_tied_strides, tensors_in(operands))):
            with suppress(PermissionError):
                route = _Route(task, operands, [values[place] for place in places[len(operands) :]])
                entry = _entry(route, values, operands, places, (*options, *others))  # the signature holds addresses
                if len(self._entries) >= _KEPT:
                    self._entries.clear()
                self._entries[signature] = (entry, *self._entries.get(signature, ())[:_ALIKE_KEPT])


def shortcuts_of(owner: Program | Request, *key: Any) -> Shortcuts:
    return owner.cached((Shortcuts, *key), Shortcuts)


def run_into(program: Program, spec: OutputSpec, operands: Sequence[Operand], outputs: Sequence[Tensor]) -> None:
    """On ordinary tensors, unseen by autograd. An output may overlap an input only exactly."""
    shortcuts = shortcuts_of(program, spec, "into")
    if shortcuts.call((*operands, *outputs), NO_OPTIONS) is None:
        launch_for(program, spec, operands).run_into(operands, outputs)
        if not any(x is not y and shares_storage(x, y) for x in tensors_in(operands) for y in outputs):
            shortcuts.learn(Task(program, spec), operands, outputs)
