"""No name of a function, an argument or a prefix can clash with another, or with what the language has."""

import inspect
import keyword
import re

import pytest
from export import cases
from export.tools import STRICT, ZIG, run

import nonlin as nl
from nonlin.runtime import webgpu as runtime

TARGETS = ["c", "zig", "wgsl"]
USES_ALL = {name: cases.ALL[name] for name in ("everything", "softmax", "logsumexp")}


def words_of(source):
    code = re.sub(r"/\*.*?\*/|//[^\n]*|\"[^\n]*\"", "", source, flags=re.DOTALL)
    return sorted(set(re.findall(r"\b[A-Za-z]\w*", code)))


def source_of(functions, to, prefix):
    return nl.export(functions, to, prefix=prefix, shader=to == "wgsl")


def is_accepted(name, to, prefix):
    try:
        source_of({name: "identity"}, to, prefix)
    except ValueError:
        return False
    return True


def assert_compiles(folder, source, to):
    if to == "c":
        (folder / "a.c").write_text(f"#include <math.h>\n#include <stdlib.h>\n{source}")
        for language in ("c", "c++"):
            run("gcc", "-x", language, *STRICT, "-Wno-shadow", "-fsyntax-only", "a.c", cwd=folder)
    elif to == "zig":  # Zig checks the types only of what is called
        calls = "nl.softmax(f32, x, x, 1, 4); nl.everythingSlice(f32, x, x);"
        (folder / "nl.zig").write_text(source)
        (folder / "a.zig").write_text(f'const nl = @import("nl.zig"); export fn run(x: *[4]f32) void {{ {calls} }}')
        run(*ZIG, "build-obj", "-fno-emit-bin", "a.zig", cwd=folder)
    else:
        runtime._device().create_shader_module(code=source)


@pytest.mark.parametrize("to", TARGETS)
def test_arguments_named_like_anything_in_the_file(tmp_path, to):
    words = [word for word in words_of(source_of(USES_ALL, to, "nl_")) if not keyword.iskeyword(word)]
    taken = {"out", "dtype", "order", "wrt", "self", "axis", "where"}  # by our own methods
    inputs, fixed = ["nl_exp", "nl_fma", "exp", "β"], sorted(set(words) - taken - {"nl_exp", "nl_fma", "exp"})

    def formula(*args):
        return cases.everything(sum(args))

    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    formula.__signature__ = inspect.Signature([inspect.Parameter(name, kind) for name in (*inputs, *fixed)])
    functions = {"first": nl.activation(formula), **USES_ALL}
    assert_compiles(tmp_path, nl.export(functions, to, shader=to == "wgsl", derivatives=False), to)


@pytest.mark.slow
@pytest.mark.parametrize("prefix", ["nl_", ""])
@pytest.mark.parametrize("to", TARGETS)
def test_functions_named_like_anything_in_the_file(tmp_path, to, prefix):
    words = {word.removeprefix(prefix).removeprefix(prefix.upper()) for word in words_of(source_of(USES_ALL, to, ""))}
    public = re.compile("everything|softmax|logsumexp", re.IGNORECASE)
    names = [word for word in sorted(words) if not public.search(word) and is_accepted(word, to, prefix)]
    if to == "zig":  # where a_b and aB are one name, and are refused together
        names = {re.sub("_(.)", lambda found: found[1].upper(), name) for name in names}
    assert len(names) > 50
    assert_compiles(tmp_path, source_of({**USES_ALL, **dict.fromkeys(names, "identity")}, to, prefix), to)


@pytest.mark.parametrize(
    "prefix", ["f", "mask_", *(pytest.param(x, marks=pytest.mark.slow) for x in ("c", "l", "a", "r", "i", "fp_"))]
)
@pytest.mark.parametrize("to", ["c", "wgsl"])
def test_prefixes_that_would_spell_standard_names(tmp_path, to, prefix):
    awkward = nl.activation(lambda n, ow, start, d: n + ow + start + d)
    assert_compiles(tmp_path, source_of({**USES_ALL, "awkward": awkward}, to, prefix), to)


@pytest.mark.parametrize(("prefix", "name"), [("a", "tanh"), ("c", "tanh"), ("f", "max"), ("", "expf"), ("", "y0")])
def test_a_public_name_of_the_c_library_is_refused(prefix, name):
    with pytest.raises(ValueError, match=f"'{prefix}{name}' is reserved in C"):
        nl.export({name: "tanh"}, "c", prefix=prefix)
