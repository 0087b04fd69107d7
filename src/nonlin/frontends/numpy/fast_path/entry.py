"""Build a fast-path cache entry for a call on ndarrays: the plain path's decisions, as words for replay.py to read."""

import math
from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from nonlin.frontends.base import Frontend
from nonlin.frontends.fast_path import RecordedCall
from nonlin.frontends.numpy.launch import gives_float, output_layouts, plan_for
from nonlin.frontends.numpy.operands import ArrayOrFloat, NDArray, has_same_layout, view_of
from nonlin.frontends.numpy.recycling import WORTH_RECYCLING
from nonlin.runtime.call import Call
from nonlin.runtime.cpu import resizing
from nonlin.runtime.cpu.arguments import FLOAT_TYPES, MAX_RANK, MAX_VALUES, is_described_fully
from nonlin.runtime.cpu.internals import bytes_address
from nonlin.runtime.cpu.planner import plan_checks

MAX_OPERANDS = 2 * MAX_VALUES  # inputs and outputs together

# The words of an entry are this header, a record for each input, one for `out`, and a record for each output.
(
    PLAN,
    CHECKS,  # a plan that tests the parameters, or zero
    INPUTS,
    OUTPUTS,
    HAS_OUT,
    RESULT_KIND,
    PLANNED_SIZE,  # the elements that a resizable plan was made for, or zero
    MAX_SIZE,  # and the most that it may serve
    HEADER_WORDS,
) = range(9)
ONE_ARRAY, TUPLE_OF_ARRAYS, PYTHON_FLOAT = range(3)
# The record of an output. Its strides follow room for MAX_RANK sizes.
DTYPE, RANK, SHAPE = range(3)
STRIDES, OUTPUT_WORDS = SHAPE + MAX_RANK, SHAPE + 2 * MAX_RANK


class _InputRecord(NamedTuple):
    """Where an operand comes from, and which memory it covers."""

    position: int = 0  # among the values of the call
    constant: int = 0  # or else the address of an object that serves every call
    low: int = 0  # bytes, from the operand's address
    high: int = 0
    bytes_per_element: int = 0  # under a resizable plan, `high` grows with the size of the call
    may_be_out: bool = False  # if it has the address of `out`, each element is where its result goes


POSITION, CONSTANT, LOW, HIGH, BYTES_PER_ELEMENT, MAY_BE_OUT, INPUT_WORDS = range(len(_InputRecord._fields) + 1)


class Entry(NamedTuple):
    """What the cache holds for one signature."""

    words: bytes
    signature: bytes
    referents: Any  # the objects whose addresses those two hold


WORDS, SIGNATURE = range(2)  # the items of an entry that compiled code reads


def _can_describe(value: Any) -> bool:
    return value.ndim <= MAX_RANK if type(value) is np.ndarray else is_described_fully(value)


def _input_record(recorded: RecordedCall, position: int, x: Any, output: NDArray, *, grows: bool) -> _InputRecord:
    given = type(recorded.values[position]) if position < len(recorded.values) else None
    if given in FLOAT_TYPES:
        return _InputRecord(position)
    if given is not np.ndarray:  # a default, or an int, whose value the signature holds
        return _InputRecord(constant=id(x))
    if grows:
        return _InputRecord(position, bytes_per_element=x.itemsize, may_be_out=has_same_layout(output, x))
    spans = [stride * (size - 1) for size, stride in zip(x.shape, x.strides, strict=True)]
    low, high = sum(min(span, 0) for span in spans), sum(max(span, 0) for span in spans) + x.itemsize
    return _InputRecord(position, low=low, high=high, may_be_out=has_same_layout(output, x))


def _output_record(y: NDArray) -> list[int]:
    padding = [0] * (MAX_RANK - y.ndim)
    return [id(y.dtype), y.ndim, *y.shape, *padding, *y.strides, *padding]


def _result_kind(recorded: RecordedCall, results: Sequence[NDArray], *, is_single: bool) -> int | None:
    """None for the scalars that compiled code cannot make."""
    if recorded.out is not None or all(y.ndim for y in results):
        return ONE_ARRAY if is_single else TUPLE_OF_ARRAYS
    if not is_single:
        return None
    if not gives_float(recorded.request, recorded.operands, 0):
        return ONE_ARRAY
    return PYTHON_FLOAT if results[0].dtype == np.float64 else None


