"""Turn LLVM IR into machine code for this processor, and free that code with its owner."""

import importlib
import os
import threading
import weakref
from functools import cache
from typing import Any

from nonlin.targets.llvm.isa import AVX2, AVX512, BASELINE, NEON, InstructionSet

setup_lock = threading.RLock()
_engines: dict[int, Any] = {}
_retired: list[int] = []
if hasattr(os, "register_at_fork"):  # a child must not inherit LLVM in the middle of a compile, or half an import
    os.register_at_fork(
        before=setup_lock.acquire, after_in_parent=setup_lock.release, after_in_child=setup_lock.release
    )


def _llvm() -> Any:
    """Import llvmlite, which is loaded only when something is compiled for the CPU."""
    return importlib.import_module("llvmlite.binding")


@cache
def _host() -> tuple[str, str, dict[str, bool]]:
    with setup_lock:
        llvm = _llvm()
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        return llvm.get_process_triple(), llvm.get_host_cpu_name(), dict(llvm.get_host_cpu_features())


def usable_instruction_sets() -> dict[str, InstructionSet]:
    """The instruction sets that this processor can run, by name, the best first."""
    triple, cpu, known = _host()
    features = {name for name, present in known.items() if present}
    family = triple.split("-")[0].replace("arm64", "aarch64")
    if {"avx2", "fma", "f16c"} <= features:
        # Without AVX-512, LLVM splits 512-bit vectors in two, which lets any such machine test that code.
        is_wide = {"avx512f", "avx512vl", "avx512bw", "avx512dq"} <= features
        usable = [AVX512, AVX2] if is_wide else [AVX2, AVX512._replace(register_class="")]
        usable = [isa._replace(stalls=not cpu.startswith("znver")) for isa in usable]  # AMD's Zen takes subnormals well
    else:
        usable = [NEON] if family == NEON.family else []
    return {isa.name: isa for isa in (*usable, BASELINE._replace(family=family))}


@cache
def instruction_set() -> InstructionSet:
    """The instruction set named by NONLIN_ISA, else the best that this processor has."""
    usable = usable_instruction_sets()
    name = os.environ.get("NONLIN_ISA") or next(iter(usable))
    if name not in usable:
        raise ValueError(f"NONLIN_ISA is {name!r}, but this processor can run only {', '.join(usable)}")
    return usable[name]


def _new_machine(optimisation: int) -> Any:
    triple, cpu, features = _host()
    flags = [f"{'+' if present else '-'}{name}" for name, present in features.items()]
    if instruction_set().name == AVX2.name:
        flags.append("-avx512f")
    elif instruction_set() == BASELINE:
        cpu, flags = "x86-64", []
    return target_machine(triple, cpu, ",".join(flags), optimisation)


def target_machine(triple: str, cpu: str, features: str = "", optimisation: int = 2) -> Any:
    """An llvmlite target machine whose code the loader can place anywhere."""
    if "windows" in triple and triple.startswith(NEON.family):
        # LLVM aborts on some stack frames for Arm Windows with ELF. Linux passes our arguments alike, but uses x18.
        triple, features = "aarch64-unknown-linux-gnu", ",".join(filter(None, (features, "+reserve-x18")))
    elif "windows" in triple:
        triple += "-elf"  # as MCJIT needs
    target = _llvm().Target.from_triple(triple)
    # The loader maps code and constants apart, and a huge array may lie between them: no 32-bit offset would reach.
    return target.create_target_machine(cpu, features, optimisation, reloc="static", codemodel="large", jit=True)


_machine = cache(_new_machine)


def emit(text: str, machine: Any, *, assembly: bool = False) -> Any:
    """The object file, or the assembly text, of a module for an llvmlite target machine."""
    llvm = _llvm()
    # A large frame must touch each of its pages in turn. On x86 Windows the system's __chkstk does that, unasked.
    probes = "" if "windows" in machine.triple else '"probe-stack"="inline-asm"'
    # Without a frame pointer LLVM does not align the stack, and each spilled vector straddles two cache lines.
    text += f'\nattributes #0 = {{ nounwind "frame-pointer"="all" "min-legal-vector-width"="512" {probes} }}'
    with setup_lock, llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        return machine.emit_assembly(module) if assembly else machine.emit_object(module)


class Code:
    """A compiled module. Its addresses are valid for as long as this object lives."""

    def __init__(self, text: str, *names: str, optimise: bool = True) -> None:
        with setup_lock:
            llvm = _llvm()
            llvm.check_jit_execution()  # the loader would carry on, and the first call would crash
            while _retired:
                _engines.pop(_retired.pop()).close()
            image = emit(text, _machine(2 if optimise else 0))
            engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _new_machine(0))
            engine.add_object_file(llvm.ObjectFileRef.from_data(image))
            engine.finalize_object()
            self.addresses: list[int] = [engine.get_function_address(name) for name in names]
            _engines[id(engine)] = engine
        # The collector may run on any thread at any time, so it only leaves a note for the next compile.
        weakref.finalize(self, _retired.append, id(engine)).atexit = False
