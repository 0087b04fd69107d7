import re
import subprocess
import sys
from pathlib import Path

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.special
from distributed import Client, LocalCluster

import nonlin as nl

pytestmark = pytest.mark.slow
X = np.random.default_rng(0).normal(0, 3, (8, 1000))


@pytest.fixture(scope="module")
def client():
    # Dask itself sets OMP_NUM_THREADS=1 in most workers. Ours must keep to one thread even where it does not.
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "env": {"NONLIN_NUM_THREADS": "4"}}
    with LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster, Client(cluster) as client:
        yield client


def test_worker_processes(client):
    snake = nl.activation(lambda x, a=2.0: x + np.sin(a * x) ** 2 / a)  # no worker can import this
    x = da.from_array(X, (4, 250))
    pairs = [
        (snake(x), X + np.sin(2 * X) ** 2 / 2),
        (snake.derivative(x), 1 + np.sin(4 * X)),
        (nl.log_softmax(x), scipy.special.log_softmax(X, -1)),
        (nl.logsumexp(x), scipy.special.logsumexp(X, -1)),
        (nl.logsumexp(x, None), scipy.special.logsumexp(X)),
        (nl.softmax.vjp(x, x), nl.softmax.vjp(X, X)),
        (nl.hardmax(x), np.eye(1000)[X.argmax(-1)]),
        (nl.sparsemax(nl.rms_norm(x)), nl.sparsemax(nl.rms_norm(X))),
    ]
    for got, want in dask.compute(*pairs):
        np.testing.assert_allclose(got, want, rtol=1e-12, atol=1e-14)


def test_a_worker_compiles_once_and_starts_no_threads(client):
    def state():
        from nonlin.runtime.cpu import jit, threads

        return len(jit._engines), threads.pool[threads.STARTED], threads.get_num_threads()

    def work(chunks):
        nl.mish(da.ones(chunks << 20, chunks=1 << 20)).sum().compute()
        return client.run(state)

    before, after = work(16), work(24)
    assert after == before
    assert {(started, limit) for _, started, limit in after.values()} == {(0, 4)}
    client.run(lambda: nl.mish(np.ones(1 << 20)).sum())  # the same size, outside Dask, is shared
    assert all(started > 0 for _, started, _ in client.run(state).values())


def test_an_array_on_disk_larger_than_the_clusters_memory():
    example = Path(__file__).parents[2] / "examples" / "dask_on_disk.py"
    command = [sys.executable, example, "--array-mib=1024", "--worker-mib=320"]
    printed = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    assert re.search(r"1024 MiB, 1.6 times .*Every row sums to 1", printed, re.DOTALL)
