"""Make a call on tensors take one path or another."""

from contextlib import contextmanager

import pytest
import torch
from torch._inductor.compile_fx import compile_fx
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from nonlin.api.method import Method
from nonlin.frontends.pytorch import threads
from nonlin.frontends.pytorch.backward import BackwardPlan
from nonlin.frontends.pytorch.fast_path.table import Table
from nonlin.frontends.pytorch.launch import Launch


class Watching(TorchDispatchMode):
    """Under any mode, a call goes through the operator."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return operator(*args, **(kwargs or {}))


class NotReplayed(AssertionError):
    pass


@contextmanager
def only_the_fast_path():
    def refuse(*args, **options):
        raise NotReplayed

    with pytest.MonkeyPatch.context() as patch:
        for owner, name in ((Method, "evaluate"), (BackwardPlan, "_plain_gradients"), (Launch, "run")):
            patch.setattr(owner, name, refuse)
        yield


@contextmanager
def only_the_plain_path():
    """Entries are keyed by the function that counts threads, and none is recorded under this one."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(threads, "team_size", lambda count=threads.team_size: count())
        patch.setattr(Table, "record_call", lambda *args, **options: None)
        yield


def replayed(call, *args, **options):
    """The result of a fourth call, which must be a replay."""
    for _ in range(3):
        call(*args, **options)
    with only_the_fast_path():
        return call(*args, **options)


def same(got, want):
    assert_close(got, want, rtol=0, atol=0, equal_nan=True)


def interpreted(call, **options):
    """The call through all of Inductor but its code generator, and a list that gets the operators of each graph."""
    graphs = []

    def inner_compile(module, *args, **kwargs):
        graphs.append([node.target for node in module.graph.nodes if isinstance(node.target, torch._ops.OpOverload)])
        module.recompile()
        return torch._functorch.aot_autograd.make_boxed_func(module.forward)

    @torch._functorch.config.patch(enable_autograd_cache=False)
    def backend(module, inputs):
        return compile_fx(module, inputs, inner_compile=inner_compile)

    return torch.compile(call, backend=backend, fullgraph=True, **options), graphs
