"""Draw docs/images/gpu.png from the table of results in docs/cuda.md."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parents[1] / "docs"
CONTENDERS = {"nonlin": "tab:red", "eager PyTorch": "0.72", "torch.compile": "tab:blue", "Liger-Kernel": "tab:olive"}
BAR = 0.2


def results() -> dict[str, list[float | None]]:
    """For each work, each contender's bandwidth as a percentage of a copy's."""
    found = {}
    for line in re.findall(r"^\| (.*% \|.*)\|$", (DOCS / "cuda.md").read_text(), re.MULTILINE):
        work, shape, _, share, *ratios = (cell.strip(" `%×") for cell in line.split("|"))
        found[f"{work.replace('`', '')}\n{shape}"] = [float(share) / float(x) if x else None for x in ("1", *ratios)]
    return found


def main() -> None:
    found = results()
    figure, axes = plt.subplots(figsize=(8, 5.2), layout="constrained")
    for column, (name, colour) in enumerate(CONTENDERS.items()):
        bars = {
            row + (column - 1.5) * BAR: shares[column] for row, shares in enumerate(found.values()) if shares[column]
        }
        axes.barh(list(bars), list(bars.values()), BAR, color=colour, label=name)
    axes.axvline(100, color="black", linewidth=0.8)
    axes.set(yticks=range(len(found)), yticklabels=found, ylim=(len(found) - 0.5, -0.5))
    axes.set_xlabel("speed, as a percentage of copying the same bytes")
    axes.set_title("NVIDIA H100, bfloat16, nonlin 0.1.0", fontsize="medium")
    figure.legend(loc="outside lower center", ncols=len(CONTENDERS), frameon=False)
    figure.savefig(DOCS / "images/gpu.png", dpi=110)


if __name__ == "__main__":
    main()
