import os
import subprocess
import sys
from pathlib import Path

import llvmlite.binding as llvm
import pytest

import nonlin as nl
from nonlin.runtime.cpu import jit
from nonlin.targets.llvm.isa import AVX2, AVX512, BASELINE, NEON
from nonlin.targets.llvm.kernel import Variant
from nonlin.targets.llvm.memory import Access
from nonlin.targets.llvm.printer import print_kernel

OTHERS = [name for name in jit.usable_instruction_sets() if name != jit.instruction_set().name]


@pytest.mark.parametrize("name", OTHERS)
def test_the_kernel_tests_pass_on(name):
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-x",
        "-p",
        "no:cacheprovider",
        Path(__file__).parents[1] / "kernels",
    ]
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
        (nl.geglu, "along"),
        (nl.softmax, "along"),
        (nl.softmax, "abreast"),
        (nl.log_softmax, "across"),
    ):
        program = f.definition.specialised(())
        operands = (Access(dtype, 1),) * (len(program.inputs) + 1)
        text = print_kernel(program, Variant(isa, program.precision(dtype), operands, traversal, "stack")).text
        assembly = jit.emit(text, machine, assembly=True)
        assert sign in assembly
        assert "\tcall" not in assembly and "\tbl\t" not in assembly


def test_an_unknown_instruction_set_is_refused():
    command = [sys.executable, "-c", "import nonlin; nonlin.relu(1.0)"]
    result = subprocess.run(command, env={**os.environ, "NONLIN_ISA": "mmx"}, capture_output=True, text=True)
    assert "NONLIN_ISA is 'mmx'" in result.stderr
