"""The operator `nonlin::evaluate`, below autograd. Its arguments are tensors, a program and a call, both as text."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import count
from typing import Any

import torch
from torch import Tensor

from nonlin.frontends.pytorch.encoding import decode_call, decode_program, parse_call
from nonlin.frontends.pytorch.operands import Operand
from nonlin.frontends.pytorch.pullback import with_saved
from nonlin.frontends.pytorch.results import Results
from nonlin.frontends.pytorch.routes import is_ordinary
from nonlin.frontends.pytorch.shortcuts import NO_OPTIONS, Shortcuts, Task, shortcuts_of
from nonlin.graph.program import Program
from nonlin.runtime.call import OutputSpec

LIBRARY: Any = torch.library.Library("nonlin", "DEF")  # type: ignore[no-untyped-call]
LIBRARY.define(
    "evaluate(Tensor[] tensors, str program, str call) -> Tensor[]",
    tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides),
)
OPERATOR = torch.ops.nonlin.evaluate.default


@lru_cache(maxsize=1024)
def _prepared(text: str, call: str) -> tuple[Program, OutputSpec, Shortcuts]:
    program, (spec, _, saves_for) = decode_program(text), parse_call(call)
    program, spec = with_saved(program, spec, saves_for) if saves_for else (program, spec)
    return program, spec, shortcuts_of(program, spec, "below autograd")


def decoded(tensors: Sequence[Any], text: str, call: str) -> tuple[Program, OutputSpec, list[Operand]]:
    """What is computed, saved values included."""
    return *_prepared(text, call)[:2], decode_call(call, tensors)[1]


def _kernel(tensors: list[Tensor], text: str, call: str) -> list[Tensor]:
    program, spec, shortcuts = _prepared(text, call)
    operands = tensors if len(tensors) == len(program.inputs) else decode_call(call, tensors)[1]
    # A compiler passes a Python number that varies as such a tensor. As a number it keeps all its digits.
    given = tuple([x.item() if _is_number(x) else x for x in operands] if len(tensors) > 1 else operands)  # type: ignore[union-attr]
    if not (outputs := shortcuts.call(given, NO_OPTIONS)):
        shortcuts.learn(task := Task(program, spec), given)
        outputs = task.run(given)
    return list(outputs)


def _is_number(x: Any) -> bool:
    return type(x) is not float and x.dtype is torch.float64 and not x.ndim and x.is_cpu


def _fake_kernel(tensors: list[Tensor], text: str, call: str) -> list[Tensor]:
    program, spec, operands = decoded(tensors, text, call)
    return Results(program, spec, operands).allocate(operands)


@lru_cache(maxsize=1024)
def _direct(text: str, call: str) -> Shortcuts:
    return Shortcuts()


def _past_the_dispatcher(dispatch: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    """The dispatcher takes longer than a small kernel, and a compiled graph calls the operator on ordinary tensors."""
    if len(args) != 3:
        return dispatch(*args, **options)
    tensors, shortcuts = tuple(args[0]), _direct(args[1], args[2])
    if outputs := shortcuts.call(tensors, NO_OPTIONS):
        return list(outputs)
    if not is_ordinary(tensors) or (torch.is_grad_enabled() and any(x.requires_grad for x in tensors)):
        return dispatch(*args)
    if not any(map(_is_number, tensors)):
        (program, spec, operands), places = decoded(*args), count()
        at = [next(places) if isinstance(x, Tensor) else len(tensors) for x in operands]
        shortcuts.learn_call(Task(program, spec), tensors, NO_OPTIONS, operands, at)
    return _kernel(*args)


OPERATOR._op = partial(_past_the_dispatcher, OPERATOR._op)
LIBRARY.impl("evaluate", _kernel, "CompositeExplicitAutograd")
torch.library.register_fake(OPERATOR, _fake_kernel, lib=LIBRARY)
