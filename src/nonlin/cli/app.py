"""The commands and their options. Each imports what it needs when it runs."""

import sys
from collections.abc import Callable, Sequence
from enum import StrEnum
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any

import typer

import nonlin
from nonlin.cli.lookup import find, find_named, illustrative, public_object, refuse_to_overwrite_code, runnable
from nonlin.cli.output import console, print_json, write_file

app = typer.Typer(
    help="Activation functions: look them up, plot them, measure their error and speed, and export them.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

_NAME_HELP = "A name, module:function or file.py:function. Parameters may follow: 'swish(beta=2)'."
Name = Annotated[str, typer.Argument(help=_NAME_HELP, show_default=False)]
Names = Annotated[list[str], typer.Argument(help=_NAME_HELP, show_default=False)]
SourceLibrary = Annotated[
    str | None, typer.Option(help="Read names with the defaults of torch, keras, jax, onnx, hf or scipy.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def _scale(text: str) -> float:
    try:
        return float(Fraction(text))
    except (ValueError, ArithmeticError):
        raise typer.BadParameter(f"{text!r} is not a number such as 0.05 or 1/16") from None


_TABLES = "int8 tables, where a code stands for scale * (code - zero point)"
Scale = Annotated[
    float | None, typer.Option(parser=_scale, metavar="NUMBER", help="Such as 0.05 or 1/16.", rich_help_panel=_TABLES)
]
ZeroPoint = Annotated[int, typer.Option(min=-128, max=127, rich_help_panel=_TABLES)]

_EXTRAS = {"matplotlib": "plot", "ml_dtypes": "bfloat16", "torch": "torch", "jax": "jax"}
_SUFFIXES = {".h": "c", ".c": "c", ".zig": "zig", ".wgsl": "wgsl"}


class CheckedType(StrEnum):
    """float64 is the reference, so it cannot be checked here."""

    float32 = "float32"
    float16 = "float16"
    bfloat16 = "bfloat16"


TimedType = StrEnum("TimedType", ["float32", "float64", "float16", "bfloat16"])


def _report(data: Any, as_json: bool, print_for_people: Callable[[Any], None]) -> None:
    (print_json if as_json else print_for_people)(data)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"nonlin {nonlin.__version__}")
        raise typer.Exit


@app.callback()
def options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


@app.command("list")
def list_all(as_json: AsJson = False) -> None:
    """List the built-in activations."""
    from nonlin.cli.describe import catalogue, print_catalogue

    _report(catalogue(), as_json, print_catalogue)


@app.command()
def show(name: Name, source: SourceLibrary = None, as_json: AsJson = False) -> None:
    """Show the formula, parameters, other names, error bound and sample values."""
    from nonlin.cli.describe import details, documentation, print_details, print_documentation

    if callable(other := public_object(name)) and not isinstance(other, nonlin.Activation):
        _report(documentation(name, other), as_json, print_documentation)
    else:
        _report(details(find(name, source)), as_json, print_details)


@app.command()
def plot(
    names: Names,
    output: Annotated[Path, typer.Option("--output", "-o", help="A .png, .svg or .pdf file.")],
    span: Annotated[tuple[float, float] | None, typer.Option("--range", help="By default, where it bends.")] = None,
    order: Annotated[int, typer.Option(min=0, max=2, help="The highest derivative to draw.")] = 1,
    overlay: Annotated[bool, typer.Option("--overlay", help="Draw all on the same axes, to compare them.")] = False,
    jacobian: Annotated[bool, typer.Option("--jacobian", help="Draw each Jacobian at one row of logits.")] = False,
    source: SourceLibrary = None,
) -> None:
    """Draw curves and derivatives, or what a function along an axis does to a row."""
    functions = [illustrative(find(name, source)) for name in names]
    refuse_to_overwrite_code(output, names)
    from nonlin.cli.plot import draw, render

    write_file(output, render(draw(functions, span, order, overlay=overlay, jacobian=jacobian), output.suffix))


def _spans(options: Sequence[str]) -> dict[str, str]:
    """Read each value of --argument, such as "weight=column,eps=scalar"."""
    spans: dict[str, str] = {}
    for pair in (pair for option in options for pair in option.split(",")):
        name, equals, span = map(str.strip, pair.partition("="))
        if not equals:
            raise ValueError(f"--argument takes NAME=SPAN, such as weight=column, not {pair!r}")
        if spans.setdefault(name, span) != span:
            raise ValueError(f"--argument gives {name} as both {spans[name]} and {span}")
    return spans


@app.command()
def export(
    names: Names,
    to: Annotated[str | None, typer.Option(help="c, zig or wgsl. By default, what the file's suffix says.")] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="By default, standard output.")] = None,
    dtype: Annotated[str, typer.Option(help="float32; in C also float64 or int8; in WGSL float16.")] = "float32",
    prefix: Annotated[str, typer.Option(help="The start of each exported name.")] = "nl_",
    arguments: Annotated[
        list[str] | None,
        typer.Option(
            "--argument",
            "--arguments",
            "-a",
            metavar="NAME=SPAN",
            help="Let the caller pass an input or parameter as a scalar, or for each column, row or element: "
            "weight=column. Repeat it, or join several with commas.",
        ),
    ] = None,
    derivatives: Annotated[bool, typer.Option(help="Export derivatives too.")] = True,
    shader: Annotated[bool, typer.Option("--shader", help="Add compute entry points to WGSL.")] = False,
    source: SourceLibrary = None,
    input_scale: Scale = None,
    input_zero_point: ZeroPoint = 0,
    output_scale: Scale = None,
    output_zero_point: ZeroPoint = 0,
) -> None:
    """Write activations as one self-contained C, Zig or WGSL file.

    ALIAS=NAME renames one, and NAME.packed is the packed form of a gated one.
    """
    functions, codes = find_named(names, source), None
    if output is not None:
        refuse_to_overwrite_code(output, names)
    if (target := to or _SUFFIXES.get(output.suffix if output else "")) is None:
        raise ValueError("name the language: --to c, --to zig or --to wgsl")
    if dtype == "int8" and input_scale is not None and output_scale is not None:
        codes = nonlin.Quantization(
            input_scale=input_scale,
            input_zero_point=input_zero_point,
            output_scale=output_scale,
            output_zero_point=output_zero_point,
        )
    elif dtype == "int8" or (input_scale, output_scale, input_zero_point, output_zero_point) != (None, None, 0, 0):
        raise ValueError("a lookup table needs all of --dtype int8, --input-scale and --output-scale")
    text = nonlin.export(
        functions,
        target,
        dtype=dtype,
        prefix=prefix,
        arguments=_spans(arguments or []),
        derivatives=derivatives,
        shader=shader,
        quantization=codes,
    )
    if output is None:
        sys.stdout.write(text)
    else:
        write_file(output, text.encode())