def _can_resize(
    recorded: RecordedCall, call: Call, plan: bytes, operands: Sequence[ArrayOrFloat], results: Sequence[NDArray]
) -> bool:
    """Whether the plan of a call with a resizable signature serves the other sizes of that signature too."""
    request, spans_rows = recorded.request, call.program.spans_rows
    if call.restored or any(y.shape != call.shape for y in results) or call.spec.axes != ((-1,) if spans_rows else ()):
        return False
    for check in request.checks:  # a plan of checks is never resized
        shapes = [np.shape(operands[request.seeds + position]) for position in check.positions]
        if check.kind == "position" or (not check.spares_arrays and call.shape in shapes):
            return False
    if any(x.attr.length is not None for x in request.program.inputs):
        return False
    size = math.prod(call.shape)
    has_rows = spans_rows or any(0 < len(shape) < len(call.shape) for shape in call.shapes)
    length = call.shape[-1] if has_rows else size
    item_sizes = [np.asarray(x).itemsize for x in (*operands, *results)]
    return length > 1 and resizing.can_resize(plan, size // length, length, item_sizes)  # one entry has no strides


def build_entry(
    frontend: Frontend,
    recorded: RecordedCall,
    exact: bytes,
    resizable: bytes | None,
    *,
    is_single: bool,
    spans_rows: bool,
) -> Entry | None:
    """The entry, under one of the call's two signatures, or None if it cannot be replayed.

    `spans_rows` is what the resizable signature assumes of the formula.
    """
    request = recorded.request
    if not all(map(_can_describe, recorded.values)) or any(type(x) is tuple for x in recorded.operands):
        return None
    if recorded.out is not None and not is_single:
        return None
    operands = frontend.prepare(request, recorded.operands)
    call = frontend.analyse(request, operands)
    operands = list(call.aligned(operands))
    layouts = output_layouts(call.program, call.spec, operands)
    if len(operands) + len(layouts) >= MAX_OPERANDS or any(layout.nbytes >= WORTH_RECYCLING for layout in layouts):
        return None
    if recorded.out is None:
        outputs = [layout.allocate() for layout in layouts]
    else:
        outputs = [np.expand_dims(recorded.out, call.squeezed[0])]
    results = frontend.results(call, outputs)
    result_kind = _result_kind(recorded, results, is_single=is_single)
    if result_kind is None or any(y.ndim > MAX_RANK for y in results):
        return None

    plan = plan_for(call.program, call.spec, (*operands, *outputs))
    checks = plan_checks(request.program, call.checks, list(map(view_of, operands[request.seeds :])), request.seeds)
    # A default that is compiled in may leave a formula without its reductions, in some calls and not in others.
    is_resizable = (
        resizable is not None
        and call.program.spans_rows == spans_rows
        and _can_resize(recorded, call, plan, operands, results)
    )

    words = [0] * HEADER_WORDS
    words[PLAN], words[CHECKS] = bytes_address(plan), bytes_address(checks) if checks else 0
    words[INPUTS], words[OUTPUTS] = len(operands), len(outputs)
    words[HAS_OUT], words[RESULT_KIND] = recorded.out is not None, result_kind
    if is_resizable:
        words[PLANNED_SIZE] = outputs[0].size
        words[MAX_SIZE] = (WORTH_RECYCLING - 1) // max(y.itemsize for y in outputs)
    constants = []
    for position, x in zip(recorded.operand_positions, operands, strict=True):
        record = _input_record(recorded, position, x, outputs[0], grows=is_resizable and np.shape(x) == call.shape)
        words += record
        if record.constant:
            constants.append(x)
    if recorded.out_position is None:
        words += _InputRecord()
    else:
        words += _input_record(recorded, recorded.out_position, outputs[0], outputs[0], grows=is_resizable)
    for y in results:
        words += _output_record(y)

    described = [x.dtype if type(x) is np.ndarray else x for x in recorded.values]
    referents = plan, checks, request, call, constants, [y.dtype for y in results], list(recorded.options), described
    return Entry(array("q", words).tobytes(), resizable if resizable and is_resizable else exact, referents)
