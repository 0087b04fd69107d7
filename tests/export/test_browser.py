"""Exports in headless Chromium: the shaders, through the code of the browser example, and C as WebAssembly."""

import base64
import json
import shutil

import numpy as np
import pytest
from export import cases, shaders
from export.browser import open_page
from export.c_kernels import write_kernels
from export.tools import EXAMPLES, STRICT, ZIG, run

import nonlin as nl

SHOWN = ["gelu", "silu", "mish", "elu", "tanh", "softplus"]
LARGEST = float(np.finfo(np.float32).max)
WAIT_FOR_PAGE = """
while ((document.querySelector("#status")?.textContent ?? "Computing").startsWith("Computing"))
  await new Promise((resolve) => setTimeout(resolve, 50));
return document.querySelector("#status").textContent;
"""
LOAD = """
window.device = await (await navigator.gpu.requestAdapter()).requestDevice();
window.module = device.createShaderModule({ code: await (await fetch("all.wgsl")).text() });
window.compute = (await import("./compute.js")).compute;
return (await module.getCompilationInfo()).messages.map((note) => `${note.lineNum}: ${note.message}`);
"""


@nl.activation
def extremes(x):
    return np.where(x < -1, -np.inf, np.where(x > 1, np.minimum(x * 1e38, LARGEST), np.where(x == 0, np.nan, -LARGEST)))


def shader_caller(page):
    def call(name, *arrays, **options):
        encoded = json.dumps([base64.b64encode(x.tobytes()).decode() for x in arrays])
        reply = page.evaluate(f"""
            const inputs = {encoded}.map((text) => new Uint32Array(Uint8Array.fromBase64(text).buffer));
            const values = await compute(device, module, "nl_{name}_main", inputs, {json.dumps(options)});
            return new Uint8Array(values.buffer).toBase64();
        """)
        return np.frombuffer(base64.b64decode(reply), np.float32)

    return call


def check_the_drawing(page):
    assert page.evaluate(WAIT_FOR_PAGE).startswith("Computed by the exported shaders")
    curves = page.evaluate(
        'return [...document.querySelectorAll(".value[points]")].map((c) => c.getAttribute("points"))'
    )
    for name, points in zip(SHOWN, curves, strict=True):
        across, down = np.array([point.split(",") for point in points.split()], float).T
        np.testing.assert_allclose(3.5 - down / 40, nl.get(name)(across / 40 - 4), atol=1e-5)


def check_rows(call, name):
    f, random = cases.ROWS[name], np.random.default_rng(0)
    for x in cases.rows_to_try("float32", lengths=(1, 257)):
        wide, cols = x.astype(float), x.shape[1]
        mask = random.random(cols) < 0.7
        forms = ("", {}, []), ("_masked", {"where": mask}, [mask.astype(np.uint32)])
        for suffix, options, masks in forms[: 1 + (name in cases.ON_LOGITS)]:
            want = f(wide, **options)
            shaders.check_rows(name, call(name + suffix, x, *masks, cols=cols, outputs=want.size), want.ravel())
            if x.size < 1000:
                dy = random.uniform(-1, 1, want.shape).astype(np.float32)
                got = call(f"{name}{suffix}_vjp", dy, x, *masks, cols=cols, outputs=x.size)
                cases.assert_close(got, f.vjp(dy.astype(float), wide, **options).ravel(), 1e-5, 1e-5)


@pytest.mark.slow
def test_example_and_every_shader(tmp_path):
    """One test, since starting the browser is much of the cost."""
    shutil.copytree(EXAMPLES / "browser", tmp_path, dirs_exist_ok=True)
    (tmp_path / "activations.wgsl").write_text(nl.export(SHOWN, "wgsl", shader=True))
    (tmp_path / "all.wgsl").write_text(nl.export({**cases.ALL, "extremes": extremes}, "wgsl", shader=True))
    with open_page(tmp_path) as page:
        check_the_drawing(page)
        (tmp_path / "page.png").write_bytes(page.screenshot())
        assert page.evaluate(LOAD) == []
        call, x = shader_caller(page), shaders.inputs(12_000)
        for order, suffix in enumerate(("", "_derivative")):
            errors = {
                name: shaders.check(name, f, x, call(name + suffix, x), order)
                for name, f in cases.ELEMENTWISE.items()
                if name in cases.BUILT_INS and (name != "step" or not order)
            }
            print(f"order {order}: {max(errors.values()):.1f} ULP, in {max(errors, key=errors.get)}")
        gate, up = np.random.default_rng(0).uniform(-9, 9, (2, 1003)).astype(np.float32)
        for name, f in cases.GATED.items():
            cases.assert_close(call(name, gate, up), f(gate.astype(float), up.astype(float)), 1e-4)
        cases.check_own_formula(call, "float32")
        np.testing.assert_array_equal(call("extremes", np.float32([-2, 9, 0, 1])), [-np.inf, LARGEST, np.nan, -LARGEST])
        for name in cases.ROWS:
            check_rows(call, name)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_c_holds_its_bounds_in_webassembly_with_vectors(tmp_path, dtype):
    names = write_kernels(tmp_path, cases.FEW, dtype)
    linking = ["-nostdlib", "-Wl,--no-entry", *(f"-Wl,--export=kernel{index}" for index in range(len(names)))]
    target = ["--target=wasm32-freestanding", "-msimd128", "-O2", "-g0"]
    run(*ZIG, "cc", *target, *STRICT, *linking, "kernels.c", "-o", "kernels.wasm", cwd=tmp_path)
    with open_page(tmp_path) as page:
        encoded = base64.b64encode((tmp_path / "kernels.wasm").read_bytes()).decode()

        def call(name, *inputs, out=None, shape=None, in_place=None):
            out = np.zeros_like(inputs[0]) if out is None else out
            rows, cols = shape or np.atleast_2d(inputs[0]).shape
            operands = json.dumps([base64.b64encode(x.tobytes()).decode() for x in (*inputs, out)])
            reply = page.evaluate(f"""
                const {{ exports }} = (await WebAssembly.instantiate(Uint8Array.fromBase64("{encoded}"))).instance;
                const table = exports.memory.grow(256) * 65536, memory = new Uint8Array(exports.memory.buffer);
                let start, stop = table + 64;
                {operands}.map((text) => Uint8Array.fromBase64(text)).forEach((bytes, index) => {{
                    [start, stop] = [stop, stop + bytes.length];
                    memory.set(bytes, start);
                    new Uint32Array(memory.buffer, table)[index] = start;
                }});
                exports.kernel{names.index(name)}(table, 0, 0, {rows}, {cols});
                return memory.slice(start, stop).toBase64();
            """)
            return np.frombuffer(base64.b64decode(reply), out.dtype).reshape(out.shape)

        cases.check(call, cases.FEW, dtype)


def test_shaders_with_arguments_are_valid(tmp_path):
    """Chromium checks that every barrier is reached uniformly, which wgpu does not."""
    functions = ["layer_norm", "prelu", "sample", nl.swiglu.packed, nl.cross_entropy.bind(reduction="sum")]
    arguments = {"weight": "column", "eps": "scalar", "slope": "row", "temperature": "row", "top_k": "row"}
    shutil.copy(EXAMPLES / "browser" / "compute.js", tmp_path)
    (tmp_path / "index.html").write_text("<p id=status>Loaded</p>")
    (tmp_path / "all.wgsl").write_text(nl.export(functions, "wgsl", shader=True, arguments=arguments))
    with open_page(tmp_path) as page:
        page.evaluate(WAIT_FOR_PAGE)
        assert page.evaluate(LOAD) == []
