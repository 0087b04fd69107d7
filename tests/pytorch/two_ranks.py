"""Run by test_distributed: it forks two gloo ranks, which meet through the file named on the command line."""

import multiprocessing
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from tiny_models import assert_alike, batch, loss_and_gradients, our_nodes, tiny, use_chunks_of_four_tokens
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import nonlin as nl
import nonlin.torch


def check(mesh, ours, theirs, shapes, places, result_place):
    whole = [torch.randn(shape, requires_grad=True) for shape in shapes]
    spread = [distribute_tensor(x.detach(), mesh, [p]).requires_grad_() for x, p in zip(whole, places, strict=True)]
    got, want = ours(*spread), theirs(*whole)
    assert got.placements == (result_place,)
    assert_close(got.full_tensor(), want)
    got.full_tensor().square().sum().backward()
    want.square().sum().backward()
    assert_close([x.grad.full_tensor() for x in spread], [x.grad for x in whole])


def check_data_parallel(rank, mesh, **options):
    """Each rank has half of the batch, and both halves count as many labels."""
    tokens = batch(shape=(4, 7))["input_ids"]
    _, *want = loss_and_gradients(tiny("llama"), input_ids=tokens, labels=tokens)

    def shard(model, *parts):
        for part in (*model.model.layers, *parts):
            fully_shard(part, mesh=mesh)
        return fully_shard(model, mesh=mesh)

    for wrap, is_fused in [
        (DistributedDataParallel, True),
        (shard, True),
        (lambda model: shard(model, model.lm_head), False),
    ]:
        for patch_first in (False, True):
            model = tiny("llama")
            patch_first and nonlin.torch.patch(model, **options)
            wrapped = wrap(model)
            patch_first or nonlin.torch.patch(wrapped, **options)
            output = wrapped(input_ids=tokens.chunk(2)[rank], labels=tokens.chunk(2)[rank])
            assert our_nodes(output.loss) >= 5 and (output.logits is None) == (is_fused and bool(options))
            output.loss.backward()
            gradients = [weight.grad for weight in model.parameters()]
            assert_alike([x.full_tensor() if isinstance(x, DTensor) else x for x in gradients], want)


def run(rank, meeting_place):
    dist.init_process_group("gloo", f"file://{meeting_place}", timedelta(seconds=60), world_size=2, rank=rank)
    torch.manual_seed(0)
    mesh = init_device_mesh("cpu", (2,))
    check(mesh, nl.gelu, F.gelu, [(5, 3)], [Shard(0)], Shard(0))
    check(mesh, nl.gelu, F.gelu, [(1, 3)], [Shard(0)], Replicate())
    check(mesh, nl.swiglu, lambda a, b: F.silu(a) * b, [(4, 6), (4, 6)], [Shard(1), Shard(0)], Shard(1))
    check(mesh, nl.prelu, F.prelu, [(5, 3), (3,)], [Shard(0), Replicate()], Shard(0))
    check(mesh, nl.softmax, lambda x: x.softmax(-1), [(4, 6)], [Shard(0)], Shard(0))
    check(mesh, nl.softmax, lambda x: x.softmax(-1), [(4, 6)], [Shard(1)], Replicate())
    check(mesh, lambda x: nl.logsumexp(x, 0), lambda x: x.logsumexp(0), [(4, 5)], [Shard(1)], Shard(0))
    check(mesh, lambda x: nl.glu.packed(x, layout="gate_last"), F.glu, [(4, 6)], [Shard(0)], Shard(0))
    check(mesh, lambda x: nl.silu(y := x * 2, out=y), lambda x: F.silu(x * 2), [(4, 6)], [Shard(1)], Shard(1))
    summands = DTensor.from_local(torch.tensor([3.0, -1.0]) * (1 if rank else -2), mesh, [Partial()])
    assert nl.relu(summands).full_tensor().tolist() == [0, 1]

    mlp, x = nonlin.torch.GatedMLP(4, 8), torch.randn(3, 4, requires_grad=True)
    want = mlp(x)
    columns = ColwiseParallel(use_local_output=False)
    parallelize_module(mlp, mesh, {"gate_proj": columns, "up_proj": columns, "down_proj": RowwiseParallel()})
    got = mlp(x)
    assert_close(got + 0, want)
    assert_close(torch.autograd.grad(got.sum(), x), torch.autograd.grad(want.sum(), x))
    check_data_parallel(rank, mesh)
    check_data_parallel(rank, mesh, fuse_loss=True, recompute=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    use_chunks_of_four_tokens(pytest.MonkeyPatch())
    tiny("llama")  # so that the ranks share the imports
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=run, args=(rank, sys.argv[1]), daemon=True) for rank in range(2)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(100)
    sys.exit(any(process.exitcode != 0 for process in ranks))
