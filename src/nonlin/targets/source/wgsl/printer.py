"""Print routines as the text of a WGSL module, with compute entry points."""

from collections.abc import Sequence

from nonlin.targets.source.dialect import call
from nonlin.targets.source.routine import ArgumentSlot, Routine, slots_of
from nonlin.targets.source.scope import Scope
from nonlin.targets.source.simplify import simplify
from nonlin.targets.source.text import braced
from nonlin.targets.source.wgsl.bindings import Bindings
from nonlin.targets.source.wgsl.functions import MACHINE, WgslFunctions
from nonlin.targets.source.wgsl.loops import WgslLoops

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
_REPEATS = "A shorter input repeats."
_ROWS_REPEAT = "An input with fewer rows repeats them."
_ANY_GRID = "They may form a grid of x by y, to stay under the limit of 65,535 a dimension; spare ones do nothing."
_PARTIAL_SUMS = (
    "Dispatch one workgroup, which sums over all the rows. To share the work, make the output k times as long and "
    "dispatch k workgroups: each writes the sum over every k-th row, and those add up to the whole."
)


class WgslPrinter(WgslFunctions):
    def __init__(
        self, prefix: str, *, shader: bool, stored: str = "f32", row_lanes: int = ROW_LANES, inputs_repeat: bool = True
    ) -> None:
        """`stored` is the type of arguments, results and arrays. A caller with no short inputs can spare their test."""
        super().__init__(MACHINE, prefix, {"row_lanes": str(row_lanes)})
        self._shader, self._stored, self._inputs_repeat = shader, stored, inputs_repeat

    def file(self, routines: Sequence[Routine], preamble: Sequence[str]) -> str:
        if self._stored == "f16":
            top = [*self.comment([*preamble, _USAGE, _HALF_USAGE]), "enable f16;"]
        else:
            top = self.comment([*preamble, _USAGE])
        return "\n\n".join(["\n".join(top), *self.publish(routines)]) + "\n"

    def suffixes(self, routine: Routine) -> Sequence[str]:
        if not routine.has_function:
            return ("_main",)
        return ("", "_main") if self._shader else ("",)

    def definitions(self, routine: Routine) -> list[str]:
        if not routine.has_function:
            return [self._by_element(routine, routine.comment) if routine.is_elementwise else self._by_row(routine)]
        function, parts = self._functions(routine)
        if not self._shader:
            return parts
        comment = [f"Applies {self.published[routine.name]} to each element."]
        return [*parts, self._by_element(routine.calling(function), comment)]

    def _functions(self, routine: Routine) -> tuple[str, list[str]]:
        """Return the name of the function that computes in f32, and the text of it and of the public one."""
        name, inputs = self.published[routine.name], routine.input_nodes
        if self._stored == "f32":
            return name, [self.scalar_function(routine)]
        wide = self.globals.claim(self.helper_name(f"{routine.name}_f32"))
        definition = self.define(wide, inputs, lambda _: routine.output_nodes[0])
        arguments = self.arguments(inputs, self.local_names())
        head = f"fn {name}({', '.join(f'{x}: {self._stored}' for x in arguments)}) -> {self._stored}"
        result = call(self._stored, call(wide, *(call("f32", x) for x in arguments)))
        wrapper = braced(head, [f"return {result.text};"])
        return wide, ["\n".join(definition), "\n".join([*self.comment(routine.comment), *wrapper])]

    def _by_element(self, routine: Routine, comment: Sequence[str]) -> str:
        """Return an entry point that gives each element an invocation."""
        bindings, names = Bindings(self, routine, self._stored, inputs_repeat=self._inputs_repeat), self.local_names()
        i, row, col = map(names.claim, ("i", "row", "col"))
        cols, first = bindings.cols, routine.outputs[0]

        def index(slot: ArgumentSlot, *, repeats: bool) -> str:
            x = slot.argument
            if not routine.has_rows:
                return i
            if x.span != "element":
                return row if x.span == "row" else col
            own_row = bindings.wrapped(row, bindings.row_count(x)) if repeats else row
            return f"{own_row} * {x.values_in_row(cols)} + {slot.offset(col, cols)}"

        graph = simplify(routine.output_nodes, self.machine)
        scope = Scope(self, names, graph.names, {})
        lines = [f"let {row} = {i} / {cols};", f"let {col} = {i} % {cols};"] if routine.has_rows else []
        needed = set(scope.pending(graph.roots))
        for slot in slots_of(routine.inputs):
            if slot.node in needed:
                value = bindings.read(slot.argument, index(slot, repeats=True))
                lines.append(self.declare(scope.name(slot.node), value))
        computed, values = scope.evaluate(graph.roots)
        lines += computed
        for slot, value in zip(slots_of(routine.outputs), values, strict=True):
            lines.append(bindings.write(slot.argument, index(slot, repeats=False), value))
        count = f"{bindings.length(first)} / 2u" if first.layout else bindings.length(first)
        body = [f"let {i} = id.y * groups.x * {WORKGROUP_SIZE}u + id.x;", *braced(f"if {i} < {count}", lines)]
        notes = [
            *comment,
            *bindings.describe(),
            _ROWS_REPEAT if routine.has_rows else _REPEATS,
            f"Dispatch one workgroup for each {WORKGROUP_SIZE} elements. {_ANY_GRID}",
        ]
        built_ins = ["@builtin(global_invocation_id) id: vec3<u32>", "@builtin(num_workgroups) groups: vec3<u32>"]
        return self._entry_point(routine, notes, str(WORKGROUP_SIZE), built_ins, [*bindings.keep_unread(body), *body])

    def _by_row(self, routine: Routine) -> str:
        """Return an entry point that gives each row a workgroup."""
        bindings = Bindings(self, routine, self._stored, inputs_repeat=self._inputs_repeat)
        loops = WgslLoops(self, routine, bindings)
        body = loops.statements()
        dispatch = _PARTIAL_SUMS if routine.sums_rows else f"Dispatch one workgroup for each row. {_ANY_GRID}"
        notes = [*routine.comment, *bindings.describe(), _ROWS_REPEAT, dispatch]
        built_ins = [
            f"@builtin(workgroup_id) {loops.own['group']}: vec3<u32>",
            f"@builtin(num_workgroups) {loops.own['groups']}: vec3<u32>",
            f"@builtin(local_invocation_index) {loops.lane}: u32",
        ]
        body = [*bindings.keep_unread(body), *body]
        return self._entry_point(routine, notes, self.use("ROW_LANES"), built_ins, body)

    def _entry_point(self, routine: Routine, notes: list[str], size: str, built_ins: list[str], body: list[str]) -> str:
        head = [f"fn {self.published[f'{routine.name}_main']}(", *(f"    {built_in}," for built_in in built_ins)]
        return "\n".join([*self.comment(notes), f"@compute @workgroup_size({size})", *head, *braced(")", body)])
