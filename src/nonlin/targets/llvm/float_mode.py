"""Run a kernel in the default floating-point mode, which the recipes rely on, whatever mode its caller is in."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from nonlin.targets.llvm.builder import Function, Word, WordLike

_SUBNORMAL_FLAGS = 0x12  # x86's status flags for a subnormal operand, and for an underflow


class _Register(NamedTuple):
    read: Callable[[Function], Word]
    write: Callable[[Function, WordLike], object]
    controls: int  # the other bits only record what has happened
    default: int


def _read_mxcsr(function: Function) -> Word:
    function.intrinsic("x86.sse.stmxcsr", "void", ("ptr", memory := function.reserve("i32")))
    return function.word(f"zext i32 {function.emit(f'load i32, ptr {memory}')} to i64")


def _write_mxcsr(function: Function, mode: WordLike) -> None:
    function.do(f"store i64 {mode}, ptr {(memory := function.reserve('i64'))}")
    function.intrinsic("x86.sse.ldmxcsr", "void", ("ptr", memory))


def _read_fpcr(function: Function) -> Word:
    return Word(function, function.intrinsic("aarch64.get.fpcr", "i64"))


def _write_fpcr(function: Function, mode: WordLike) -> None:
    function.intrinsic("aarch64.set.fpcr", "void", ("i64", mode))


_REGISTERS = {
    "x86_64": _Register(_read_mxcsr, _write_mxcsr, 0xFFC0, 0x1F80),
    "aarch64": _Register(_read_fpcr, _write_fpcr, -1, 0),
}


def met_subnormals(function: Function) -> Word:
    """Whether an x86 processor has read or made a subnormal since its status flags were cleared."""
    return _read_mxcsr(function) & _SUBNORMAL_FLAGS


def clear_status_flags(function: Function) -> None:
    _write_mxcsr(function, _REGISTERS["x86_64"].default)


@contextmanager
def in_default_mode(function: Function, family: str, *, watches_subnormals: bool = False) -> Iterator[None]:
    """Print the code inside, which must not return, in that mode. Writing the register is slow, so it is read first.

    With `watches_subnormals`, the code also starts with those status flags clear, and the caller gets its own back.
    """
    if (register := _REGISTERS.get(family)) is None:
        yield
        return
    callers = register.read(function)
    differs = (callers & (register.controls | (_SUBNORMAL_FLAGS if watches_subnormals else 0))) != register.default
    with function.when(differs):
        register.write(function, register.default)
    yield
    with function.when(differs):
        register.write(function, callers)
