"""Load and store vectors at any stride and alignment, never touching a byte outside the operand."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from nonlin.targets.llvm.builder import Slot, Word, WordLike
from nonlin.targets.llvm.formats import item_size, raw_type
from nonlin.targets.llvm.vectors import Vectors

KNOWN_STEPS = (0, 1, 2, -1)  # the steps for which a load needs no gather
CACHE_LINE = 64  # bytes
WIDEST_VECTOR = 16  # elements


class Access(NamedTuple):
    """How an operand lies in memory. `step` is the number of elements between lanes, or None for any stride."""

    format: str
    step: int | None
    summed: bool = False  # an output that is added to. It has the working format, and room for whole vectors
    # Whether all rows lie at one address, or each begins where the last ends. Only an operand that moves along the row
    # is marked so. Shared rows are never prefetched, and their sums are added in registers first.
    rows: Literal["shared", "dense", "strided"] = "strided"


class VectorSpan(NamedTuple):
    """The elements of one vector. If `room` is given, at most that many lanes may be touched."""

    start: Word
    room: Word | None = None
    row: Word | None = None  # an offset from the stream's row
    entries_before: WordLike = 0  # that offset times the length of a row, which dense rows use in its place
    is_repeat: Word | None = None  # it repeats another span, so it must not be added again
    is_partial: bool = False  # `room`, if it is given, is certainly less than a vector


class Stream:
    """Loads and stores the raw elements of an operand, along the direction in which lanes run."""

    def __init__(
        self, vectors: Vectors, access: Access, base: Word, stride: WordLike = 0, row_stride: WordLike = 0
    ) -> None:
        self.vectors, self.function, self.step, self.base = vectors, vectors.function, access.step, base
        self.element, self.size = raw_type(access.format), item_size(access.format)
        self.kind, self.rows, self.row_stride = vectors.of(self.element), access.rows, row_stride
        self.bypasses_cache: Word | None = None  # may be true only if `base` is a multiple of 16
        self.stride = stride if access.step is None else access.step * self.size

    @property
    def _has_masked_load(self) -> bool:
        width = self.vectors.isa.vector_bytes
        return self.step == 1 and (width == 64 or (width == 32 and self.size >= 4))

    def at(self, span: VectorSpan, lane: WordLike = 0) -> str:
        if self.rows == "dense":
            return self.base.pointer((span.start + span.entries_before + lane) * self.stride)
        base = self.base if span.row is None or self.rows == "shared" else self.base + span.row * self.row_stride
        return base.pointer((span.start + lane) * self.stride)

    def _read(self, kind: str, pointer: str) -> str:
        return self.function.emit(f"load {kind}, ptr {pointer}, align 1")

    def shared(self, span: VectorSpan | None = None) -> str:
        """Load one element into every lane."""
        return self.vectors.splat(
            self.element, self._read(self.element, self.at(span) if span else self.base.pointer())
        )

    def load(self, span: VectorSpan) -> str:
        if self.step == 0:
            return self.shared(span)
        if (count := span.room) is None:
            return self._load_whole(span)
        if self._has_masked_load or span.is_partial:
            return self._load_part(span, count)
        result = Slot(self.function, self.kind)
        self.function.either(
            count < self.vectors.lanes,
            lambda: result.set(self._load_part(span, count)),
            lambda: result.set(self._load_whole(span)),
        )
        return result.get()

    def store(self, span: VectorSpan, value: str) -> None:
        if self.step == 0:
            self._store_lane(value, 0, self.at(span))
        elif (count := span.room) is None:
            self._store_whole(span, value)
        elif span.is_partial:
            self._store_part(span, count, value)
        else:
            self.function.either(
                count < self.vectors.lanes,
                lambda: self._store_part(span, count, value),
                lambda: self._store_whole(span, value),
            )

    def accumulate(self, spans: Sequence[VectorSpan], values: Sequence[str]) -> None:
        """Add the values to the operand. With a step of 0, all lanes add to one element."""
        vectors, function = self.vectors, self.function
        # Values that go to the same place are added in registers first.
        totals: dict[tuple[int, int], tuple[VectorSpan, str]] = {}
        for span, value in zip(spans, values, strict=True):
            room = span.room
            if span.is_repeat is not None:
                room = function.choose(span.is_repeat, 0, vectors.lanes if room is None else room)
            if room is not None:
                value = vectors.select(vectors.lanes_below(room), value, vectors.constant(0))
            place = id(span.start if self.step else None), id(None if self.rows == "shared" else span.row)
            if place in totals:
                value = vectors.apply("add", totals[place][1], value)
            totals[place] = span, value
        for span, value in totals.values():
            kind, pointer = self.kind if self.step else self.element, self.at(span)
            if not self.step:
                value = function.emit(f"extractelement {self.kind} {vectors.fold_lanes('add', value)}, i32 0")
            total = function.emit(f"fadd {kind} {self._read(kind, pointer)}, {value}")
            function.do(f"store {kind} {total}, ptr {pointer}, align 1")

    def _load_whole(self, span: VectorSpan) -> str:
        lanes, shuffle = self.vectors.lanes, self.vectors.shuffle
        if self.step == 1:
            return self._read(self.kind, self.at(span))
        if self.step == -1:
            backwards = self._read(self.kind, self.at(span, lanes - 1))
            return shuffle(self.element, backwards, "poison", reversed(range(lanes)))
        if self.step == 2:  # the second load ends on the last element, not after it
            low = self._read(self.kind, first := self.at(span))
            high = self._read(
                self.kind, self.function.emit(f"getelementptr {self.element}, ptr {first}, i64 {lanes - 1}")
            )
            return shuffle(self.element, low, high, [2 * lane + (2 * lane >= lanes) for lane in range(lanes)])
        vector = "poison"
        for lane, pointer in enumerate(self._lane_pointers(span)):
            element = self._read(self.element, pointer)
            vector = self.function.emit(f"insertelement {self.kind} {vector}, {self.element} {element}, i32 {lane}")
        return vector

    def write(self, kind: str, value: str, span: VectorSpan) -> None:
        """Store a contiguous vector."""
        store = f"store {kind} {value}, ptr {self.at(span)}, align"
        if self.bypasses_cache is None or (kind == self.kind and self.size * self.vectors.lanes < 16):
            self.function.do(f"{store} 1")
        else:
            do = self.function.do
            self.function.either(
                self.bypasses_cache, lambda: do(f"{store} 16, !nontemporal !0"), lambda: do(f"{store} 1")
            )

    def _store_whole(self, span: VectorSpan, value: str) -> None:
        if self.step == 1:
            self.write(self.kind, value, span)
            return
        for lane, pointer in enumerate(self._lane_pointers(span)):
            self._store_lane(value, lane, pointer)

    def _store_lane(self, value: str, lane: int, pointer: str) -> None:
        element = self.function.emit(f"extractelement {self.kind} {value}, i32 {lane}")
        self.function.do(f"store {self.element} {element}, ptr {pointer}, align 1")

    def _lane_pointers(self, span: VectorSpan) -> list[str]:
        pointers = [self.at(span)]
        while len(pointers) < self.vectors.lanes:
            pointers.append(self.function.emit(f"getelementptr i8, ptr {pointers[-1]}, i64 {self.stride}"))
        return pointers

    def _load_part(self, span: VectorSpan, count: Word) -> str:
        if self._has_masked_load:
            mask = self.vectors.truths, self.vectors.lanes_below(count)
            name = f"masked.load.{self.vectors.suffix(self.element)}.p0"
            return self.function.intrinsic(
                name, self.kind, ("ptr", self.at(span)), mask, (self.kind, "zeroinitializer")
            )
        if self.step == 1 and self.size == 2 and self.vectors.lanes == 8 and self.vectors.isa.vector_bytes == 32:
            return self._load_part_by_pairs(span, count)
        vector = "poison"
        for lane in range(self.vectors.lanes):  # unused lanes read the last element again
            element = self._read(self.element, self.at(span, self.function.min(count - 1, lane)))
            vector = self.function.emit(f"insertelement {self.kind} {vector}, {self.element} {element}, i32 {lane}")
        return vector

    def _load_part_by_pairs(self, span: VectorSpan, count: Word) -> str:
        """Load 16-bit elements in pairs, since AVX2 masks only 32-bit lanes. The last element fills the other lanes."""
        emit, words = self.function.emit, "<4 x i32>"
        last = self.vectors.splat(self.element, self._read(self.element, self.at(span, count - 1)))
        live = self.vectors.lanes_below(count)
        truths, seconds = self.vectors.truths, self.vectors.sequence("i32", (1, 3, 5, 7))
        mask = emit(f"shufflevector {truths} {live}, {truths} poison, {words} {seconds}")
        rest = emit(f"bitcast {self.kind} {last} to {words}")
        loaded = self.function.intrinsic(
            "masked.load.v4i32.p0", words, ("ptr", self.at(span)), ("<4 x i1>", mask), (words, rest)
        )
        return emit(f"bitcast {words} {loaded} to {self.kind}")

    def _store_part(self, span: VectorSpan, count: Word, value: str) -> None:
        """AVX2's masked store is microcoded on AMD, so only AVX-512 uses one. The others store halves and quarters."""
        function, lanes = self.function, self.vectors.lanes
        if self.step == 1 and self.vectors.isa.vector_bytes == 64:
            mask = self.vectors.truths, self.vectors.lanes_below(count)
            name = f"masked.store.{self.vectors.suffix(self.element)}.p0"
            function.intrinsic(name, "void", (self.kind, value), ("ptr", self.at(span)), mask)
            return
        spilled = function.reserve(self.kind)
        function.do(f"store {self.kind} {value}, ptr {spilled}")

        def copy(lane: Word, kind: str) -> None:
            source = function.emit(f"getelementptr {self.element}, ptr {spilled}, i64 {lane}")
            function.do(f"store {kind} {self._read(kind, source)}, ptr {self.at(span, lane)}, align 1")

        if self.step == 1:
            for piece in (lanes >> shift for shift in range(1, lanes.bit_length())):
                with function.when(count & piece):
                    copy(count & -2 * piece, f"<{piece} x {self.element}>")
        else:
            with function.loop(0, count) as lane:
                copy(lane, self.element)
