"""Send an on-disk array, several times the memory of a Dask cluster, through gelu and a softmax that spans chunks.

It needs `distributed`, and twice the array's size in the temporary folder.
"""

import argparse
import resource
import sys
import tempfile
import time
from pathlib import Path

import dask.array as da
import numpy as np
from distributed import Client, LocalCluster

import nonlin as nl

WORKERS = 2
BLOCK = (16, 65_536)  # 4 MiB of float32
COLUMNS = 4 * BLOCK[1]  # so each row spans four chunks


def path_of(folder: Path, block_id: tuple[int, ...]) -> Path:
    return folder / "{}-{}.npy".format(*block_id)


def store(array: da.Array, folder: Path) -> None:
    """One file for each chunk."""

    def save(block: np.ndarray, block_id: tuple[int, ...]) -> np.ndarray:
        np.save(path_of(folder, block_id), block)
        return np.zeros((1, 1))

    folder.mkdir()
    array.map_blocks(save, chunks=(1, 1), meta=np.zeros((0, 0))).compute()


def load(folder: Path, like: da.Array) -> da.Array:
    def read(block_id: tuple[int, ...]) -> np.ndarray:
        return np.load(path_of(folder, block_id))

    return da.map_blocks(read, chunks=like.chunks, meta=np.zeros((0, 0), like.dtype))


def peak_memory() -> float:
    """Of this process, in MiB, on Linux or macOS."""
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    return int(line.split()[1]) / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--array-mib", type=int, default=4096)
    parser.add_argument("--worker-mib", type=int, default=384, help="the memory limit of each of the two workers")
    options = parser.parse_args()
    rows = options.array_mib * 2**20 // (4 * COLUMNS * BLOCK[0]) * BLOCK[0]
    limits = {"n_workers": WORKERS, "threads_per_worker": 1, "memory_limit": options.worker_mib * 2**20}
    with (
        tempfile.TemporaryDirectory() as folder,
        LocalCluster(host="127.0.0.1", dashboard_address="127.0.0.1:0", **limits) as cluster,
        Client(cluster) as client,
    ):
        source, target = Path(folder, "logits"), Path(folder, "probabilities")
        random = da.random.default_rng(0).random((rows, COLUMNS), chunks=BLOCK, dtype=np.float32)
        store(8 * random - 4, source)
        logits = load(source, like=random)

        start = time.perf_counter()
        store(nl.softmax(nl.gelu(logits)), target)
        seconds = time.perf_counter() - start

        probabilities = load(target, like=random)
        np.testing.assert_allclose(probabilities.sum(axis=1, dtype=np.float64).compute(), 1, rtol=1e-6)
        np.testing.assert_allclose(probabilities[-1].compute(), nl.softmax(nl.gelu(logits[-1].compute())), rtol=1e-6)
        ratio = logits.nbytes / (WORKERS * limits["memory_limit"])
        print(f"{logits.nbytes >> 20} MiB, {ratio:.1f} times the cluster's memory, went through in {seconds:.1f} s.")
        print(f"Every row sums to 1. No worker used more than {max(client.run(peak_memory).values()):.0f} MiB.")


if __name__ == "__main__":
    main()
