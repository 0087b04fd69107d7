import multiprocessing
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import nonlin as nl
from nonlin import accuracy

DTYPES = {"float64": np.float64, "float32": np.float32, "float16": np.float16, "bfloat16": ml_dtypes.bfloat16}

NOT_MEASURABLE = {"cross_entropy", "binary_cross_entropy", "kl_divergence", "js_divergence", "sample"}  # by one input


def to_torch(x, device="cpu"):
    with np.errstate(invalid="ignore"):
        return torch.from_numpy(x.astype(np.float64)).to(device, getattr(torch, x.dtype.name))


def to_numpy(x):
    return x.detach().cpu().double().numpy()


def same(got, want):
    assert_close(got, want, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("name", ["gelu", "silu", "relu", "softplus"])
def test_values_and_gradients_keep_their_bounds(name, dtype, device):
    f, x = nl.get(name), accuracy.samples(dtype, 2000)
    tensor = to_torch(x, device).requires_grad_()
    y = f(tensor)
    y.backward(torch.ones_like(y))
    assert y.dtype == tensor.dtype and y.device == tensor.device
    assert accuracy.measure(f, x, got=to_numpy(y)).passes
    assert accuracy.measure(f, x, order=1, got=to_numpy(tensor.grad)).passes


@pytest.mark.parametrize("dtype", DTYPES)
def test_cpu_tensors_get_the_bits_of_numpy_arrays(dtype):
    gate, up = np.random.default_rng(0).standard_normal((2, 3, 100)).astype(DTYPES[dtype])
    same(nl.swiglu(to_torch(gate), to_torch(up)), to_torch(nl.swiglu(gate, up)))
    same(nl.softmax(to_torch(gate)), to_torch(nl.softmax(gate)))


def test_memory_format_is_kept(device):
    x = torch.randn(2, 3, 4, 5, device=device)
    for view in (x.contiguous(memory_format=torch.channels_last), x.permute(3, 1, 0, 2), x[..., ::2].mT):
        for f in (nl.gelu, nl.softmax, lambda x: nl.prelu(x, torch.ones(1, device=device))):
            assert f(view).stride() == torch.relu(view).stride()


@settings(max_examples=40)
@given(data=st.data())
def test_any_layout_gives_the_result_of_a_contiguous_copy(data, device):
    shape = data.draw(st.lists(st.integers(0, 5), min_size=1, max_size=3))
    order = data.draw(st.permutations(range(len(shape))))

    def view():
        steps = [data.draw(st.sampled_from([0, 1, 1, 2])) for _ in shape]
        x = torch.randn([size * step if step else 1 for size, step in zip(shape, steps, strict=True)], device=device)
        return x[tuple(slice(None, None, step or 1) for step in steps)].expand(shape).permute(order)

    x, up, dy = view().requires_grad_(), view(), view()
    axes = tuple(data.draw(st.sets(st.integers(0, len(shape) - 1), min_size=1)))
    same(nl.reglu(x, up), F.relu(x) * up)
    same(torch.autograd.grad(nl.reglu(x, up), x, dy)[0], (x > 0) * up * dy)
    assert_close(nl.logsumexp(x, axes), torch.logsumexp(x, axes))


def test_result_dtypes(device):
    half = torch.ones(3, dtype=torch.float16, device=device)
    assert nl.swiglu(half, 2.0).dtype == nl.swiglu(half, torch.tensor(2.0).double()).dtype == torch.float16
    assert nl.prelu(half, np.ones(3)).dtype == nl.softmax(half, bias=half.double()).dtype == torch.float16
    assert nl.swiglu(half, half.bfloat16()).dtype == nl.swiglu(half, [1, 2, 3]).dtype == torch.float32
    integers = torch.arange(3, device=device)
    assert_close(nl.sigmoid(integers), integers.sigmoid())
    assert_close(nl.sigmoid(integers > 0), (integers > 0).sigmoid())
    torch.set_default_dtype(torch.float64)
    try:
        assert nl.sigmoid(integers).dtype == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


def test_parameters_from_the_host(device):
    x = torch.randn(4, 3, device=device)
    for slope in (0.5, np.float32(0.5), [0.5] * 3, np.full(3, 0.5, ">f4")[::-1], torch.tensor(0.5)):
        same(nl.leaky_relu(x, slope), F.leaky_relu(x, 0.5))
    same(nl.hard_tanh.bind(low=0, high=2)(x), x.clamp(0, 2))
    for mask in (True, torch.tensor(True), [True] * 3):
        assert_close(nl.softmax(x, where=mask), x.softmax(-1))


def test_unusual_tensors(device):
    x = torch.randn(6, device=device)
    same(nl.relu(torch._neg_view(x)), F.relu(-x))
    same(nl.sigmoid(torch._efficientzerotensor(3, device=device)), torch.full((3,), 0.5, device=device))
    same(nl.softmax(x[0]), torch.ones((), device=device))
    assert nl.log_softmax(x.new_empty(10, 0)).shape == (10, 0)
    assert nl.logsumexp(x.new_empty(2, 0)).tolist() == [-np.inf] * 2

    class Marked(torch.Tensor):
        pass

    assert type(nl.gelu(x.as_subclass(Marked))) is Marked
    assert type(nl.gelu(torch.nn.Parameter(x))) is torch.Tensor


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("layout", [torch.jagged, torch.strided])
def test_nested_tensors(layout, device):
    x = torch.nested.nested_tensor([torch.randn(2, 3), torch.randn(4, 3)], layout=layout, device=device)
    assert_close((nl.swiglu(x, x) + x).unbind(), (F.silu(x) * x + x).unbind())


def test_rows_of_jagged_tensors(device):
    parts = [torch.randn(rows, 3, device=device, requires_grad=True) for rows in (2, 4)]
    x, weight = torch.nested.as_nested_tensor(parts, layout=torch.jagged), torch.randn(3, device=device)
    for ours, theirs in (
        (nl.rms_norm(x, weight), lambda part: F.rms_norm(part, (3,), weight, 1e-6)),
        (nl.softmax(x, dim=-1), lambda part: part.softmax(-1)),
        (nl.log_softmax(x, dim=1), lambda part: part.log_softmax(0)),
        (nl.logsumexp(x, dim=-1, keepdim=True), lambda part: part.logsumexp(-1, keepdim=True)),
        (nl.logsumexp(x, dim=-1), lambda part: part.logsumexp(-1)),
        (nl.logsumexp(x, dim=1), lambda part: part.logsumexp(0)),
    ):
        got, want = (torch.cat(list(each)) for each in (ours.unbind(), map(theirs, parts)))
        assert_close(got, want)
        assert_close(*(torch.autograd.grad(y.square().sum(), parts, retain_graph=True) for y in (got, want)))
    assert (nl.softmax(x) + x).shape == x.shape
    with pytest.raises(ValueError, match="across the entries"):
        nl.softmax(x, dim=0)


def test_meta_tensors():
    x = torch.empty(2**20, 2**20, device="meta", dtype=torch.bfloat16, requires_grad=True)
    y = nl.logsumexp(nl.swiglu(x, x), 0)
    y.sum().backward()
    assert (y.shape, y.dtype, y.is_meta, x.grad.shape) == ((2**20,), torch.bfloat16, True, x.shape)


def test_the_other_methods(device):
    x, up, dy = torch.randn(3, 2, 4, dtype=torch.float64, device=device)
    assert_close(nl.softmax.jacobian(x), torch.func.vmap(torch.func.jacrev(lambda x: x.softmax(-1)))(x))
    assert_close(nl.gelu.jvp(dy, x), torch.func.jvp(F.gelu, (x,), (dy,))[1])
    assert_close(nl.swiglu.vjp(dy, x, up[0]), torch.func.vjp(lambda a, b: F.silu(a) * b, x, up[0])[1](dy))
    assert_close(nl.logsumexp.vjp(dy[:, 0], x), x.softmax(-1) * dy[:, :1])
    assert_close(nl.leaky_relu.vjp(dy, x, wrt="slope"), (dy * x.clamp(max=0)).sum())
    assert_close(nl.glu.packed.vjp(dy[:, :2], x, layout="gate_last"), torch.func.vjp(F.glu, x)[1](dy[:, :2])[0])
    assert_close(nl.gated_mlp(x, up, dy, up.T), (F.silu(x @ up.T) * (x @ dy.T)) @ up)


def test_out(device):
    x = torch.randn(40, 40, device=device)
    want = nl.gelu(x)
    for pick in (lambda y: y, lambda y: y.T):
        out = pick(y := x.clone())
        assert nl.gelu(y, out=out) is out
        same(out, want)
    line = x.flatten().clone()
    nl.gelu(line[:-1], out=line[1:])
    same(line[1:], want.flatten()[:-1])
    assert_close(nl.logsumexp(x, 0, out=x.new_empty(40, 2)[:, 0]), x.logsumexp(0))


def test_a_bad_out_is_left_unwritten(device):
    x, store = torch.ones(3, 3, device=device), torch.zeros(9, device=device)
    for out, error, message in [
        (store[:3].expand(3, 3), ValueError, "overlaps itself"),
        (store.as_strided((3, 3), (1, 1)), ValueError, "overlaps itself"),
        (store, ValueError, "shape"),
        (store.view(3, 3).view(torch.int32), TypeError, "dtype"),
        (x.to("meta"), ValueError, "meta"),
        (np.zeros((3, 3)), TypeError, "must be a tensor"),
    ]:
        with pytest.raises(error, match=message):
            nl.relu(x, out=out)
    assert not store.any()


def test_bad_input(device):
    x = torch.ones(3, device=device)
    for call, error, message in [
        (lambda: nl.gelu(x.cfloat()), TypeError, "real numbers"),
        (lambda: nl.gelu(x.to_sparse()), TypeError, "dense"),
        (lambda: nl.swiglu(x), TypeError, "missing up"),
        (lambda: nl.swiglu(x, x[:2]), ValueError, "broadcast"),
        (lambda: nl.swiglu(x, x.to("meta")), RuntimeError, "one device"),
        (lambda: nl.softmax(x, where=x), TypeError, "boolean"),
        (lambda: nl.softmax(x, 1), ValueError, "out of bounds"),
        (lambda: nl.celu(x, 0.0), ValueError, "alpha != 0"),
        (lambda: nl.gelu.vjp(x.expand(2, 3), x), ValueError, "dy has shape"),
    ]:
        with pytest.raises(error, match=message):
            call()


@pytest.mark.parametrize("name", sorted(set(nl.names()) - NOT_MEASURABLE))
def test_plain_operations_serve_other_devices(name, by_operations):
    f, x = nl.get(name), accuracy.samples("float32", 300)
    f = f.bind(slope=0.25) if name == "prelu" else f
    x = np.linspace(-30, 9, 600, dtype=np.float32).reshape(6, 100) if isinstance(f, nl.RowActivation) else x
    inputs = [x, np.full_like(x, 0.5)][: len(f.inputs)]
    got, rows = to_numpy(f(*map(to_torch, inputs))), isinstance(f, nl.RowActivation)
    assert (accuracy.measure_rows(f, x, got=got) if rows else accuracy.measure(f, *inputs, got=got)).passes


def test_many_threads_at_once():
    torch.set_num_threads(2)
    x = torch.randn(8, 100_000)
    with ThreadPoolExecutor(4) as pool:
        same(torch.stack(list(pool.map(nl.mish, x))), nl.mish(x))


@pytest.mark.linux
def test_large_calls_use_as_many_threads_as_torch_and_no_pool_of_their_own():
    script = """
import os, torch, nonlin as nl
torch.set_num_threads(1)
x = torch.randn(1 << 21)
count = lambda: len(os.listdir("/proc/self/task"))
before, alone = count(), nl.gelu(x)
assert count() == before
torch.set_num_threads(3)
before, together = count(), nl.gelu(x)
assert count() == before + 2 and torch.equal(alone, together)
x.exp()
assert count() == before + 2
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


def _collate(rows):
    return nl.gelu(torch.stack(rows))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:os.fork", "ignore:This DataLoader")
def test_forked_workers_after_a_threaded_call():
    torch.set_num_threads(2)
    x = torch.randn(4, 200_000)
    want = nl.gelu(x)
    loader = torch.utils.data.DataLoader(
        x, batch_size=2, num_workers=2, collate_fn=_collate, multiprocessing_context="fork", timeout=60
    )
    same(torch.cat(list(loader)), want)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: np.testing.assert_array_equal(nl.gelu(x).numpy(), want.numpy()), daemon=True
    )
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_a_repeated_call_notices_every_change(device):
    x = torch.randn(4, 4, device=device)
    for other in (x.T, x[:2], x.double(), torch._neg_view(x), x.clone().requires_grad_(), x.to("meta")):
        for _ in range(3):
            nl.leaky_relu(x, 0.5)
        got, want = nl.leaky_relu(other, 0.25), F.leaky_relu(other, 0.25)
        same(got, want)
        assert got.requires_grad == want.requires_grad
    for value in (0.0, 0.0, -0.0):
        assert nl.threshold(x, 100, value).signbit().all() == np.signbit(value)
    for _ in range(3):
        nl.relu(x)
    same(torch.func.vmap(lambda row: nl.relu(x) + row)(x)[0], x.relu() + x[0])
    same(make_fx(lambda x: nl.relu(x))(x)(-x), (-x).relu())
    x.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="no memory"):
        nl.relu(x)


USES_OF_A_VIEW = {
    "input": nl.gelu,
    "rows": nl.softmax,
    "parameter": lambda view: nl.celu(torch.ones_like(view), view),
    "bound parameter": lambda view: nl.celu.bind(alpha=view)(torch.ones_like(view)),
    "out": lambda view: nl.gelu(torch.ones_like(view), out=view),
    "in place": lambda view: nl.gelu(view, out=view),
    "cotangent": lambda view: nl.gelu(torch.ones_like(view, requires_grad=True)).backward(view),
    "packed": lambda view: nl.swiglu.packed(view, layout="gate_first"),
    "loss": lambda view: nl.cross_entropy(view, torch.zeros(5, dtype=torch.int64, device=view.device)),
    "weight": lambda view: nl.gated_mlp(torch.ones_like(view), view, view, torch.ones(3, 5, device=view.device)),
    "vmap": torch.func.vmap(nl.gelu),
    "operator": lambda view: make_fx(lambda x: nl.gelu(x))(torch.ones_like(view))(view),
}


@pytest.mark.parametrize("bytes_left", [0, 10 * 8 * 4 - 1])
@pytest.mark.parametrize("use", USES_OF_A_VIEW)
def test_a_view_beyond_its_storage_is_refused(use, bytes_left, device):
    view = torch.rand(10, 8, device=device).add(1)[5:]
    for _ in range(3):  # so that the fast path knows the call
        USES_OF_A_VIEW[use](view)
    view.untyped_storage().resize_(bytes_left)
    with pytest.raises(RuntimeError, match=r"no memory|out of bounds for storage"):
        USES_OF_A_VIEW[use](view)


@pytest.mark.parametrize("call", [nl.gelu, nl.softmax, torch.func.vmap(nl.gelu)])
def test_a_backward_pass_refuses_an_input_that_was_freed(call, device):
    view = torch.randn(10, 8, device=device)[5:].requires_grad_()
    for _ in range(3):
        call(view).backward(torch.ones_like(view))
    y = call(view)
    view.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="no memory"):
        y.backward(torch.ones_like(y))


def test_the_profiler_sees_every_call(device):
    x = torch.randn(4, 8, device=device, requires_grad=True)

    def step():
        nl.softmax(nl.gelu(x)).sum().backward()
        nl.swiglu.packed(x, layout="gate_first")
        nl.relu(y := x.detach().clone(), out=y)

    for _ in range(3):
        step()
    with torch.profiler.profile() as profile:
        for _ in range(5):
            step()
    counts = {event.key: event.count for event in profile.key_averages() if event.key.startswith("nonlin::")}
    assert counts == {f"nonlin::{name}": 5 for name in ("gelu", "gelu_vjp", "softmax", "softmax_vjp", "swiglu", "relu")}
