"""The operator as ordinary operations. An export gets those when it is decomposed, and Inductor may ask for them."""

import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensorMode

from nonlin.frontends.pytorch.dispatcher import LIBRARY, OPERATOR, decoded
from nonlin.frontends.pytorch.operands import Operand
from nonlin.frontends.pytorch.results import Results
from nonlin.graph.program import Program
from nonlin.runtime.call import OutputSpec
from nonlin.targets.aten import Emitter, TracedEmitter


def decomposed(
    program: Program, spec: OutputSpec, operands: Sequence[Operand], emitter: type[Emitter] = TracedEmitter
) -> list[Tensor]:
    """The outputs, with the shapes, dtypes and strides that the operator gives them."""
    results = Results(program, spec, operands)
    values = emitter(spec.precision(program), results.shape, spec.axes, results.device).compute(program, operands)
    shapes, outputs = spec._replace(sums=()).shapes(program, results.shape), []
    for index, (y, shape, dtype) in enumerate(zip(values, shapes, results.dtypes, strict=True)):
        y = y.expand(shape)
        y = y.sum(spec.sums[index], keepdim=True) if spec.sums and spec.sums[index] else y
        outputs.append(laid_out(y.to(dtype), results.order(index, operands)))
    return outputs


def laid_out(y: Tensor, order: list[int]) -> Tensor:
    """A copy whose axes lie in this order, since the operator's results alias nothing. A compiler drops the copy."""
    if order == sorted(order):
        return y.clone(memory_format=torch.contiguous_format)
    inverse = sorted(range(len(order)), key=order.__getitem__)
    return y.permute(order).clone(memory_format=torch.contiguous_format).permute(inverse)


def _functionalized(mode: Any, operator: Any, types: Any, args: Sequence[Any], options: Any) -> Any:
    """Every graph comes by here on its way to a compiler or to core operations, after autograd has had its turn."""
    if torch.compiler.is_exporting():
        is_onnx = torch.onnx.is_in_onnx_export()
        with mode:
            return (import_module(f"{__package__}.onnx").translated if is_onnx else decomposed)(*decoded(*args))
    if "torch._inductor.compile_fx" in sys.modules:
        import_module(f"{__package__}.inductor")
    return mode.__torch_dispatch__(operator, types, args, options)


torch.library.register_torch_dispatch(OPERATOR, FunctionalTensorMode, _functionalized, lib=LIBRARY)
