"""Parse a PTX kernel, and run its blocks and warps in a random order.

A block's warps are dealt into groups. A group runs in step, vectorised by NumPy; where its threads diverge, those with
the lowest program counter go first. Groups run in a random order between barriers, and blocks take random turns.
"""

import random
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from .arithmetic import TYPES, Array
from .instructions import Action, Decoder, items_of
from .memory import WARP, Fault, Launch, SharedMemory
from .warps import Reader, WarpGroup

_FINISHED = -1


class Schedule(NamedTuple):
    """How the blocks and warps of a launch take turns."""

    resident: int = 64  # the most blocks that have begun and not ended
    groups: int = 1  # of warps, in each block
    in_order: bool = True  # a GPU starts blocks in order, but does not promise to
    seed: int = 0
    limit: int | None = None  # if given, only that many of the first blocks run


class Instruction(NamedTuple):
    text: str
    name: str
    guard: Reader | None
    action: Action | None  # None for a branch, a return or a barrier
    label: str  # where a branch goes
    is_public: bool  # other blocks may be waiting for it


@lru_cache(64)
def parameters_of(ptx: str) -> dict[str, int]:
    """The size of each parameter of a kernel, in bytes."""
    header = re.search(r"\.entry \w+\((.*?)\)", ptx, re.S)[1]
    declared = re.findall(r"\.param [^,]*?\.[a-z](\d+) [^,]*?(\w+)(?:\[(\d+)\])?\s*(?:,|$)", header)
    return {name: int(bits) // 8 * int(count or 1) for bits, name, count in declared}


def _add(threads_at: dict[int, Array], place: int, threads: Array) -> None:
    if threads.any():
        threads_at[place] = threads_at[place] | threads if place in threads_at else threads


class Kernel:
    def __init__(self, ptx: str) -> None:
        text = re.sub(r"//.*|^\s*\.(loc|pragma)\s.*", "", ptx, flags=re.MULTILINE)
        entry = re.search(r"\.entry (\w+)\(.*?\).*?\{(.*?)^\}\s*(?:\.\w|\Z)", text, re.S | re.M)
        self.name, body = entry.groups()
        self.threads = int(re.search(r"\.(?:req|max)ntid (\d+)", text)[1])
        self.code: list[Instruction] = []
        self.labels: dict[str, int] = {}
        widths: dict[str, int] = {}
        for statement in body.split(";"):
            labels, line = re.fullmatch(r"((?:[\s{}]|[$\w]+:(?!:))*)(.*)", statement, re.S).groups()
            self.labels |= dict.fromkeys(re.findall(r"([$\w]+):", labels), len(self.code))
            if found := re.match(r"\.reg\s*\.(\w+)\s+(.*)", line):
                widths |= {name.split("<")[0]: TYPES[found[1]].itemsize for name in items_of(found[2])}
            elif line and not line.startswith(".local"):  # it may be declared, but no instruction can reach it
                self.code.append(self._decoded(" ".join(line.split()), widths))

    def _decoded(self, text: str, widths: dict[str, int]) -> Instruction:
        guard, name, rest = re.fullmatch(r"(?:@(\S+) )?([\w.:]+) ?(.*)", text).groups()
        decoder = Decoder(widths, name, [each.strip() for each in re.findall(r"\s*\{.*?\}|[^,]+", rest)])
        try:
            is_control = name in ("bra", "bra.uni", "ret") or (name, rest) == ("bar.sync", "0")
            action = None if is_control else decoder.action()
        except (KeyError, IndexError, ValueError) as error:
            raise NotImplementedError(f"{self.name}: unknown instruction {text}") from error
        is_public = "volatile" in name or decoder.op == "atom"
        return Instruction(text, name, guard and decoder.reader(guard, TYPES["pred"]), action, rest, is_public)

    def _run_group(self, group: WarpGroup) -> Iterator[int | None]:
        """Yield the place of each barrier that the group reaches, and None wherever other blocks may take a turn."""
        ready = {0: np.ones(group.size, bool)}  # the threads at each place
        waiting: dict[int, Array] = {}  # those at a barrier
        while ready:
            place = min(ready)
            active = ready.pop(place)
            unguarded = None if active.all() else active
            warps = int(active.reshape(-1, WARP).any(1).sum())
            while True:
                text, name, guard, action, label, is_public = self.code[place]
                group.launch.executed[name] += warps
                mask = guard(group) & active if guard else unguarded
                place += 1
                if action is None:
                    taken = active if mask is None else mask
                    _add(ready, place, active & ~taken)
                    if name == "bar.sync":
                        _add(waiting, place, taken)
                    elif name != "ret":
                        _add(ready, self.labels[label], taken)
                    break
                if mask is None or mask.any():
                    try:
                        action(group, mask)
                    except Exception as error:
                        error.add_note(f"in {self.name}, block {group.registers['%ctaid.x'][0]}: {text}")
                        raise
                    if is_public:
                        yield None
                if place in ready:  # the threads converge again
                    _add(ready, place, active)
                    break
            if waiting and not ready:
                place, threads = waiting.popitem()
                if waiting or not threads.all():
                    raise Fault(f"{self.name}: not all threads reach the barrier at instruction {place}")
                yield place
                ready[place] = threads

    def _run_block(self, launch: Launch, block: int, groups: int, chance: random.Random) -> Iterator[None]:
        shared, warps = SharedMemory(launch.shared_bytes), list(range(launch.threads // WARP))
        chance.shuffle(warps)
        dealt = [warps[first::groups] for first in range(min(groups, len(warps)))]
        runs = [self._run_group(WarpGroup(launch, block, shared, own)) for own in dealt]
        while True:
            stops = set()
            for run in chance.sample(runs, len(runs)):
                while (stop := next(run, _FINISHED)) is None:
                    yield
                stops.add(stop)
            if stops == {_FINISHED}:
                return
            if len(stops) > 1:
                raise Fault(f"{self.name}: the warps of block {block} stop at different barriers, {sorted(stops)}")
            shared.synchronise()
            yield

    def run(self, launch: Launch, schedule: Schedule) -> None:
        if launch.threads != self.threads:
            raise Fault(f"{self.name} needs {self.threads} threads, not {launch.threads}")
        chance, running = random.Random(schedule.seed), []
        queued = list(reversed(range(schedule.limit or launch.blocks)))
        if not schedule.in_order:
            chance.shuffle(queued)
        with np.errstate(all="ignore"):
            while queued or running:
                while queued and len(running) < schedule.resident:
                    running.append(self._run_block(launch, queued.pop(), schedule.groups, chance))
                block = chance.choice(running)
                if next(block, _FINISHED) == _FINISHED:
                    running.remove(block)
