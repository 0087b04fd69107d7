"""Make probes of PyTorch's internals fail, and check the results. Each argument names a case, run in its own process.

Some probes run when the front end is imported, so each case forks from a process that has not imported it yet.
"""

import ctypes
import io
import os
import sys
import traceback
import warnings
from contextlib import ExitStack, contextmanager
from unittest import mock

import pytest
import torch
import torch._inductor.compile_fx
import torch.nested._internal.nested_tensor as nested_tensor
import torch.nn.functional as F
from torch import func
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import nonlin as nl


@contextmanager
def without(owner, name):
    """PyTorch needs the name itself, so it is gone only while the probes run."""
    value = vars(owner)[name]
    delattr(owner, name)
    try:
        yield
    finally:
        setattr(owner, name, value)


def dlpack_table(major_version):
    """A table whose functions are all null."""
    table = (ctypes.c_uint32 * 16)(major_version)
    signature = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)
    capsule = signature(("PyCapsule_New", ctypes.pythonapi))(table, b"dlpack_exchange_api", None)
    return mock.patch.multiple(torch.Tensor, __dlpack_c_exchange_api__=capsule, kept_table=table, create=True)


def real_dlpack_table_of_version_2():
    open_capsule = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    address = open_capsule(("PyCapsule_GetPointer", ctypes.pythonapi))(
        torch.Tensor.__dlpack_c_exchange_api__, b"dlpack_exchange_api"
    )
    patch = dlpack_table(2)
    table = next(each.new for each in (patch, *patch.additional_patchers) if each.attribute == "kept_table")
    ctypes.memmove(ctypes.addressof(table) + 8, address + 8, 48)
    return patch


guards = torch._C._dynamo.guards
# For each case, what makes it fail. The first word of its name is the probe.
CASES = {
    "forward_mode_level": lambda: without(forward_ad, "_current_level"),
    "_functorch_test": lambda: without(torch._C, "_are_functorch_transforms_active"),
    "dispatch_mode_counter": lambda: without(torch._C, "_len_torch_dispatch_stack"),
    "_pre_dispatch_test": lambda: without(torch._C, "_dispatch_tls_is_dispatch_key_included"),
    "profiler_flag": lambda: without(torch.autograd.profiler, "_is_profiler_enabled"),
    "_tracing_state_accessors": lambda: without(torch._C, "_set_tracing_state"),
    "_mode_switches": lambda: without(torch.utils._python_dispatch, "_disable_current_modes"),
    "_forward_grad_test": lambda: without(torch._C, "_is_fwd_grad_enabled"),
    "_builtin_apply": lambda: mock.patch.object(torch.autograd.function._SingleLevelFunction, "apply", lambda: None),
    "autograd_key": lambda: without(torch._C, "_after_autograd_keyset"),
    "legacy_vmap": lambda: without(torch, "_add_batch_dim"),
    "views": lambda: without(torch._C._autograd, "_get_creation_meta"),
    "checkpointing": lambda: without(torch.utils.checkpoint, "_CheckpointFrame"),
    "_hook_tables": lambda: without(torch.nn.modules.module, "_global_forward_hooks"),
    "_child_table": lambda: mock.patch.object(torch.nn.Module, "add_module"),
    "_jagged_attributes": lambda: without(nested_tensor.NestedTensor, "_maybe_min_seqlen"),
    "openmp_functions": lambda: mock.patch.object(torch._C, "__file__", "libm.so.6"),
    "allocators": lambda: mock.patch.object(guards, "_empty_strided_cpu", lambda shape, *_: torch.empty(shape)),
    "dlpack_describer null": lambda: dlpack_table(1),
    "dlpack_describer version": real_dlpack_table_of_version_2,
    "storage_offsets": lambda: mock.patch.object(torch.UntypedStorage, "nbytes", lambda storage: 123456789),
    "guard_maker": lambda: mock.patch.object(guards, "TensorGuards", lambda *_, **__: mock.Mock(check=lambda x: True)),
    "functionalization_mode": lambda: without(torch._subclasses.functional_tensor, "FunctionalTensorMode"),
    "cacheable_functions": lambda: without(torch._dynamo.trace_rules, "torch_non_c_binding_in_graph_functions"),
    "inductor": lambda: without(torch._inductor.fx_passes.joint_graph, "pass_patterns"),
}


def ours(x, w):
    y = nl.softmax(nl.swiglu.packed(torch.cat([x, x * w], -1), layout="gate_first")) + nl.prelu(x, w)
    nl.silu(view := y[1:], out=view)
    return y


def theirs(x, w):
    y = (F.silu(x) * (x * w)).softmax(-1) + torch.where(x > 0, x, w * x)
    return torch.cat([y[:1], F.silu(y[1:])])


class Model(torch.nn.Module):
    def forward(self, x, w):
        return nl.softmax(nl.prelu(x, w))


def with_gradients(call, *inputs):
    y = call(*inputs)
    return y, *torch.autograd.grad(y.square().sum(), inputs)


