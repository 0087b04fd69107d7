"""From routines to the text of a WGSL module, with compute entry points.

An entry point binds, in group 0 and in this order: each input array, the output, the row length if it works on rows,
and one array that holds its scalar inputs, if it has any.
"""

from collections.abc import Collection, Sequence

from nonlin.graph.node import Node
from nonlin.targets.source.dialect import call
from nonlin.targets.source.printer import Routine
from nonlin.targets.source.rows import Reduction, RowPasses
from nonlin.targets.source.text import braced, variable_name
from nonlin.targets.source.wgsl.functions import MACHINE, WgslFunctions

WORKGROUP_SIZE = 64
ROW_LANES = 256
_USAGE = (
    "WGSL lets a device flush subnormals, reorder arithmetic and assume that nothing is NaN or infinite. So the error "
    "depends on the device, and the bounds below are those that these functions are tested to."
)
_HALF_USAGE = (
    "The device needs the feature shader-f16. Each result is computed in f32, to which the bounds apply, and rounded "
    "to f16 once."
)
_GRID = "@builtin(num_workgroups) groups: vec3<u32>"
_ANY_GRID = "They may form a grid of x by y, to stay under the limit of 65,535 a dimension; spare ones do nothing."


class WgslPrinter(WgslFunctions):
    def __init__(
        self,
        prefix: str,
        *,
        shader: bool,
        stored: str = "f32",
        scalars: Collection[Node] = (),
        row_lanes: int = ROW_LANES,
    ) -> None:
        """`stored` is the type of arguments, results and arrays. `scalars` are the inputs that are one number each."""
        super().__init__(MACHINE, prefix, {"row_lanes": str(row_lanes)})
        self._shader, self.stored, self._scalars = shader, stored, scalars

    def file(self, routines: Sequence[Routine], preamble: Sequence[str]) -> str:
        is_half = self.stored == "f16"
        top = [*self.comment([*preamble, _USAGE, _HALF_USAGE * is_half]), *["enable f16;"] * is_half]
        return "\n\n".join(["\n".join(top), *self.publish(routines)]) + "\n"

    def widened(self, value: str) -> str:
        return value if self.stored == "f32" else f"f32({value})"

    def narrowed(self, value: str) -> str:
        return value if self.stored == "f32" else f"{self.stored}({value})"

    def _functions(self, routine: Routine) -> tuple[str, list[str]]:
        """The name of the function that computes in f32, and the text of it and of the public one."""
        name, program = self.published[routine.name], routine.program
        if self.stored == "f32":
            return name, [self.scalar_function(routine)]
        wide = self.globals.claim(self.helper_name(f"{routine.name}_f32"))
        definition = self.define(wide, program.inputs, lambda _: program.outputs[0])
        arguments = self.arguments(program.inputs, self.local_names())
        head = f"fn {name}({', '.join(f'{x}: {self.stored}' for x in arguments)}) -> {self.stored}"
        wrapper = braced(head, [f"return {self.narrowed(call(wide, *map(self.widened, arguments)).text)};"])
        return wide, ["\n".join(definition), "\n".join([*self.comment(routine.comment), *wrapper])]

    def suffixes(self, routine: Routine) -> Sequence[str]:
        return ("_main",) if routine.program.spans_rows else ("", "_main") if self._shader else ("",)

    def elementwise(self, routine: Routine) -> list[str]:
        function, parts = self._functions(routine)
        if not self._shader:
            return parts
        bindings, i = Bindings(self, routine, self._scalars), self.local_names().claim("i")
        inputs = [bindings.scalars.get(node) or bindings.entry(node, i) for node in routine.program.inputs]
        grid, position = _GRID, "@builtin(global_invocation_id) id: vec3<u32>"
        body = [
            f"let {i} = id.y * groups.x * {WORKGROUP_SIZE}u + id.x;",
            *braced(f"if {i} < arrayLength(&{bindings.output})", [bindings.store(i, call(function, *inputs).text)]),
        ]
        notes = [
            f"Applies {self.published[routine.name]} to each element. {bindings.describe()}",
            f"Dispatch one workgroup for each {WORKGROUP_SIZE} elements. {_ANY_GRID}",
        ]
        return [*parts, self._entry_point(routine, notes, str(WORKGROUP_SIZE), [position, grid], body)]

    def rows(self, routine: Routine) -> list[str]:
        bindings = Bindings(self, routine, self._scalars)
        rows = f"arrayLength(&{bindings.output})" + f" / {bindings.cols}" * (not routine.program.reduces)
        body = [
            "let row = group.y * groups.x + group.x;",
            *braced(f"if row >= {rows}", ["return;"]),
            f"let start = row * {bindings.cols};",
            *(
                f"let mask_start = start % arrayLength(&{name});"
                for x, name in bindings.arrays.items()
                if x.is_logical and x.per_element
            ),
            *_Passes(self, routine, bindings).statements(),
        ]
        notes = [*routine.comment, bindings.describe(), f"Dispatch one workgroup for each row. {_ANY_GRID}"]
        arguments = ["@builtin(workgroup_id) group: vec3<u32>", _GRID, "@builtin(local_invocation_index) lane: u32"]
        return [self._entry_point(routine, notes, self.use("ROW_LANES"), arguments, body)]

    def _entry_point(self, routine: Routine, notes: list[str], size: str, arguments: list[str], body: list[str]) -> str:
        head = [f"fn {self.published[f'{routine.name}_main']}(", *(f"    {argument}," for argument in arguments)]
        return "\n".join([*self.comment(notes), f"@compute @workgroup_size({size})", *head, *braced(")", body)])

    def binding(self, number: int, wish: str, space: str, kind: str) -> str:
        """The variable of a binding. Entry points share those that they agree on."""
        return self.once(
            (number, wish, space, kind),
            variable_name(wish) + f"_at_{number}" * (self.helper_name(variable_name(wish)) in self.globals),
            lambda name: f"@group(0) @binding({number}) var<{space}> {name}: {kind};",
        )


