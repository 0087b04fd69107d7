"""Outputs that are summed, as a parameter's gradient is.

Each block adds up its own share and writes that to the workspace. A small second launch adds the shares, always in the
same order, so the bits repeat.
"""

from functools import cache
from typing import NamedTuple

from nonlin.graph.node import placeholder
from nonlin.graph.ops import row_sum
from nonlin.graph.program import Program
from nonlin.runtime.call import OutputSpec, working_dtype
from nonlin.runtime.cuda.operands import Operands, step_of
from nonlin.runtime.cuda.plans import Place, Plan
from nonlin.runtime.layout import Layout
from nonlin.targets.triton.variant import FORMATS, Access, Variant


class Total(NamedTuple):
    """A launch that adds up shares."""

    program: Program
    spec: OutputSpec
    layout: Layout
    addresses: list[int]
    places: list[Place]


@cache
def _totals(count: int) -> Program:
    shares = [placeholder("shares") for _ in range(count)]
    return Program("total", shares, [row_sum(each) for each in shares])


class Sums:
    def __init__(self, operands: Operands, program: Program, spec: OutputSpec) -> None:
        self.operands, self.working = operands, working_dtype(spec.widest)
        self.per_row = dict(enumerate(program.per_row, operands.inputs))
        self.outputs = [operand for operand, axes in enumerate(spec.sums, operands.inputs) if axes]

    def _is_level(self, output: int) -> bool:
        """Whether it has one value along a row."""
        return all(strides[output] == 0 for _, strides in self.operands.inside)

    @property
    def keep_columns(self) -> list[int]:
        return [output for output in self.outputs if not (self.per_row[output] or self._is_level(output))]

    @property
    def go_down_columns(self) -> bool:
        """Whether blocks should walk, to keep their shares few."""
        return any(each.strides[output] == 0 for output in self.keep_columns for each in self.operands.outside[-1:])

    def choose_rows(self) -> None:
        """Have tiles span the longest dimension down which columns are summed."""
        outputs = self.keep_columns
        if found := [each for each in self.operands.outside if any(each.strides[output] == 0 for output in outputs)]:
            self.operands.put_last(max(found, key=lambda dimension: dimension.size))

    def divert(
        self, plan: Plan, variant: Variant, places: list[Place], integers: dict[str, int], groups: int, chunks: int
    ) -> tuple[Variant, list[Place], list[Total]]:
        """Send the summed outputs of a launch to the workspace, by changing its `integers` and by what this returns."""
        dimensions, accesses, places = self.operands.dimensions, list(variant.operands), list(places)
        last_outer, totals = variant.outer - 1, []
        lane = last_outer if variant.across else len(dimensions) - 1
        kinds: dict[tuple[bool, ...], list[int]] = {}
        for output in self.outputs:
            kinds.setdefault((self.per_row[output], *(x.strides[output] == 0 for x in dimensions)), []).append(output)
        for (is_per_row, *is_summed), outputs in kinds.items():
            sums_rows = variant.outer > 0 and is_summed[last_outer]
            sums_columns = not is_per_row and all(is_summed[variant.outer :])
            sizes = [1 if (is_per_row or sums_columns) and d > last_outer else x.size for d, x in enumerate(dimensions)]
            counts = {last_outer: groups} if sums_rows else {}
            counts |= {len(sizes) - 1: chunks} if sums_columns else {}
            sizes = [counts.get(d, size) for d, size in enumerate(sizes)]
            axes = tuple(d for d, flag in enumerate(is_summed) if flag)
            for output in outputs:
                accesses[output] = accesses[output]._replace(sums_rows=sums_rows, sums_columns=sums_columns)
            if all(sizes[d] == 1 for d in axes):
                continue
            strides, count = [0] * len(sizes), 1
            for d in sorted(range(len(sizes)), key=lambda d: (d != lane, -d)):
                if d <= last_outer or d in counts or not (is_per_row or sums_columns):
                    strides[d], count = count, count * sizes[d]
            steps = tuple(
                step_of(x) if d == lane and d not in counts else None if x else 0 for d, x in enumerate(strides)
            )
            shares = [Place(None, plan.reserve(count * FORMATS[self.working][1])) for _ in outputs]
            own = [tuple(x.strides[output] for x in dimensions) for output in outputs]
            formats = tuple(self.operands.formats[output] for output in outputs)
            layout = Layout(
                tuple(sizes), (self.working,) * len(outputs) + formats, (*[tuple(strides)] * len(outputs), *own), axes
            )
            addresses = [0] * len(outputs) + [self.operands.addresses[output] for output in outputs]
            program, spec = _totals(len(outputs)), OutputSpec(axes, formats, self.working)
            totals.append(Total(program, spec, layout, addresses, [*shares, *(places[output] for output in outputs)]))
            for output, place in zip(outputs, shares, strict=True):
                accesses[output], places[output] = Access(self.working, steps, "", sums_rows, sums_columns), place
                integers |= {f"stride{output}_{d}": stride for d, stride in enumerate(strides)}
        return variant._replace(operands=tuple(accesses)), places, totals
