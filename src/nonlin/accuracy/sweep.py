"""Test a function on every float32 input, against our float64 kernels. The comparison is compiled too."""

from collections.abc import Callable

import numpy as np

from nonlin.accuracy.bounds import FORMATS, allowed_input_error, error_in_ulps
from nonlin.accuracy.measure import Worst, measure
from nonlin.api.base import Activation
from nonlin.frontends import evaluate
from nonlin.frontends.numpy.operands import NDArray
from nonlin.graph.node import placeholder
from nonlin.graph.ops import row_max
from nonlin.graph.program import Program

SWEEP_INPUTS = 2**32
_BLOCK = (128, 4096)  # small enough to stay in the cache


def _comparison(activation: Activation, order: int) -> Program:
    """A program that takes inputs and the results to be tested, and gives the largest error in each row."""
    program = activation.definition.specialised(activation.bound).fixed(activation.bound)
    (x,), got, format = program.inputs, placeholder("got"), FORMATS["float32"]
    want = (program.derivative(order) if order else program).outputs[0]
    input_error = allowed_input_error(activation.definition, activation.bound, format, order)
    slack = input_error * x * program.derivative(order + 1).outputs[0] if input_error else 0
    return Program("sweep", [x, got], [row_max(error_in_ulps(format, got, want, slack))])


def sweep(
    activation: Activation,
    order: int = 0,
    *,
    implementation: Callable[[NDArray], NDArray] | None = None,
    every: int = 1,
    progress: Callable[[int], object] = lambda inputs: None,
) -> Worst:
    """Return the worst error of a function of one input, or of its derivative, over all 2³² float32 inputs.

    `implementation` stands in for our own float32 kernel. `every` takes each n-th bit pattern only. `progress` is told
    after each block how many inputs that block covered.
    """
    if len(activation.inputs) != 1 or activation.definition.program.spans_rows:
        raise ValueError(f"only an elementwise function of one input can be swept, which {activation.__name__} is not")

    def own(x: NDArray) -> NDArray:
        return activation.derivative(x, order=order) if order else activation(x)  # type: ignore[no-any-return]

    tested, comparison = implementation or own, _comparison(activation, order)
    patterns = (np.arange(np.prod(_BLOCK), dtype=np.uint32) * np.uint32(every)).reshape(_BLOCK)
    x, stride = patterns.view(np.float32), patterns.size * every
    worst, worst_row = -1.0, (x[0], x[0])
    for start in range(0, SWEEP_INPUTS, stride):
        got = np.asarray(tested(x))
        (row_errors,) = evaluate(comparison, (x, got), dtype="float64")
        if row_errors[row := row_errors.argmax(), 0] > worst:
            worst, worst_row = row_errors[row, 0], (x[row].copy(), got[row].copy())
        patterns += np.uint32(stride % SWEEP_INPUTS)
        progress(min(stride, SWEEP_INPUTS - start))
    return measure(activation, worst_row[0], order=order, got=worst_row[1])
