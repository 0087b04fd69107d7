"""Build C for a Cortex-M4F with Arm's gcc and newlib, and run it under Unicorn, counting instructions and stack."""

import subprocess
from typing import NamedTuple

import numpy as np
import unicorn
from unicorn import arm_const as arm

COMPILER = ["arm-none-eabi-gcc", "-mcpu=cortex-m4", "-mthumb", "-mfloat-abi=hard", "-mfpu=fpv4-sp-d16"]
_CODE, _CODE_BYTES = 0x10000, 1 << 22
_RAM, _RAM_BYTES = 0x20000000, 1 << 24
_STACK_BYTES, _PAINT = 4096, b"\xa5"
_RETURN = _CODE + _CODE_BYTES - 4


class Cost(NamedTuple):
    instructions: int
    stack_bytes: int


class CortexM4:
    """Runs functions of the form `void f(void **operands, void *, void *, size_t rows, size_t cols)`."""

    def __init__(self, folder, sources, flags):
        def run(*command):
            return subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE, text=True).stdout

        linking = ["-nostartfiles", "--specs=nosys.specs", f"-Wl,-Ttext={_CODE:#x},-e{_CODE:#x}", "-lm"]
        run(*COMPILER, *flags, *sources, *linking, "-o", "image.elf")
        run("arm-none-eabi-objcopy", "-O", "binary", "image.elf", "image.bin")
        symbols = [line.split() for line in run("arm-none-eabi-nm", "--defined-only", "image.elf").splitlines()]
        self.addresses = {name: int(address, 16) for address, _, name in symbols}
        self._image = (folder / "image.bin").read_bytes()
        self._block_lengths = {}
        self._cpu = unicorn.Uc(unicorn.UC_ARCH_ARM, unicorn.UC_MODE_THUMB | unicorn.UC_MODE_MCLASS)
        self._cpu.ctl_set_cpu_model(arm.UC_CPU_ARM_CORTEX_M4)
        self._cpu.mem_map(_CODE, _CODE_BYTES)
        self._cpu.mem_map(_RAM, _RAM_BYTES)
        self._cpu.mem_write(_CODE, self._image)

    def _run(self, function, operands, rows, cols):
        """Lay the operands out in memory, run the function, and return their addresses."""
        top = _RAM + _STACK_BYTES
        table, addresses, free = top + 8, [], top + 256
        for x in operands:
            self._cpu.mem_write(free, x.tobytes())
            addresses.append(free)
            free += x.nbytes + -x.nbytes % 8
        self._cpu.mem_write(_RAM, _PAINT * _STACK_BYTES + np.uint32([cols, 0, *addresses]).tobytes())
        registers = {arm.UC_ARM_REG_R0: table, arm.UC_ARM_REG_R3: rows, arm.UC_ARM_REG_SP: top}
        for register, value in {**registers, arm.UC_ARM_REG_LR: _RETURN | 1}.items():
            self._cpu.reg_write(register, value)
        self._cpu.emu_start(self.addresses[function] | 1, _RETURN)
        return addresses

    def call(self, function, operands, rows, cols):
        """Return the operands as they are after the call."""
        addresses = self._run(function, operands, rows, cols)
        return [
            np.frombuffer(self._cpu.mem_read(address, x.nbytes) if x.size else b"", x.dtype).reshape(x.shape)
            for x, address in zip(operands, addresses, strict=True)
        ]

    def cost(self, function, operands, rows, cols):
        """Count what one call takes. An instruction that its condition skips counts too, as it does in cycles."""
        top = _RAM + _STACK_BYTES
        instructions, lowest = 0, top

        def count(cpu, address, size, _):
            nonlocal instructions, lowest
            instructions += self._instructions_in(address, size)
            lowest = min(lowest, cpu.reg_read(arm.UC_ARM_REG_SP))

        hook = self._cpu.hook_add(unicorn.UC_HOOK_BLOCK, count)
        self._cpu.ctl_flush_tb()  # blocks that were translated with no hook would not call it
        self._run(function, operands, rows, cols)
        self._cpu.hook_del(hook)
        written = len(self._cpu.mem_read(_RAM, _STACK_BYTES).lstrip(_PAINT))
        return Cost(instructions, max(top - lowest, written))

    def _instructions_in(self, address, size):
        """A Thumb instruction takes four bytes if its first halfword is 0xE800 or more, and two otherwise."""
        if (address, size) not in self._block_lengths:
            at, count = address - _CODE, 0
            while at < address - _CODE + size:
                at += 4 if self._image[at + 1] >= 0xE8 else 2
                count += 1
            self._block_lengths[address, size] = count
        return self._block_lengths[address, size]
