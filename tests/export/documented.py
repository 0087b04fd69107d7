"""Call exported functions as a user would: with nothing but their signatures and comments to go by.

Each runner yields `call(name, *inputs, shape=(rows, cols))`, where `name` is in snake case with no suffix for arrays.
Every buffer has exactly the length that the comment gives, and each output comes back flat.
"""

import math
import re
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

import numpy as np
import wgpu
from export.tools import SANITIZERS, STRICT, ZIG, driver, run

import nonlin as nl

_DTYPES = {"int64_t": "i8", "i64": "i8", "i32": "i4", "uint8_t": "u1", "bool": "u1", "u32": "u4"}
_DTYPES |= {"float": "f4", "double": "f8", "f16": "f2", "f32": "f4", "f64": "f8"}


class Parameter(NamedTuple):
    name: str
    type: str
    length: str
    is_output: bool
    is_number: bool

    def count(self, rows, cols):
        sizes = {"rows": rows, "cols": cols, "n": rows * cols}
        return math.prod(sizes.get(factor) if factor in sizes else int(factor) for factor in self.length.split("*"))


def _lengths(comment):
    return dict(re.findall(r"(\w+)\[([\w*]+)\]", comment.rpartition("Lengths:")[2]))


def _buffers(parameters, inputs, shape, *, may_repeat=False):
    """Return the inputs in their declared types, and outputs that are full of a value that no result has."""
    given = [p for p in parameters if not p.is_output]
    arrays = [np.asarray(x).astype(_DTYPES[p.type]).ravel() for p, x in zip(given, inputs, strict=True)]
    assert may_repeat or [x.size for x in arrays] == [p.count(*shape) for p in given], given
    return arrays, tuple(np.full(p.count(*shape), 12345, _DTYPES[p.type]) for p in parameters if p.is_output)


def _through_driver(raw, functions):
    def call(name, *inputs, shape, in_place=None):
        arrays, outputs = _buffers(functions[name], inputs, shape)
        results = raw(name, *arrays, out=outputs, shape=shape, in_place=in_place)
        return results if len(results) > 1 else results[0]

    return call


def write_c(folder, functions, **options):
    """Write kernels.c for the driver, and return the parameters of each function of arrays."""
    (folder / "nl.h").write_text(header := nl.export(functions, "c", **options))
    found, lines = {}, ['#include "nl.h"']
    pattern = r"(Lengths:(?:(?!\*/).)*)\*/\n\w+ void nl_(\w+)\(([^)]*)\)"
    for comment, name, listed in re.findall(pattern, header, re.DOTALL):
        lengths, parameters, values = _lengths(comment), [], []
        for const, kind, star, argument in re.findall(r"(const )?(\w+) (\*?)(\w+)", listed):
            if kind == "size_t":
                values.append("rows * cols" if argument == "n" else argument)
                continue
            values.append(f"{'' if star else '*'}({kind} *)at[{len(parameters)}]")
            parameters.append(Parameter(argument, kind, lengths[argument], bool(star) and not const, not star))
        head = f"void kernel{len(found)}(void **at, void *a, void *b, size_t rows, size_t cols)"
        lines.append(f"{head} {{ (void)a; (void)b; nl_{name}({', '.join(values)}); }}")
        found[name.removesuffix("_array")] = parameters
    (folder / "kernels.c").write_text("\n".join(lines) + "\n")
    return found


@contextmanager
def in_c(folder, functions, compiler=("gcc", "-O0"), **options):
    """Build under AddressSanitizer and UBSan."""
    found = write_c(folder, functions, **options)
    run(*compiler, *SANITIZERS, *STRICT, "-c", "kernels.c", cwd=folder)
    with driver(folder, list(found), ["kernels.o"], linker=[compiler[0], *SANITIZERS]) as raw:
        yield _through_driver(raw, found)


