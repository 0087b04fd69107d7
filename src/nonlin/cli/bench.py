"""`bench`: speed beside the other libraries that are installed."""

from collections.abc import Sequence
from typing import Any

from nonlin.api.base import Activation
from nonlin.api.binding import suggestion
from nonlin.bench.compare import OURS, compare, normal_case
from nonlin.bench.peers import PEERS, installed_peers
from nonlin.cli.lookup import label
from nonlin.cli.output import console, print_table, progress_bar
from nonlin.runtime.cpu.threads import get_num_threads

_ROW = 1000
_ON_REQUEST = "torch.compile"  # it needs a C++ compiler, and half a minute for each function


def _chosen(peers: Sequence[str]) -> list[str]:
    installed = installed_peers()
    for peer in peers:
        if peer not in PEERS:
            raise ValueError(f"there is no peer {peer!r}: choose from {', '.join(PEERS)}.{suggestion(peer, PEERS)}")
        if peer not in installed:
            raise ModuleNotFoundError(name=PEERS[peer].packages[-1])
    return list(peers) or [peer for peer in installed if peer != _ON_REQUEST]


def bench(
    functions: Sequence[Activation], dtype: str, size: int, peers: Sequence[str], *, backward: bool
) -> list[dict[str, Any]]:
    shape, chosen, records = (max(round(size / _ROW), 1), min(size, _ROW)), _chosen(peers), []
    with progress_bar(auto_refresh=False) as bar:  # a drawing thread would disturb the timing
        task = bar.add_task("timing", total=len(functions))
        for done, f in enumerate(functions):
            bar.update(task, completed=done, refresh=True)
            seconds, ulps = compare(normal_case(f, dtype, shape, backward=backward), chosen)
            setting = {"name": label(f), "dtype": dtype, "shape": shape, "backward": backward}
            records += [
                {**setting, "library": who, "seconds": time, "ratio": time / seconds[OURS], "ulps": ulps.get(who)}
                for who, time in seconds.items()
            ]
    return records


def print_records(records: list[dict[str, Any]]) -> None:
    first = records[0]
    passes = "forward and backward" if first["backward"] else "forward"
    console().print(f"{first['dtype']}, shape {first['shape']}, {passes}, threads: {get_num_threads()}", style="bold")
    rows = [
        (
            record["name"] if record["library"] == OURS else "",
            record["library"],
            f"{record['seconds'] * 1e6:,.1f}",
            f"{record['ratio']:.2f}",
            "" if record["ulps"] is None else f"{record['ulps']:.3g}",
        )
        for record in records
    ]
    print_table(("function", "library", "µs", "time over ours", "worst ULP"), rows)