def check_eager_calls(x, w):
    for _ in range(3):
        assert_close(with_gradients(ours, x, w), with_gradients(theirs, x, w))
    assert_close(with_gradients(make_fx(Model())(x * 2, w), x, w), with_gradients(Model(), x, w))
    parts = torch.nested.nested_tensor([x[:1].detach(), x[1:].detach()], layout=torch.jagged)
    assert_close(nl.silu(parts).values(), F.silu(x))
    with torch.profiler.profile() as profile:
        nl.silu(x)
    assert "nonlin::silu" in [event.name for event in profile.events()]
    freed = x.detach().clone()[1:]
    for _ in range(3):
        nl.silu(freed)
    freed.untyped_storage().resize_(4)
    try:
        nl.silu(freed)
    except RuntimeError:
        return
    raise AssertionError("freed storage was read")


def check_transforms(x, w):
    for transform in (
        lambda f: func.vmap(func.grad(lambda row: f(row).sum())),
        lambda f: lambda x: func.jvp(f, (x,), (x,)),
        lambda f: lambda x: func.jacfwd(func.jacfwd(f))(x[0]),
    ):
        assert_close(transform(nl.silu)(x), transform(F.silu)(x))
    with forward_ad.dual_level():
        assert_close(*(forward_ad.unpack_dual(f(forward_ad.make_dual(x, x))).tangent for f in (nl.silu, F.silu)))


def check_forward_mode_on_a_stored_graph(x, w, *, is_supported):
    """A stored graph calls the operator itself. It must give the right tangent or raise, and never drop one."""
    x, w = x.detach(), w.detach()
    stored = torch.export.export(Model(), (x, w)).module()

    def by_dual_tensor(model):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(model(x, forward_ad.make_dual(w, w))).tangent

    def by_outer_level(model):
        def inner(w):
            return func.jvp(lambda factor: factor * model(x, w), (x,), (x,))[1]

        return func.jvp(inner, (w,), (w,))[1]

    for tangent in (
        by_dual_tensor,
        by_outer_level,
        lambda model: func.jvp(model, (x, w), (x, w))[1],
        lambda model: func.jacfwd(model)(x, w),
        lambda model: func.jvp(func.vmap(model, (None, 0)), (x, w[None]), (x, w[None]))[1],
    ):
        want = tangent(Model())
        if is_supported:
            assert_close(tangent(stored), want)
        else:
            with pytest.raises(NotImplementedError, match="forward mode"):
                tangent(stored)
    with forward_ad.dual_level():
        assert_close(stored(x, w), Model()(x, w))


def check_modules(x, w):
    import nonlin.torch

    layer = nonlin.torch.GatedMLP(8, 4, recompute=True)
    model = torch.nn.Sequential(layer, torch.nn.SiLU())
    want = with_gradients(lambda x: F.silu(layer.down_proj(F.silu(layer.gate_proj(x)) * layer.up_proj(x))), x)
    nonlin.torch.patch(model)
    assert_close(with_gradients(model, x), want)
    assert_close(with_gradients(lambda x: torch.utils.checkpoint.checkpoint(model, x, use_reentrant=False), x), want)


def check_compilers(x, w):
    def run_the_graph(module, *args, **options):
        module.recompile()
        return torch._functorch.aot_autograd.make_boxed_func(module.forward)

    @torch._functorch.config.patch(enable_autograd_cache=False)
    def inductor_without_cpp(module, inputs):
        return torch._inductor.compile_fx.compile_fx(module, inputs, inner_compile=run_the_graph)

    want = with_gradients(Model(), x, w)
    assert_close(with_gradients(torch.compile(Model(), backend=inductor_without_cpp, fullgraph=True), x, w), want)
    assert_close(with_gradients(torch.export.export(Model(), (x, w)).module(), x, w), want)
    if hasattr(torch.jit, "trace"):
        assert_close(with_gradients(torch.jit.trace(Model(), (x, w)), x, w), want)


def check_onnx(x, w):
    from onnx.reference import ReferenceEvaluator

    torch.onnx.export(Model().eval(), (x, w), verbose=False).save(file := io.BytesIO())
    (y,) = ReferenceEvaluator(file.getvalue()).run(None, {"x": x.detach().numpy(), "w": w.detach().numpy()})
    assert_close(torch.from_numpy(y), Model()(x, w))


def run_case(case):
    names = [name for name in CASES if name != "dlpack_describer version"] if case == "all" else [case]
    with ExitStack() as stack:
        for name in names:
            stack.enter_context(CASES[name]())
        from nonlin.frontends.pytorch import internals

        assert [name for name in names if getattr(internals, name.split()[0])() is not None] == []
    inputs = torch.randn(3, 8, requires_grad=True), torch.rand(8, requires_grad=True)
    for check in (check_eager_calls, check_transforms, check_modules):
        check(*inputs)
    if case in ("all", "autograd_key", "_functorch_test", "inductor", "cacheable_functions", "functionalization_mode"):
        check_compilers(*inputs)
        check_forward_mode_on_a_stored_graph(*inputs, is_supported=internals.autograd_key() is not None)
    if case == "functionalization_mode":
        check_onnx(*inputs)


def main(cases):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    func.jvp(F.silu, (torch.ones(1),), (torch.ones(1),))  # loads what every case needs, once
    assert "nonlin.frontends.pytorch" not in sys.modules
    failed = []
    for case in cases:
        if not (child := os.fork()):
            try:
                run_case(case)
                os._exit(0)
            except BaseException:
                traceback.print_exc()
                os._exit(1)
        if os.waitpid(child, 0)[1]:
            failed.append(case)
    return f"failed: {failed}" if failed else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
