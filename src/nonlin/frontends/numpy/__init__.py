"""NumPy arrays, lists and Python numbers. This is their plain path, which fast_path/ replays."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nonlin.frontends.base import Array, Frontend, PackedLayout
from nonlin.frontends.numpy.fast_path import NumPyFastPath
from nonlin.frontends.numpy.launch import OutputLayout, fill, gives_float, output_layouts
from nonlin.frontends.numpy.operands import NDArray, check_out, numpy_dtype, to_array, would_clobber
from nonlin.frontends.wrappers import require_lossless_conversion
from nonlin.graph.program import Program
from nonlin.runtime.call import Call, OutputSpec, Request, run_checks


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
        require_lossless_conversion(out)
        target = check_out(out, call.result_shape(0), numpy_dtype(call.spec.dtypes[0]))
        if call.squeezed[0]:
            target = np.expand_dims(target, call.squeezed[0])
        if any(would_clobber(target, x) for x in operands):
            target[...] = self.run(call.program, call.spec, operands)[0]
        else:
            fill(call.program, call.spec, operands, [target])

    def packed_gradient(
        self, request: Request, dy: Array, x: Array, parameters: Sequence[Array], layout: PackedLayout
    ) -> Array:
        operands = self.prepare(request, (dy, *self.split(x, layout), *parameters))
        if (call := self.analyse(request, operands)).shape != operands[1].shape:
            return super().packed_gradient(request, dy, x, parameters, layout)
        run_checks(request.checks, operands[1:], self.readable)
        gradient = OutputLayout((*call.shape[:-1], 2 * call.shape[-1]), numpy_dtype(call.spec.dtypes[0])).allocate()
        fill(call.program, call.spec, operands, self.split(gradient, layout))
        return gradient


FRONTEND = NumPyFrontend()
