"""A checked build of all generated CPU code: a stray access to its stack or its workspace ends the process.

Each stack array and each block from `malloc` becomes a mapping of its own. The block ends against pages that fault when
they are touched. The bytes around it are canaries, which are checked when it is released. The block starts out filled
with them too, so a float that is read before it is written is NaN.
"""

import ctypes
import mmap
import re

from nonlin.runtime.cpu import jit
from nonlin.targets.llvm.builder import Function, module

GUARD = 1 << 16  # bytes that fault on each side: more than a job for 256 threads
CANARY, LINE = 0xFF, 64
PREVIOUS, SIZE, USABLE = range(3)  # words at the start of a mapping's usable pages
LIBC = {
    name: ctypes.cast(getattr(ctypes.CDLL(None), name), ctypes.c_void_p).value
    for name in ("abort", "free", "malloc", "memset", "mmap", "mprotect", "munmap")
}
allocations = ctypes.c_int64(0)  # how many blocks have been checked
_helpers = []


def _header(block):
    return (block - LINE) & -mmap.PAGESIZE


def _print_allocate():
    """`allocate(size, previous)` gives a block on a cache line, and links it to the previous block of its frame."""
    function = Function("allocate", 2)
    size, previous = function.arguments
    padded = (size + LINE - 1) & -LINE
    usable = (padded + LINE + mmap.PAGESIZE - 1) & -mmap.PAGESIZE
    start = function.call(LIBC["mmap"], 0, usable + 2 * GUARD, 0, mmap.MAP_PRIVATE | mmap.MAP_ANON, -1, 0) + GUARD
    function.call(LIBC["mprotect"], start, usable, mmap.PROT_READ | mmap.PROT_WRITE)
    function.call(LIBC["memset"], start, CANARY, usable)
    start[PREVIOUS], start[SIZE], start[USABLE] = previous, size, usable
    function.give(start + usable - padded)
    return function


def _print_release():
    """`release(block)` checks and unmaps a block, and all that it links to."""
    function = Function("release", 1)
    block = function.variable(function.arguments[0])
    with function.repeat() as leave_if:
        leave_if(block.word == 0)
        start = _header(block.word)
        for first, end in ((start + LINE, block.word), (block.word + start[SIZE], start + start[USABLE])):
            with function.loop(first, end) as address:
                byte = function.word(f"zext i8 {function.emit(f'load i8, ptr {address.pointer()}')} to i64")
                with function.when(byte != CANARY):
                    function.call(LIBC["abort"])
        block.set(start[PREVIOUS])
        function.call(LIBC["munmap"], start - GUARD, start[USABLE] + 2 * GUARD)
        function.constant(ctypes.addressof(allocations)).update(0, "add", 1)
    return function


def _print_malloc(allocate):
    """A plan asks for a cache line more than it uses, to align the block. This one is aligned, so it gets no spare."""
    function = Function("checked_malloc", 1)
    function.give(function.call(allocate, function.arguments[0] - LINE, 0))
    return function


def _instrumented(text, allocate, release, malloc):
    def call(address):
        return f"call i64 inttoptr (i64 {address} to ptr)"

    def allocation(match):
        name, kind, count = match["name"], match["kind"], match["count"] or 1
        return f"""
            {name}.end = getelementptr {kind}, ptr null, i64 {count}
            {name}.size = ptrtoint ptr {name}.end to i64
            {name}.previous = load i64, ptr %blocks
            {name}.block = {call(allocate)}(i64 {name}.size, i64 {name}.previous)
            store i64 {name}.block, ptr %blocks
            {name} = inttoptr i64 {name}.block to ptr"""

    def exit_(match):
        name = f"%blocks.{match.start()}"
        return f"{name} = load i64, ptr %blocks\n{call(release)}(i64 {name})\n{match[0]}"

    # A single number is never indexed, so only arrays and vectors are checked.
    arrays = r"^(?P<name>%\w+) = alloca (?P<kind>[<\[].*[>\]]|i64(?=,))(, i64 (?P<count>[%\w]+), align 64)?$"
    text = re.sub(arrays, allocation, text, flags=re.MULTILINE)
    assert set(re.findall(r"alloca (.*)", text)) <= {"i32", "i64"}
    text = re.sub(r"^ret .*$", exit_, text, flags=re.MULTILINE)
    text = text.replace("\nentry:\n", "\nentry:\n%blocks = alloca i64\nstore i64 0, ptr %blocks\n")
    for name, checked in (("malloc", malloc), ("free", release)):
        text = text.replace(f"inttoptr i64 {LIBC[name]} to", f"inttoptr i64 {checked} to")
    return text


def install():
    """Check all code that is compiled from now on. Call it before the first activation."""
    allocate, emit = _print_allocate(), jit.emit
    functions = allocate, _print_release(), _print_malloc(allocate)
    _helpers.append(code := jit.Code(module(*functions), *(function.name for function in functions)))
    jit.emit = lambda text, machine: emit(_instrumented(text, *code.addresses), machine)
