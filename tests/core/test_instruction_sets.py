import os
import re
import subprocess
import sys
from pathlib import Path

import lief
import llvmlite.binding as llvm
import pytest

import nonlin as nl
from nonlin.runtime.cpu import jit, workers
from nonlin.runtime.cpu.executor import print_executor
from nonlin.targets.llvm.builder import Function, module
from nonlin.targets.llvm.isa import AVX2, AVX512, BASELINE, NEON
from nonlin.targets.llvm.kernel import Variant
from nonlin.targets.llvm.memory import Access
from nonlin.targets.llvm.printer import print_kernel

OTHERS = [name for name in jit.usable_instruction_sets() if name != jit.instruction_set().name]
# The fast path replays a plan whatever its kernels are, so its tests do not depend on the instruction set.
KERNEL_TESTS = [
    path
    for path in sorted((Path(__file__).parents[1] / "kernels").glob("test_*.py"))
    if not path.stem.startswith(("test_shortcuts", "test_fast_path"))
]


@pytest.mark.slow
@pytest.mark.parametrize("path", KERNEL_TESTS, ids=lambda path: path.stem)
@pytest.mark.parametrize("name", OTHERS)
def test_the_kernel_tests_pass_on(name, path):
    command = [sys.executable, "-m", "pytest", "-q", "-x", "-p", "no:cacheprovider", path]
    result = subprocess.run(command, env={**os.environ, "NONLIN_ISA": name}, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-4000:]


@pytest.mark.parametrize(
    ("isa", "triple", "cpu", "sign"),
    [
        (AVX512, "x86_64-linux-gnu", "skylake-avx512", "zmm"),
        (AVX512, "x86_64-linux-gnu", "znver4", "zmm"),
        (AVX2, "x86_64-linux-gnu", "haswell", "ymm"),
        (BASELINE, "x86_64-linux-gnu", "x86-64", "mulp"),
        (NEON, "aarch64-linux-gnu", "generic", "fmla"),
    ],
)
@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16"])
def test_kernels_compile_to_vector_code_that_calls_nothing(isa, triple, cpu, sign, dtype):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple(triple).create_target_machine(cpu)
    for f, traversal in (
        (nl.geglu, "flat"),
        (nl.softmax, "along"),
        (nl.softmax, "grouped"),
        (nl.log_softmax, "across"),
    ):
        program = f.definition.specialised(())
        operands = (Access(dtype, 1),) * (len(program.inputs) + 1)
        text = print_kernel(program, Variant(isa, program.precision(dtype), operands, traversal, "scratch")).text
        assembly = jit.emit(text, machine, assembly=True)
        assert sign in assembly
        assert "\tcall" not in assembly and "\tbl\t" not in assembly


@pytest.mark.parametrize(
    ("isa", "triple", "cpu", "allowed"),
    [
        (AVX512, "x86_64-pc-windows-msvc", "skylake-avx512", {"__chkstk"}),  # the loader finds it in ntdll
        (AVX2, "x86_64-pc-windows-msvc", "haswell", {"__chkstk"}),
        (BASELINE, "x86_64-pc-windows-msvc", "x86-64", {"__chkstk"}),
        (NEON, "aarch64-pc-windows-msvc", "generic", set()),
        (NEON, "arm64-apple-darwin24.0.0", "apple-m1", set()),
        (AVX2, "x86_64-apple-darwin24.0.0", "haswell", set()),
        (NEON, "aarch64-unknown-linux-gnu", "generic", set()),
    ],
)
def test_code_for_other_systems_has_no_stray_symbol(isa, triple, cpu, allowed, monkeypatch):
    """The loader would end the process at a symbol that it cannot find."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    monkeypatch.setattr(workers, "instruction_set", lambda: isa)
    texts = [module(*print_executor()), module(*workers.print_workers())]
    for f, dtype, traversal in ((nl.softmax, "float16", "along"), (nl.geglu, "bfloat16", "flat")):
        program = f.definition.specialised(())
        operands = (Access(dtype, 1),) * (len(program.inputs) + 1)
        texts.append(print_kernel(program, Variant(isa, program.precision(dtype), operands, traversal)).text)
    for text in texts:
        image = jit.emit(text, jit.target_machine(triple, cpu))
        assert undefined_symbols(image) <= allowed


def test_code_for_windows_on_arm_leaves_the_platform_register_alone():
    """Windows keeps the address of the thread's own data in x18."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    function = Function("crowded", 1)
    (memory,) = function.arguments
    words = [memory.read_shared(index) for index in range(40)]  # more than there are registers
    for index, word in enumerate(words):
        memory[index] = word

    def uses_x18(triple):
        return re.search(
            r"\b[xw]18\b", jit.emit(module(function), jit.target_machine(triple, "generic"), assembly=True)
        )

    assert uses_x18("aarch64-unknown-linux-gnu")
    assert not uses_x18("aarch64-pc-windows-msvc")


def undefined_symbols(image):
    binary = lief.parse(list(image))
    if isinstance(binary, lief.ELF.Binary):
        return {symbol.name for symbol in binary.symbols if symbol.name and symbol.shndx == 0}
    return {symbol.name for symbol in binary.symbols if symbol.numberof_sections == 0}


def test_an_unknown_instruction_set_is_refused():
    command = [sys.executable, "-c", "import nonlin; nonlin.relu(1.0)"]
    result = subprocess.run(command, env={**os.environ, "NONLIN_ISA": "mmx"}, capture_output=True, text=True)
    assert "NONLIN_ISA is 'mmx'" in result.stderr