@app.command()
def check(
    name: Name,
    dtype: CheckedType = CheckedType.float32,
    exhaustive: Annotated[bool, typer.Option("--exhaustive", help="Try all 2³² float32 inputs.")] = False,
    source: SourceLibrary = None,
    as_json: AsJson = False,
) -> None:
    """Measure the error, and find the worst input. For your own formula, show where float32 loses digits."""
    from nonlin.cli import check as checking

    report = checking.check(runnable(find(name, source)), dtype.value, exhaustive=exhaustive)
    _report(report, as_json, checking.print_report)
    if any(result["passes"] is False for result in report["results"]):
        raise typer.Exit(1)


@app.command()
def bench(
    names: Names,
    size: Annotated[int, typer.Option(min=1, help="About this many values, in rows of 1,000.")] = 256_000,
    dtype: TimedType = TimedType.float32,
    backward: Annotated[bool, typer.Option("--backward", help="Time the forward and backward passes.")] = False,
    peer: Annotated[
        list[str] | None, typer.Option(help="Repeat for several. By default all installed, but for torch.compile.")
    ] = None,
    source: SourceLibrary = None,
    as_json: AsJson = False,
) -> None:
    """Time activations beside the other libraries that are installed."""
    from nonlin.cli import bench as timing

    functions = [runnable(find(name, source)) for name in names]
    _report(timing.bench(functions, dtype.value, size, peer or (), backward=backward), as_json, timing.print_records)


def _explained(error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError) and error.name:
        package = error.name.partition(".")[0]
        wanted = f"'nonlin[{_EXTRAS[package]}]'" if package in _EXTRAS else package
        return f"this needs {package}: pip install {wanted}"
    return str(error).replace("nl.names()", "`nonlin list`")


def main(arguments: Sequence[str] | None = None) -> None:
    try:
        app(arguments, prog_name="nonlin")
    except (ValueError, TypeError, OSError, ImportError, MemoryError) as error:
        console(stderr=True).print(f"error: {_explained(error)}", style="red", soft_wrap=True)
        raise SystemExit(2) from None