@contextmanager
def in_zig(folder, functions, real="f32", **options):
    """Build with Zig's checks of every index and assertion."""
    (folder / "nl.zig").write_text(source := nl.export(functions, "zig", **options))
    run(*ZIG, "fmt", "--check", "nl.zig", cwd=folder)
    found, lines = {}, ['const nl = @import("nl.zig");', 'pub const panic = @import("std").debug.no_panic;']
    for comment, name, listed in re.findall(r"(Lengths:[^(]*)pub fn (\w+)\(comptime F: type, (.*)\) void", source):
        lengths, parameters, values = _lengths(comment), [], [real]
        for argument, is_slice, const, kind in re.findall(r"(\w+): (\[\])?(const )?([\w()]+)", listed):
            if kind == "usize":
                values.append(argument)
                continue
            kind = {"F": real, "Working(F)": "f64" if real == "f64" else "f32"}.get(kind, kind)
            start = f"@as([*]{kind}, @ptrCast(@alignCast(at[{len(parameters)}])))"
            length = re.sub(r"\bn\b", "rows*cols", lengths[argument])
            values.append(f"{start}[0..{length}]" if is_slice else f"{start}[0]")
            parameters.append(Parameter(argument, kind, lengths[argument], bool(is_slice) and not const, not is_slice))
        head = f"export fn kernel{len(found)}(at: [*]*anyopaque, _: usize, _: usize, rows: usize, cols: usize) void"
        lines.append(f"{head} {{ nl.{name}({', '.join(values)}); }}")
        found[re.sub("[A-Z]", lambda letter: f"_{letter[0].lower()}", name).removesuffix("_slice")] = parameters
    (folder / "kernels.zig").write_text("\n".join(lines))
    run(*ZIG, "build-obj", "-ODebug", "-fllvm", "-fstrip", "-fPIC", "-fno-stack-check", "-mcpu=baseline+f16c",
        "kernels.zig", cwd=folder)  # fmt: skip
    with driver(folder, list(found), ["kernels.o", "-lm"]) as raw:
        yield _through_driver(raw, found)


@cache
def device():
    return wgpu.gpu.request_adapter_sync().request_device_sync(required_features=["shader-f16"])


def dispatch(module, entry_point, contents, workgroups, outputs):
    """Bind `contents` in order, with an automatic layout, and return the buffers at the positions `outputs`."""
    gpu = device()
    usage = "STORAGE|UNIFORM|COPY_SRC"
    buffers = [gpu.create_buffer_with_data(data=x.tobytes() + bytes(-x.nbytes % 4), usage=usage) for x in contents]
    pipeline = gpu.create_compute_pipeline(layout="auto", compute={"module": module, "entry_point": entry_point})
    entries = [{"binding": number, "resource": {"buffer": buffer}} for number, buffer in enumerate(buffers)]
    encoder = gpu.create_command_encoder()
    compute = encoder.begin_compute_pass()
    compute.set_pipeline(pipeline)
    compute.set_bind_group(0, gpu.create_bind_group(layout=pipeline.get_bind_group_layout(0), entries=entries))
    compute.dispatch_workgroups(workgroups)
    compute.end()
    gpu.queue.submit([encoder.finish()])
    return [
        np.frombuffer(gpu.queue.read_buffer(buffers[at]), contents[at].dtype)[: contents[at].size] for at in outputs
    ]


@contextmanager
def in_wgsl(folder, functions, **options):
    """`call` also takes `parts`, the number of partial sums, and `may_repeat`, which allows short inputs."""
    source = nl.export(functions, "wgsl", shader=True, **options)
    module = device().create_shader_module(code=source)
    pattern = r"Bindings of group 0:([^@]*)@compute.*\nfn nl_(\w+)_main"
    comments = {name: " ".join(text.replace("//", " ").split()) for text, name in re.findall(pattern, source)}

    def call(name, *inputs, shape, parts=1, may_repeat=False):
        comment = comments[name]
        bindings = re.findall(r"\d+ is (\w+) \((\w+), (?:array<)?(\w+)", comment)
        access, kinds = ({binding[0]: binding[field] for binding in bindings} for field in (1, 2))
        parameters = [
            Parameter(x, kinds.get(x, "f32"), length, access.get(x) == "read_write", x not in kinds)
            for x, length in _lengths(comment).items()
        ]
        arrays, outputs = _buffers(parameters, inputs, shape, may_repeat=may_repeat)
        named = dict(zip((p.name for p in parameters), (*arrays, *(np.tile(y, parts) for y in outputs)), strict=True))
        named["cols"] = np.uint32([shape[1]])
        if scalars := re.search(r"scalars holds ([\w, ]+)\.", comment):
            named["scalars"] = np.concatenate([named[x] for x in scalars[1].split(", ")])
        if "for each 64 elements" in comment:
            workgroups = math.ceil(math.prod(shape) / 64)
        else:
            workgroups = shape[0] if "for each row." in comment else parts
        written = [at for at, binding in enumerate(bindings) if binding[1] == "read_write"]
        results = dispatch(module, f"nl_{name}_main", [named[x] for x in kinds], workgroups, written)
        return tuple(results) if len(results) > 1 else results[0]

    yield call


RUNNERS = {"c": in_c, "zig": in_zig, "wgsl": in_wgsl}
