"""Write LLVM functions as structured Python: 64-bit words, variables, conditions and loops."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, TypeAlias

WordLike: TypeAlias = "Word | int"
_LONGEST_BLOCK = 256  # LLVM takes quadratic time over a block


def _binary(instruction: str, *, swap: bool = False) -> Callable[[Word, WordLike], Word]:
    def method(self: Word, other: WordLike) -> Word:
        a, b = (other, self) if swap else (self, other)
        result = self.function.emit(f"{instruction} i64 {a}, {b}")
        return self.function.word(f"zext i1 {result} to i64") if "icmp" in instruction else Word(self.function, result)

    return method


class Word:
    """A 64-bit integer or address. Comparisons give 0 or 1, and indexing reads an array of words at this address."""

    def __init__(self, function: Function, name: str) -> None:
        self.function, self.name = function, name

    def __str__(self) -> str:
        return self.name

    __add__ = __radd__ = _binary("add")
    __mul__ = __rmul__ = _binary("mul")
    __sub__, __rsub__ = _binary("sub"), _binary("sub", swap=True)
    __floordiv__, __rfloordiv__, __mod__ = _binary("udiv"), _binary("udiv", swap=True), _binary("urem")
    __and__, __or__, __xor__ = _binary("and"), _binary("or"), _binary("xor")
    __lshift__, __rshift__ = _binary("shl"), _binary("lshr")
    __lt__, __le__, __gt__, __ge__ = _binary("icmp slt"), _binary("icmp sle"), _binary("icmp sgt"), _binary("icmp sge")
    __eq__, __ne__ = _binary("icmp eq"), _binary("icmp ne")  # type: ignore[assignment]

    def pointer(self, offset: WordLike = 0) -> str:
        """This address plus a number of bytes, as an LLVM pointer."""
        base = self.function.emit(f"inttoptr i64 {self} to ptr")
        return self.function.emit(f"getelementptr i8, ptr {base}, i64 {offset}")

    def __getitem__(self, index: WordLike) -> Word:
        return self.function.word(f"load i64, ptr {self.pointer(index * 8)}")

    def __setitem__(self, index: WordLike, value: WordLike) -> None:
        self.function.do(f"store i64 {value}, ptr {self.pointer(index * 8)}")

    def int32(self, index: int) -> Word:
        """The C int at the start of a word."""
        return self.function.word(f"sext i32 {self.function.emit(f'load i32, ptr {self.pointer(index * 8)}')} to i64")

    def read_shared(self, index: WordLike) -> Word:
        return self.function.word(f"load atomic i64, ptr {self.pointer(index * 8)} seq_cst, align 8")

    def publish(self, index: WordLike, value: WordLike) -> None:
        """Store a word, so that whoever reads it also sees all earlier stores. Unlike `update`, it does not wait."""
        self.function.do(f"store atomic i64 {value}, ptr {self.pointer(index * 8)} release, align 8")

    def update(self, index: WordLike, operation: str, value: WordLike) -> Word:
        """Atomically apply "add", "sub" or "xchg", and give the old value."""
        return self.function.word(f"atomicrmw {operation} ptr {self.pointer(index * 8)}, i64 {value} seq_cst")


class Slot:
    """A variable of any LLVM type. Its function tracks which register holds it, and joins those where paths meet.

    LLVM has a pass for that, but llvmlite leaks memory each time that passes are run.
    """

    def __init__(self, function: Function, kind: str, initial: object = "poison") -> None:
        self.function, self.kind = function, kind
        self.set(initial)

    def get(self) -> str:
        return self.function.values[self]

    def set(self, value: object) -> None:
        self.function.values[self] = str(value)

    @property
    def word(self) -> Word:
        return Word(self.function, self.get())


def assign(slots: Sequence[Slot], values: Sequence[str]) -> None:
    for slot, value in zip(slots, values, strict=True):
        slot.set(value)


class _Path(NamedTuple):
    """An edge that leaves a block, with the register that holds each variable there."""

    block: str
    values: dict[Slot, str]


def _phi(name: str, slot: Slot, paths: Sequence[_Path]) -> str:
    return f"{name} = phi {slot.kind} {', '.join(f'[{path.values[slot]}, %{path.block}]' for path in paths)}"


class Function:
    """An LLVM function from words to a word, which is written one instruction at a time."""

    def __init__(self, name: str, argument_count: int) -> None:
        self.name = name
        self.arguments = [Word(self, f"%argument{index}") for index in range(argument_count)]
        self.declarations: dict[str, None] = {}
        self._entry: list[str] = []
        self._shared: dict[tuple[str, int], str] = {}
        self._hoisted: dict[str, str] = {}
        self._body: list[str] = []
        self._count = 0
        self._block = "entry"
        self.values: dict[Slot, str] = {}

    def _fresh(self, prefix: str) -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def do(self, instruction: str) -> None:
        """Append an instruction that has no result."""
        self._body.append(instruction)

    def emit(self, instruction: str) -> str:
        """Append an instruction, and give the register of its result."""
        name = self._fresh("%v")
        self._body.append(f"{name} = {instruction}")
        if self._count % _LONGEST_BLOCK == 0:  # the optimising back end joins these blocks again
            self._jump(f"br label %{(block := self._fresh('block'))}", block)
        return name

    def word(self, instruction: str) -> Word:
        return Word(self, self.emit(instruction))

    def constant(self, value: int) -> Word:
        return Word(self, str(value))

    def reserve(self, kind: str, *, shared_as: int | None = None) -> str:
        """A pointer to stack memory for one value of this type. Calls with the same `shared_as` get the same memory."""
        name = self._fresh("%slot")
        if shared_as is not None and self._shared.setdefault((kind, shared_as), name) != name:
            return self._shared[kind, shared_as]
        self._entry.append(f"{name} = alloca {kind}")
        return name

    def emit_at_entry(self, instruction: str) -> str:
        """The register of an instruction that stands once, at the start of the function."""
        if instruction not in self._hoisted:
            self._hoisted[instruction] = name = self._fresh("%hoisted")
            self._entry.append(f"{name} = {instruction}")
        return self._hoisted[instruction]

    def global_word(self, name: str) -> Word:
        """The address of a word in the module, which starts at zero."""
        self.declarations[f"@{name} = global i64 0, align 64"] = None
        return self.word(f"ptrtoint ptr @{name} to i64")

    def global_constant(self, typed_value: str) -> str:
        """A pointer to a constant in the module, on a cache line. Equal constants are one."""
        name = f"@constant.{hashlib.sha256(typed_value.encode()).hexdigest()[:16]}"
        self.declarations[f"{name} = private constant {typed_value}, align 64"] = None
        return name

    def variable(self, initial: WordLike) -> Slot:
        return Slot(self, "i64", initial)

    def stack(self, words: WordLike) -> Word:
        """Uninitialised stack memory, aligned to a cache line. Never call this in a loop."""
        if isinstance(words, int):
            memory = self.reserve(f"i64, i64 {words}, align 64")
        else:
            memory = self.emit(f"alloca i64, i64 {words}, align 64")
        return self.word(f"ptrtoint ptr {memory} to i64")

    def truth(self, test: Word) -> str:
        return self.emit(f"icmp ne i64 {test}, 0")

    def choose(self, test: Word, then: WordLike, otherwise: WordLike) -> Word:
        return self.word(f"select i1 {self.truth(test)}, i64 {then}, i64 {otherwise}")

    def min(self, a: Word, b: WordLike) -> Word:
        return self.choose(a < b, a, b)

    def max(self, a: Word, b: WordLike) -> Word:
        return self.choose(a > b, a, b)

    def intrinsic(self, name: str, result: str, *arguments: tuple[str, object]) -> str:
        """Call llvm.`name` on (type, value) pairs."""
        self.declarations[f"declare {result} @llvm.{name}({', '.join(kind for kind, _ in arguments)})"] = None
        call = f"call {result} @llvm.{name}({', '.join(f'{kind} {value}' for kind, value in arguments)})"
        if result == "void":
            self.do(call)
            return ""
        return self.emit(call)

    def call(self, target: Function | WordLike, *arguments: WordLike) -> Word:
        """Call a function of this module, or the C function at an address."""
        callee = f"@{target.name}" if isinstance(target, Function) else self.emit(f"inttoptr i64 {target} to ptr")
        return self.word(f"call i64 {callee}({', '.join(f'i64 {argument}' for argument in arguments)})")

    def prefetch(self, pointer: str, *, to_write: bool = False) -> None:
        """Ask for a line of the cache. It is only a hint, so any address will do."""
        self.intrinsic("prefetch.p0", "void", ("ptr", pointer), ("i32", int(to_write)), ("i32", 3), ("i32", 1))

    def mark_cold(self) -> None:
        """Tell LLVM that this block seldom runs, so that it gives the registers to the usual path."""
        self.do('call void asm sideeffect "", ""() cold')

    def address_of(self, function: Function) -> Word:
        return self.word(f"ptrtoint ptr @{function.name} to i64")

    def _jump(self, instruction: str, next_block: str | None = None) -> _Path:
        """End this block, start another, and give the path that leaves the first."""
        path, self._block = _Path(self._block, dict(self.values)), next_block or self._fresh("block")
        self._body += [instruction, f"{self._block}:"]
        return path

    def _join(self, paths: Sequence[_Path]) -> None:
        """Start a block with the phis for these paths. A variable that only some of them know goes out of scope."""
        self.values = {}
        for slot, value in paths[0].values.items() if paths else ():
            if all(slot in path.values for path in paths):
                is_same = all(path.values[slot] == value for path in paths)
                self.values[slot] = value if is_same else self._fresh("%join")
                if not is_same:
                    self._body.append(_phi(self.values[slot], slot, paths))

    def give(self, value: WordLike = 0) -> None:
        """Return this value from the function."""
        self._jump(f"ret i64 {value}")

    @contextmanager
    def when(self, test: Word) -> Iterator[None]:
        """Run the code inside only if the word is not zero."""
        then, after = self._fresh("then"), self._fresh("after")
        skipped = self._jump(f"br i1 {self.truth(test)}, label %{then}, label %{after}", then)
        yield
        self._join([skipped, self._jump(f"br label %{after}", after)])

    def either(self, test: Word, then: Callable[[], object], otherwise: Callable[[], object]) -> None:
        """An if with an else. Each callable prints one side."""
        first, second, after = self._fresh("then"), self._fresh("else"), self._fresh("after")
        before = self._jump(f"br i1 {self.truth(test)}, label %{first}, label %{second}", first)
        then()
        taken, self.values = self._jump(f"br label %{after}", second), before.values
        otherwise()
        self._join([taken, self._jump(f"br label %{after}", after)])

    @contextmanager
    def repeat(self) -> Iterator[Callable[[Word], None]]:
        """Loop until the function that this yields is given a true word."""
        top, after = self._fresh("repeat"), self._fresh("after")
        exits: list[_Path] = []

        def leave_if(test: Word) -> None:
            stay = self._fresh("stay")
            exits.append(self._jump(f"br i1 {self.truth(test)}, label %{after}, label %{stay}", stay))

        entering, header = self._jump(f"br label %{top}", top), len(self._body)
        carried = {slot: self._fresh("%carried") for slot in self.values}
        self.values = dict(carried)
        self._body.append("")
        yield leave_if
        paths = [entering, self._jump(f"br label %{top}", after)]
        self._body[header] = "\n".join(_phi(name, slot, paths) for slot, name in carried.items())
        self._join(exits)

    @contextmanager
    def loop(self, start: WordLike, stop: WordLike, step: WordLike = 1) -> Iterator[Word]:
        """Loop over range(start, stop, step)."""
        counter = self.variable(start)
        with self.when(counter.word < stop), self.repeat() as leave_if:
            index = counter.word
            yield index
            counter.set(following := index + step)
            leave_if(following >= stop)

    def text(self) -> str:
        arguments = ", ".join(f"i64 {argument}" for argument in self.arguments)
        return "\n".join(
            [f"define i64 @{self.name}({arguments}) #0 {{", "entry:", *self._entry, *self._body, "ret i64 0", "}"]
        )


def module(*functions: Function) -> str:
    """The text of a module. Its attributes, #0, depend on the system, so whoever compiles it adds them."""
    declarations = {declaration: None for function in functions for declaration in function.declarations}
    return "\n".join([*declarations, *(function.text() for function in functions), "!0 = !{i32 1}"])
