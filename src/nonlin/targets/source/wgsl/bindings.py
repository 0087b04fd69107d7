"""The buffers that a WGSL entry point binds.

They are in group 0, in this order: each input array, each output, the row length if there are rows, and one array that
holds the scalar inputs, if there are any.
"""

from nonlin.targets.source.printer import Printer
from nonlin.targets.source.routine import Argument, Routine
from nonlin.targets.source.text import variable_name, words_in

_TYPES = {"index": "i32", "mask": "u32"}
_DEFAULT_STORAGE_BUFFERS = 8


class Bindings:
    def __init__(self, printer: Printer, routine: Routine, stored: str, *, inputs_repeat: bool) -> None:
        """`stored` is the type of the arrays of real numbers."""
        self._inputs_repeat = inputs_repeat
        self._printer, self._routine, self._described = printer, routine, list[str]()
        self._variables: dict[int, str] = {}  # by the identity of an argument
        self._types: dict[int, str] = {}
        for x in routine.inputs:
            if x.span != "scalar":
                self._add_array(x, "storage, read", _TYPES.get(x.kind, stored))
        for y in routine.outputs:
            self._add_array(y, "storage, read_write", _TYPES.get(y.kind, "f32" if routine.sums_rows else stored))
        self.cols = self._add("cols", "uniform", "u32") if routine.has_rows else ""
        self._scalars = [x for x in routine.inputs if x.span == "scalar"]
        self._table = self._add("scalars", "storage, read", "array<f32>") if self._scalars else ""

    @staticmethod
    def label(argument: Argument) -> str:
        """Return what the comment calls an argument. `where` is reserved in WGSL."""
        return "mask" if argument.kind == "mask" else argument.name

    def _add_array(self, argument: Argument, space: str, kind: str) -> None:
        self._variables[id(argument)] = self._add(self.label(argument), space, f"array<{kind}>")
        self._types[id(argument)] = kind

    def _add(self, wish: str, space: str, kind: str) -> str:
        """Declare the next binding, and return its variable. Entry points share those that they agree on."""
        printer, number, name = self._printer, len(self._described), variable_name(wish)
        self._described.append(f"{number} is {wish} ({space.split(', ')[-1]}, {kind})")
        return printer.once(
            (number, wish, space, kind),
            f"{name}_at{number}" if printer.helper_name(name) in printer.globals else name,
            lambda variable: f"@group(0) @binding({number}) var<{space}> {variable}: {kind};",
        )

    def length(self, argument: Argument) -> str:
        return f"arrayLength(&{self._variables[id(argument)]})"

    def row_count(self, argument: Argument) -> str:
        """Return an expression for the number of whole rows that an array holds."""
        if not argument.varies_along_row:
            return self.length(argument)
        width = argument.values_in_row(self.cols)
        return f"{self.length(argument)} / ({width})" if argument.layout else f"{self.length(argument)} / {width}"

    def wrapped(self, index: str, count: str) -> str:
        return f"{self._printer.use('wrapped')}({index}, {count})" if self._inputs_repeat else index

    def read(self, argument: Argument, index: str = "") -> str:
        """Return the value of a scalar, or of an array at an index that wraps around."""
        if id(argument) not in self._variables:
            place = next(place for place, x in enumerate(self._scalars) if x is argument)
            return f"{self._table}[{place}] != 0.0" if argument.kind == "mask" else f"{self._table}[{place}]"
        entry = f"{self._variables[id(argument)]}[{self.wrapped(index, self.length(argument))}]"
        if argument.kind == "mask":
            return f"{entry} != 0u"
        return entry if self._types[id(argument)] == "f32" else f"f32({entry})"

    def write(self, argument: Argument, index: str, value: str) -> str:
        kind = self._types[id(argument)]
        return f"{self._variables[id(argument)]}[{index}] = {value if kind == 'f32' else f'{kind}({value})'};"

    def keep_unread(self, body: list[str]) -> list[str]:
        """Mention each binding that the body does not, since an automatic layout would leave it out."""
        used = words_in(body)
        unread = [name for name in (*self._variables.values(), self._table) if name and name not in used]
        lines = [f"_ = arrayLength(&{name});" for name in unread]
        return [*lines, f"_ = {self.cols};"] if self.cols and self.cols not in used else lines

    def describe(self) -> list[str]:
        """Return the paragraphs of the entry point's comment that list the bindings and their lengths."""
        routine = self._routine
        paragraphs = [f"Bindings of group 0: {'; '.join(self._described)}."]
        if self._scalars:
            paragraphs.append(f"scalars holds {', '.join(map(self.label, self._scalars))}.")
        buffers = len(self._variables) + (1 if self._scalars else 0)
        if buffers > _DEFAULT_STORAGE_BUFFERS:
            paragraphs.append(f"Request a device with a maxStorageBuffersPerShaderStage of at least {buffers}.")
        return [*paragraphs, routine.describe_lengths([self.label(x) for x in routine.arguments])]
