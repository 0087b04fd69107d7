"""NumPy arrays, lists and Python numbers. This is their plain path, which fast_path/ replays."""

from collections.abc import Sequence
from itertools import combinations
from typing import Any

import numpy as np

from nonlin.frontends.base import Array, Frontend, PackedLayout
from nonlin.frontends.numpy.fast_path import NumPyFastPath
from nonlin.frontends.numpy.launch import ArrayLayout, fill, gives_float, output_layouts
from nonlin.frontends.numpy.operands import NDArray, check_out, numpy_dtype, to_array, would_clobber
from nonlin.frontends.wrappers import require_lossless_conversion
from nonlin.graph.program import Program
from nonlin.runtime.call import Call, OutputSpec, Request
from nonlin.runtime.checks import run_checks


def _target(call: Call, index: int, out: Array) -> NDArray:
    """A view of `out` with the shape that the kernel gives this output."""
    require_lossless_conversion(out)
    target = check_out(out, call.result_shape(index), numpy_dtype(call.spec.dtypes[index]))
    return np.expand_dims(target, call.squeezed[index]) if call.squeezed[index] else target


def require_separate(outs: Sequence[NDArray]) -> None:
    if any(np.shares_memory(first, second) for first, second in combinations(outs, 2)):
        raise ValueError("the arrays in out overlap each other, so they cannot hold every result")


class NumPyFrontend(Frontend):
    def fast_path(self, bound_values: tuple[Any, ...], *, is_single: bool) -> NumPyFastPath:
        return NumPyFastPath(self, bound_values, is_single=is_single)

    def as_array(self, x: Array) -> NDArray:
        return to_array(x)

    def readable(self, x: Array) -> NDArray:
        return to_array(x)

    def analyse(self, request: Request, operands: Sequence[Array]) -> Call:
        key = tuple([None if type(x) is float else (x.dtype, x.shape) for x in operands])
        return request.recall(key) or request.recent(key, lambda: Frontend.analyse(self, request, operands))

    def evaluate(self, request: Request, values: Sequence[Array], out: Array = None) -> Sequence[Array]:
        results = super().evaluate(request, values, out)
        if out is not None or all(y.ndim for y in results):
            return results
        return [y if y.ndim else float(y) if gives_float(request, values, i) else y[()] for i, y in enumerate(results)]

    def run(self, program: Program, spec: OutputSpec, operands: Sequence[Array]) -> list[NDArray]:
        outputs = [layout.allocate() for layout in output_layouts(program, spec, operands)]
        fill(program, spec, operands, outputs)
        return outputs

    def write(self, call: Call, operands: Sequence[Array], out: Array) -> None:
        self.write_tuple(call, operands, (out,))

    def write_tuple(self, call: Call, operands: Sequence[Array], outs: tuple[Array, ...]) -> list[Array]:
        targets = {index: _target(call, index, out) for index, out in enumerate(outs) if out is not None}
        require_separate(list(targets.values()))
        # Each sum may take a kernel of its own, which reads the operands again.
        overlaps = np.may_share_memory if len(outs) > 1 and call.spec.sums else would_clobber
        direct = {index: y for index, y in targets.items() if not any(overlaps(y, x) for x in operands)}
        layouts = enumerate(output_layouts(call.program, call.spec, operands))
        outputs = [direct[index] if index in direct else layout.allocate() for index, layout in layouts]
        fill(call.program, call.spec, operands, outputs)
        for index in targets.keys() - direct.keys():
            targets[index][...] = outputs[index]
        return [y if out is None else out for y, out in zip(self.results(call, outputs), outs, strict=True)]

    def packed_gradient(
        self, request: Request, dy: Array, x: Array, parameters: Sequence[Array], layout: PackedLayout
    ) -> Array:
        operands = self.prepare(request, (dy, *self.split(x, layout), *parameters))
        if (call := self.analyse(request, operands)).shape != operands[1].shape:
            return super().packed_gradient(request, dy, x, parameters, layout)
        run_checks(call.checks, operands[1:], self.readable)
        gradient = ArrayLayout((*call.shape[:-1], 2 * call.shape[-1]), numpy_dtype(call.spec.dtypes[0])).allocate()
        fill(call.program, call.spec, operands, self.split(gradient, layout))
        return gradient


FRONTEND = NumPyFrontend()
