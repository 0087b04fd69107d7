"""Draw docs/images/gpu.png from the figures that `gpu.py --json` has saved."""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

from nonlin.bench.timing import geometric_mean

PEERS = ("eager", "compile", "liger")


def draw(machine: str, records: list[dict]) -> None:
    scores: dict[str, list[float]] = {}
    for record in records:
        if speedups := [record["speedups"][peer] for peer in PEERS if peer in record["speedups"]]:
            scores.setdefault(record["group"], []).append(min(speedups))
    groups = sorted(scores, key=lambda group: geometric_mean(scores[group]))
    figure, axes = plt.subplots(figsize=(8, 3.8), layout="constrained")
    for place, group in enumerate(groups):
        cases = axes.scatter(scores[group], [place] * len(scores[group]), s=14, color="tab:blue", alpha=0.4, lw=0)
        mean = axes.scatter(geometric_mean(scores[group]), place, marker="D", s=36, color="tab:red")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", yticks=range(len(groups)), yticklabels=groups)
    axes.set_xlabel("the time of the fastest of PyTorch, torch.compile and Liger-Kernel, over nonlin's")
    axes.set_title(machine, fontsize="medium")
    axes.set_xticks(ticks := [0.5, 1, 1.5, 2, 3, 5, 10, 20, 30], [f"{tick:g}×" for tick in ticks])
    axes.minorticks_off()
    axes.legend([cases, mean], ["one case", "geometric mean"], loc="lower right")
    figure.savefig(Path(__file__).parents[1] / "docs/images/gpu.png", dpi=110)


if __name__ == "__main__":
    draw(**json.loads(Path(sys.argv[1]).read_text()))
