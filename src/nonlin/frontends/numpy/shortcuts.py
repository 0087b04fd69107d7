"""Learn the calls on ndarrays that recur, so that compiled code can do all of the next one."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from nonlin.frontends.numpy import FRONTEND, blanks, gives_float, plan_for
from nonlin.frontends.numpy.operands import ArrayOrFloat, NDArray, lies_alike, view_of
from nonlin.runtime.call import Call, Request
from nonlin.runtime.cpu import plan, shortcut
from nonlin.runtime.cpu.arguments import FLOAT_TYPES, HIGHEST_RANK, MOST_VALUES, is_signed_whole
from nonlin.runtime.cpu.planner import plan_checks
from nonlin.runtime.cpu.recycling import WORTH_RECYCLING
from nonlin.runtime.cpu.shortcut import Source

_KEPT = 512


def _is_recognisable(value: Any) -> bool:
    """Whether a signature says all that matters about it."""
    return value.ndim <= HIGHEST_RANK if type(value) is np.ndarray else is_signed_whole(value)


def _reach(x: NDArray, grows: bool) -> tuple[int, int, int]:
    if grows:
        return 0, 0, x.itemsize
    spans = [stride * (size - 1) for size, stride in zip(x.shape, x.strides, strict=True)]
    return sum(min(span, 0) for span in spans), sum(max(span, 0) for span in spans) + x.itemsize, 0


def _may_stretch(call: Call, steps: bytes, operands: Sequence[ArrayOrFloat], results: Sequence[NDArray]) -> bool:
    """Whether the plan of a call with a loose signature serves the other sizes of that too."""
    is_along_axis = call.program.spans_rows
    if (
        call.restored
        or any(y.shape != call.shape for y in results)
        or call.spec.axes != ((-1,) if is_along_axis else ())
    ):
        return False
    size, item_sizes = math.prod(call.shape), [np.asarray(x).itemsize for x in (*operands, *results)]
    length = call.shape[-1] if is_along_axis or any(0 < len(x) < len(call.shape) for x in call.shapes) else size
    return length > 1 and plan.may_stretch(steps, size // length, length, item_sizes)  # one entry has no strides


class Shortcuts:
    """Those of one method of one activation."""

    def __init__(self, bound_values: tuple[Any, ...], *, is_single: bool) -> None:
        self._bound_values, self._is_single = bound_values, is_single
        self._has_rows = False  # as the compiled code takes it of every call
        self._entries: dict[bytes, tuple[Any, ...]] = {}
        self._seen: set[bytes] = set()
        self._calls = 0
        self._functions: list[Callable[..., Any]] = []

    def learn(
        self,
        args: tuple[Any, ...],
        options: Mapping[str, Any],
        places: Sequence[int | None],
        request: Request,
        values: Sequence[Any],
    ) -> Callable[[Any, Any], Any] | None:
        """After a call that succeeded. `places` are those of its operands, and then of `out`. Gives the shortcut."""
        self._calls += 1
        if self._calls == 1:  # it may be the only one
            return None
        if not self._functions:
            self._has_rows = request.program.spans_rows
            table = shortcut.table(self._entries, self._bound_values, self._has_rows)
            self._functions = [make(table) for make in shortcut.entries()]
        run, sign = self._functions
        exact, loose = sign(args, options, False), sign(args, options, True)
        if exact is None or exact in self._entries:
            return run
        if (loose or exact) in self._seen:
            self._enter(exact, loose, (*args, *options.values(), *self._bound_values), options, places, request, values)
        elif len(self._seen) < _KEPT:
            self._seen.add(loose or exact)
        else:
            self._seen.clear()
        return run

    def _enter(
        self,
        exact: bytes,
        loose: bytes | None,
        given: tuple[Any, ...],
        options: Mapping[str, Any],
        places: Sequence[Any],
        request: Request,
        values: Sequence[Any],
    ) -> None:
        if not all(map(_is_recognisable, given)) or any(type(x) is tuple for x in values):
            return
        if len(values) + len(request.by) >= 2 * MOST_VALUES:
            return
        operands = FRONTEND.prepare(request, values)
        call = FRONTEND.analyse(request, operands)
        operands, out = list(call.aligned(operands)), None if places[-1] is None else given[places[-1]]
        shells = blanks(call.program, call.spec, operands)
        if any(math.prod(shell.shape) * shell.dtype.itemsize >= WORTH_RECYCLING for shell in shells):
            return
        outputs = [shell.allocate() for shell in shells] if out is None else [np.expand_dims(out, call.squeezed[0])]
        results = FRONTEND.results(call, outputs)
        result = shortcut.ONE_RESULT if self._is_single else shortcut.TUPLE_OF_RESULTS
        if out is None and any(not y.ndim for y in results):
            if not self._is_single or (gives_float(request, values, 0) and results[0].dtype != np.float64):
                return
            result = shortcut.PYTHON_FLOAT if gives_float(request, values, 0) else result
        steps, seeds = plan_for(call.program, call.spec, (*operands, *outputs)), request.seeds
        checks = plan_checks(request.program, request.checks, list(map(view_of, operands[seeds:])), seeds)
        checked = [
            operands[seeds + at] for check in request.checks if not check.spares_arrays for at in check.positions
        ]
        # A default that is compiled in may leave a formula without its reductions, in some calls and not in others.
        is_fixed = call.program.spans_rows != self._has_rows or any(np.shape(x) == call.shape for x in checked)
        is_loose = loose is not None and not is_fixed and _may_stretch(call, steps, operands, results)

        def source(place: int, x: Any) -> Source:
            is_own = place < len(given) and type(given[place]) in (np.ndarray, *FLOAT_TYPES)
            if not is_own or type(given[place]) is not np.ndarray:
                return Source(place if is_own else 0, None if is_own else x, (0, 0, 0), False)
            return Source(place, None, _reach(x, is_loose and x.shape == call.shape), lies_alike(outputs[0], x))

        largest = (WORTH_RECYCLING - 1) // max(y.itemsize for y in outputs)
        if len(self._entries) >= _KEPT:
            self._entries.clear()
        signature = loose if loose and is_loose else exact
        self._entries[signature] = shortcut.entry(
            signature,
            steps,
            checks,
            list(map(source, places, operands)),
            results,
            None if out is None else source(places[-1], outputs[0]),
            result,
            (outputs[0].size, largest) if is_loose else (0, 0),
            # The signature holds the addresses of these.
            (request, call, list(options), [x.dtype if type(x) is np.ndarray else x for x in given]),
        )
