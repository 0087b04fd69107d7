"""Write the matrix tables of docs/performance.md, and its chart, from the output of `matrix.py --json`."""

import json
import re
import sys
from collections.abc import Iterable
from pathlib import Path

import matplotlib.pyplot as plt

from nonlin.bench.compare import OURS
from nonlin.bench.timing import geometric_mean

DOCS = Path(__file__).parents[1] / "docs"
SIZES = {300: "300", 20_000: "20K", 200_000: "200K", 4_000_000: "4M"}
PASSES = {"forward": "forward", "both": "with backward"}


def distinct(records: list[dict], key: str) -> list:
    return list(dict.fromkeys(record[key] for record in records))


def matching(records: list[dict], **facts: object) -> list[dict]:
    return [record for record in records if facts.items() <= record.items()]


def mean_score(records: list[dict], **facts: object) -> float:
    return geometric_mean(record["score"] for record in matching(records, **facts))


def table(header: list[str], rows: Iterable[list[str]]) -> str:
    lines = [header, ["---"] + ["--:"] * (len(header) - 1), *rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def summary(records: list[dict]) -> str:
    def row(label: str, **facts: object) -> list[str]:
        means = [mean_score(records, size=size, **facts) for size in SIZES] + [mean_score(records, **facts)]
        return [label, *(f"{mean:.2f}" for mean in means)]

    rows = [row(dtype, dtype=dtype) for dtype in distinct(records, "dtype")]
    rows += [row(label, passes=passes) for passes, label in PASSES.items()]
    return table(["geometric mean", *SIZES.values(), "all"], [*rows, row(f"all {len(records)} cases")])


def by_function(records: list[dict]) -> str:
    columns = [(passes, size) for passes in PASSES for size in SIZES]
    header = [f"{SIZES[size]}{' +b' * (passes == 'both')}" for passes, size in columns]

    def row(name: str) -> list[str]:
        scores = (mean_score(records, function=name, passes=passes, size=size) for passes, size in columns)
        return [f"`{name}`", *(f"{score:.1f}" for score in scores)]

    return table(["over the three dtypes", *header], map(row, distinct(records, "function")))


def worst(records: list[dict]) -> str:
    def row(record: dict) -> list[str]:
        case = "`{function}`, {dtype}, {0}, {shape[0]} × {shape[1]}".format(PASSES[record["passes"]], **record)
        micros = record["seconds"][OURS] * 1e6
        return [case, f"{record['score']:.2f}", record["peer"], f"{micros:.0f}", f"{record['over_copy']:.2f}"]

    lowest = sorted(records, key=lambda record: record["score"])[:5]
    return table(["case", "score", "fastest peer", "nonlin's µs", "its time over a copy's"], map(row, lowest))


def counts(records: list[dict]) -> str:
    under = [record for record in records if record["score"] < 2]
    return (
        f"{len(under)} cases score under 2, and {sum(record['score'] < 1 for record in under)} under 1. "
        f"Of the {len(under)}, {sum(record['over_copy'] <= 1.15 for record in under)} are within 15% of the copy.\n"
    )


def draw(records: list[dict]) -> None:
    names = sorted(distinct(records, "function"), key=lambda name: mean_score(records, function=name))
    figure, axes = plt.subplots(figsize=(8, 4.4), layout="constrained")
    for place, name in enumerate(names):
        scores = [record["score"] for record in matching(records, function=name)]
        cases = axes.scatter(scores, [place] * len(scores), s=12, color="tab:blue", alpha=0.35, linewidths=0)
        mean = axes.scatter(geometric_mean(scores), place, marker="D", s=36, color="tab:red")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlabel="the fastest peer's time over nonlin's", yticks=range(len(names)), yticklabels=names)
    axes.set_xticks(ticks := [0.5, 1, 2, 3, 5, 10, 20], [f"{tick:g}×" for tick in ticks])
    axes.minorticks_off()
    axes.legend([cases, mean], ["one case", "geometric mean"], loc="lower right")
    figure.savefig(DOCS / "images/speed.png", dpi=110)


if __name__ == "__main__":
    measured, page = json.loads(Path(sys.argv[1]).read_text()), DOCS / "performance.md"
    text = page.read_text()
    for part in (summary, by_function, worst, counts):
        pattern = rf"(<!-- {part.__name__} -->\n).*?(<!-- end -->)"
        text = re.sub(pattern, rf"\g<1>{part(measured)}\g<2>", text, flags=re.DOTALL)
    page.write_text(text)
    draw(measured)
