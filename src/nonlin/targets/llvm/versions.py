"""Choose at run time between the plain and the guarded version of a kernel, on processors that stall on subnormals.

The guards of `subnormals.py` cost up to a quarter of the time, and most data needs none. So both versions are printed,
and they give the same bits. The kernel reads the processor's status flags every few thousand elements, and goes on in
the guarded version once they show a subnormal. A counter in the module makes the next calls start in that version.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from nonlin.targets.llvm.builder import Word, WordLike
from nonlin.targets.llvm.float_mode import clear_status_flags, met_subnormals
from nonlin.targets.llvm.kernel import Kernel

GUARDED_CALLS = "guarded_calls"  # the name of the counter
_CALLS_AFTER_A_SUBNORMAL = 64  # that start in the guarded version
_CHECK_INTERVAL = 4096  # elements; reading the flags takes as long as 30 elements


class Versions:
    """A kernel with only one version. The printers loop through this, and ask it to print each stretch of work."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel

    @contextmanager
    def around_loops(self) -> Iterator[None]:
        yield

    def next_count(self, remaining: Word) -> Word:
        """How many of the remaining elements of an elementwise row to take in one stretch."""
        return remaining

    def print_work(self, work: Callable[[Kernel], None], elements: WordLike) -> None:
        """Print `work`, which covers about this many elements, for each version."""
        work(self.kernel)


class SwitchingVersions(Versions):
    """A plain kernel and a guarded one, in the same function. The status flags must be clear at its start."""

    def __init__(self, plain: Kernel, guarded: Kernel) -> None:
        super().__init__(plain)
        self._guarded, self._function = guarded, plain.function

    @contextmanager
    def around_loops(self) -> Iterator[None]:
        function = self._function
        counter = function.global_word(GUARDED_CALLS)  # threads may race for it, which can only cost time
        calls_left = counter.read_shared(0)
        self._is_guarded, self._until_check = function.variable(calls_left), function.variable(_CHECK_INTERVAL)
        yield
        updated = function.variable(function.max(calls_left - 1, 0))
        with function.when(met_subnormals(function)):
            updated.set(_CALLS_AFTER_A_SUBNORMAL)
            clear_status_flags(function)
        with function.when(updated.word != calls_left):  # so that threads seldom contend for its cache line
            counter.update(0, "xchg", updated.word)

    def next_count(self, remaining: Word) -> Word:
        return self._function.min(remaining, _CHECK_INTERVAL)

    def print_work(self, work: Callable[[Kernel], None], elements: WordLike) -> None:
        function = self._function
        with function.when(self._until_check.word <= 0):
            self._is_guarded.set(self._is_guarded.word | met_subnormals(function))
            self._until_check.set(_CHECK_INTERVAL)
        function.either(self._is_guarded.word, partial(work, self._guarded), partial(work, self.kernel))
        self._until_check.set(self._until_check.word - elements)
