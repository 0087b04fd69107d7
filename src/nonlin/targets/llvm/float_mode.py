"""Run a kernel in the default floating-point mode, which the recipes rely on, whatever mode its caller is in."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from nonlin.targets.llvm.builder import Function, Word, WordLike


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


@contextmanager
def in_default_mode(function: Function, family: str) -> Iterator[None]:
    """Print the code inside, which must not return, in that mode. Writing the register is slow, so it is read first."""
    if (register := _REGISTERS.get(family)) is None:
        yield
        return
    callers = register.read(function)
    differs = (callers & register.controls) != register.default
    with function.when(differs):
        register.write(function, register.default)
    yield
    with function.when(differs):
        register.write(function, callers)
