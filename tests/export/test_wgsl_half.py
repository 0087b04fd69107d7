"""WGSL in f16, on a device with that feature."""

import numpy as np
import pytest
import wgpu
from export import cases

import nonlin as nl
from nonlin import accuracy

FUNCTIONS = {name: cases.ALL[name] for name in ("gelu", "tanh", "exponential", "swiglu", "softmax", "logsumexp")}
EVERY_HALF = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
CALLER = """
@group(0) @binding(0) var<storage, read> given: array<f16>;
@group(0) @binding(1) var<storage, read_write> result: array<f16>;
@compute @workgroup_size(64) fn nl_caller_main(@builtin(global_invocation_id) id: vec3<u32>) {
    result[id.x] = nl_swiglu(given[id.x], nl_gelu_derivative(8.0h) * 2.0h);
}
"""


@pytest.fixture(scope="module")
def call():
    device = wgpu.gpu.request_adapter_sync().request_device_sync(required_features=["shader-f16"])
    module = device.create_shader_module(code=nl.export(FUNCTIONS, "wgsl", dtype="float16", shader=True) + CALLER)

    def run(name, *arrays, cols=None, outputs=None):
        buffers = [device.create_buffer_with_data(data=x, usage="STORAGE") for x in arrays]
        buffers.append(result := device.create_buffer(size=2 * (outputs or arrays[0].size), usage="STORAGE|COPY_SRC"))
        if cols:
            buffers.append(device.create_buffer_with_data(data=np.uint32([cols]), usage="UNIFORM"))
        stage = {"module": module, "entry_point": f"nl_{name}_main"}
        pipeline = device.create_compute_pipeline(layout="auto", compute=stage)
        entries = [{"binding": number, "resource": {"buffer": buffer}} for number, buffer in enumerate(buffers)]
        encoder = device.create_command_encoder()
        compute = encoder.begin_compute_pass()
        compute.set_pipeline(pipeline)
        compute.set_bind_group(0, device.create_bind_group(layout=pipeline.get_bind_group_layout(0), entries=entries))
        compute.dispatch_workgroups(-(-max(x.size for x in arrays) // (cols or 64)))
        compute.end()
        device.queue.submit([encoder.finish()])
        return np.frombuffer(device.queue.read_buffer(result), np.float16)

    return run


@pytest.mark.parametrize("name", ["gelu", "tanh", "exponential"])
def test_every_input_is_within_one_ulp(call, name):
    for order, suffix in enumerate(("", "_derivative")):
        worst = accuracy.measure(FUNCTIONS[name], EVERY_HALF, order=order, got=call(name + suffix, EVERY_HALF))
        assert worst.passes, worst


def test_functions_take_and_give_f16(call):
    assert accuracy.measure(nl.swiglu, EVERY_HALF, np.full(1 << 16, 2, "f2"), got=call("caller", EVERY_HALF)).passes


def test_rows_are_summed_in_f32(call):
    assert (call("softmax", np.zeros(4096, np.float16), cols=4096) == 2.0**-12).all()
    x, dy = np.random.default_rng(0).normal(0, 3, (2, 4, 301)).astype(np.float16)
    wide, mask = x.astype(float), x < 2
    masked = call("softmax_masked", x, mask.astype(np.uint32), cols=301)
    cases.assert_close(masked, nl.softmax(wide, where=mask).ravel(), 1e-3, 1e-7)
    cases.assert_close(call("logsumexp", x, cols=301, outputs=4), nl.logsumexp(wide), 1e-3)
    gradient = call("logsumexp_vjp", dy[:, 0].copy(), x, cols=301, outputs=x.size)
    cases.assert_close(gradient, nl.logsumexp.vjp(dy[:, 0].astype(float), wide).ravel(), 1e-3, 1e-7)