class Bindings:
    """The buffers of one entry point."""

    def __init__(self, printer: WgslPrinter, routine: Routine, scalars: Collection[Node]) -> None:
        self._printer, self._described, program = printer, list[str](), routine.program
        self.arrays = {
            node: self._add("mask", "storage, read", "array<u32>")
            if node.is_logical
            else self._add(node.attr.name, "storage, read", f"array<{printer.stored}>")
            for node in program.inputs
            if node not in scalars
        }
        self.output = self._add(routine.result, "storage, read_write", f"array<{printer.stored}>")
        self.cols = self._add("cols", "uniform", "u32") if program.spans_rows else ""
        numbers = [node for node in program.inputs if node in scalars]
        table = self._add("scalars", "storage, read", "array<f32>") if numbers else ""
        self.scalars = {node: f"{table}[{index}]" for index, node in enumerate(numbers)}

    def _add(self, wish: str, space: str, kind: str) -> str:
        number = len(self._described)
        self._described.append(f"{number} is {wish} ({space.split(', ')[-1]}, {kind})")
        return self._printer.binding(number, wish, space, kind)

    def entry(self, node: Node, index: str) -> str:
        entry = f"{self.arrays[node]}[{index}]"
        return f"{entry} != 0u" if node.is_logical else self._printer.widened(entry)

    def store(self, index: str, value: str) -> str:
        return f"{self.output}[{index}] = {self._printer.narrowed(value)};"

    def describe(self) -> str:
        return f"Bindings of group 0: {'; '.join(self._described)}."


class _Passes(RowPasses):
    stashes = False  # on a GPU, arithmetic is cheaper than a second trip through memory

    def __init__(self, printer: WgslPrinter, routine: Routine, bindings: Bindings) -> None:
        names = printer.local_names()
        names.claimed |= {"group", "groups", "lane", "row", "start", "mask_start", "block", "i"}
        per_row = {node: bindings.entry(node, "row") for node in routine.per_row if node in bindings.arrays}
        super().__init__(printer, routine, names, bindings.scalars | per_row)
        self.bindings = bindings

    def read(self, node: Node | None) -> str:
        assert node is not None  # nothing is stashed
        return self.bindings.entry(node, "mask_start + i" if node.is_logical else "start + i")

    def as_real(self, op: str) -> str:
        return f"f32({self.bindings.cols if op == 'length' else 'i'})"

    def variable(self, name: str, value: str) -> str:
        return f"var {name}: f32 = {value};"

    def repeat(self, before_test: list[str], test: str, body: list[str]) -> list[str]:
        return braced("loop", [*before_test, *braced(f"if !{test}", ["break;"]), *body])

    def write(self, value: str) -> str:
        return self.bindings.store("start + i", value)

    def write_row(self, value: str) -> list[str]:
        return braced("if lane == 0u", [self.bindings.store("row", value)])

    def loop(self, body: list[str], first: str = "lane", stop: str = "") -> list[str]:
        return braced(
            self.printer.fill(f"for (var i = {first}; i < {stop or self.bindings.cols}; i += $ROW_LANES)"), body
        )

    def reduce(self, body: list[str], reductions: Sequence[Reduction]) -> list[str]:
        fill, cols = self.printer.fill, self.bindings.cols
        before, opening, steps, closing, after = [], [], [], [], []
        for is_sum, name, partial, term in reductions:
            if is_sum:
                block_sum = self.scope.names.claim(f"block_{name}")
                before.append(f"var {partial} = 0.0;")
                opening.append(f"var {block_sum} = 0.0;")
                steps.append(f"{block_sum} += {term};")
                closing.append(f"{partial} += {block_sum};")
            else:
                before.append(fill(f"var {partial} = -$infinity();"))
                steps.append(fill(f"{partial} = $larger({partial}, {term});"))
            after.append(fill(f"let {name} = $workgroup_{'sum' if is_sum else 'max'}(lane, {partial});"))
        if not opening:
            return [*before, *self.loop([*body, *steps]), *after]
        inner = self.loop([*body, *steps], "block + lane", fill(f"min(block + $ROW_BLOCK, {cols})"))
        blocks = braced(
            fill(f"for (var block = 0u; block < {cols}; block += $ROW_BLOCK)"), [*opening, *inner, *closing]
        )
        return [*before, *blocks, *after]
