"""Replace the operator with ATen operators: when an export is decomposed, and when it goes to ONNX."""

import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from nonlin.frontends.pytorch import internals
from nonlin.frontends.pytorch.compile.aten import decomposed
from nonlin.frontends.pytorch.compile.operator import LIBRARY, OPERATOR, decode_arguments
from nonlin.frontends.pytorch.operands import TensorOrFloat
from nonlin.frontends.pytorch.state import is_jit_tracing
from nonlin.graph.program import Program
from nonlin.runtime.call import OutputSpec

_FUNCTIONALIZATION = internals.functionalization_mode()


def _is_exporting_to_onnx() -> bool:
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()


def must_translate_at_once() -> bool:
    """Whether an ONNX export is recording this call and will not decompose it later. The older exporter never does."""
    return (is_jit_tracing() or _FUNCTIONALIZATION is None) and _is_exporting_to_onnx()


def for_export(program: Program, spec: OutputSpec, operands: Sequence[TensorOrFloat]) -> list[Tensor]:
    """The outputs, from operators that the running export can store without nonlin."""
    if not _is_exporting_to_onnx():
        return decomposed(program, spec, operands)
    from nonlin.frontends.pytorch.compile.onnx import translated

    return translated(program, spec, operands)


def _on_functionalization(mode: Any, operator: Any, types: Any, args: Sequence[Any], options: Any) -> Any:
    """Every graph comes by here on its way to a compiler or to core operators, after autograd has had its turn."""
    if torch.compiler.is_exporting():
        with mode:
            return for_export(*decode_arguments(*args))
    if internals.is_inductor_loaded():
        import_module(f"{__package__}.inductor")  # which adds our pass
    return mode.__torch_dispatch__(operator, types, args, options)


if _FUNCTIONALIZATION is not None:
    torch.library.register_torch_dispatch(OPERATOR, _FUNCTIONALIZATION, _on_functionalization, lib=LIBRARY)
