"""`list` and `show`. The manual's catalogue is written from the same facts."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from nonlin.api.base import Activation
from nonlin.api.gated import GatedActivation
from nonlin.bench.arguments import plain_arguments, required_inputs
from nonlin.catalogue.registry import BUILT_INS
from nonlin.catalogue.spellings import ALIASES, DEFAULTS, UnknownNameError, get, names
from nonlin.cli.lookup import along_first_input, illustrative, label, separate_results
from nonlin.cli.output import console, print_table

_POINTS = np.array([-6, -3, -1, -0.5, 0, 0.5, 1, 3, 6])


def kind_of(f: Activation) -> str:
    if f.definition.program.spans_rows:
        return "along an axis"
    return "gated" if isinstance(f, GatedActivation) else "elementwise"


def error_bound(f: Activation) -> str | None:
    """Return the bound on the value, in float32 and float64. A user's formula has none."""
    if f.definition.ulp is None or f.definition.bound:
        return f.definition.bound and f.definition.bound.text
    return f"{f.definition.ulp:g} ULP" + (" + 4ε·|x·f′(x)|" if f.definition.rounds(f.bound) else "")


def summary(f: Activation) -> dict[str, Any]:
    """Collect the facts that `list` prints. A built-in's docstring begins with "Title: formula."."""
    first, _, notes = (f.__doc__ or "").partition("\n")
    title, _, formula = first.rstrip(".").partition(": ")
    parameters = [
        entry for entry in f.__signature__.parameters.values() if entry.name not in (*f.inputs, "out", "dtype")
    ]
    return {
        "name": f.__name__,
        "kind": kind_of(f),
        "title": title,
        "formula": formula,
        "inputs": f.inputs,
        "parameters": {x.name: "required" if x.default is x.empty else x.default for x in parameters},
        "notes": " ".join(notes.split()),
    }


def written_parameters(facts: dict[str, Any]) -> str:
    return ", ".join(
        name if value == "required" else f"{name}={value:.8g}" if isinstance(value, float) else f"{name}={value}"
        for name, value in facts["parameters"].items()
    )


def _meaning(name: str, source: str) -> str:
    """What another library calls by one of our names."""
    try:
        return label(get(name, source))
    except UnknownNameError:
        return "a function of probabilities"


def details(f: Activation) -> dict[str, Any]:
    name, returns = f.__name__, f.definition.program.returns
    is_built_in = name in BUILT_INS and BUILT_INS[name].definition is f.definition
    return {
        **summary(f),
        "other_names": ALIASES.get(name, ()) if is_built_in else (),
        "elsewhere": {
            source: meant for source in DEFAULTS if is_built_in and (meant := _meaning(name, source)) != name
        },
        "error_bound": error_bound(f),
        "keeps_half_types": not (returns.widened or returns.integer),
        "sampled": label(illustrative(f)),
        "samples": _samples(illustrative(f)),
    }


def _samples(f: Activation) -> dict[str, Any]:
    """Return the columns of a table of sample values. Along an axis they are one row, and a row's value stands once."""
    names = [argument.name for argument in required_inputs(f)]
    others = plain_arguments(f, _POINTS)
    columns = dict(zip(names, (_POINTS, *others), strict=True))
    for index, result in enumerate(separate_results(f)):
        suffix, program = f"[{index}]" if f.definition.program.returns.is_tuple else "", result.definition.program
        value = columns[f"value{suffix}"] = along_first_input(result, _POINTS)
        if not program.spans_rows:
            columns[f"derivative{suffix}"] = along_first_input(result, _POINTS, 1)
        elif program.reduces and not program.returns.integer:
            columns[f"gradient{suffix}"] = result.vjp(np.ones_like(value), _POINTS, *others, wrt=f.inputs[0])
    return {name: np.atleast_1d(x) for name, x in columns.items()}


def documentation(name: str, function: Callable[..., Any]) -> dict[str, Any]:
    """Collect the help of a public function or class that is no activation, such as gated_mlp."""
    signature = inspect.signature(function.__init__ if isinstance(function, type) else function)  # type: ignore[misc]
    arguments = [x.replace(annotation=x.empty) for x in signature.parameters.values() if x.name != "self"]
    return {"name": name, "signature": str(inspect.Signature(arguments)), "notes": inspect.getdoc(function) or ""}


def print_documentation(facts: dict[str, Any]) -> None:
    console().print(facts["name"] + facts["signature"], style="bold")
    console().print(f"\n{facts['notes']}")


def catalogue() -> list[dict[str, Any]]:
    return [summary(get(name)) for name in names()]


def print_catalogue(entries: list[dict[str, Any]]) -> None:
    rows = [(entry["name"], entry["formula"], written_parameters(entry)) for entry in entries]
    print_table(("name", "formula", "parameters"), rows)


def _written_bound(facts: dict[str, Any]) -> str:
    if not (bound := facts["error_bound"]):
        return "none is promised: `nonlin check` measures the error"
    return f"{bound} in float32 and float64; 1 ULP in float16 and bfloat16" if facts["keeps_half_types"] else bound


def print_details(facts: dict[str, Any]) -> None:
    lines = {
        "formula": facts["formula"],
        "kind": facts["kind"],
        "parameters": written_parameters(facts) or "none",
        "other names": ", ".join(facts["other_names"]),
        "elsewhere": "; ".join(f"in {source} it is {meant}" for source, meant in facts["elsewhere"].items()),
        "error bound": _written_bound(facts),
        "notes": facts["notes"],
        "shown below": facts["sampled"] if facts["sampled"] != facts["name"] else "",
    }
    console().print(": ".join(filter(None, (facts["name"], facts["title"]))), style="bold")
    print_table((), [(key, text) for key, text in lines.items() if text])
    columns = {name: x for name, x in facts["samples"].items() if len(x) > 1}
    print_table(columns, zip(*columns.values(), strict=True))
    if of_the_row := [(name, x[0]) for name, x in facts["samples"].items() if name not in columns]:
        print_table(("for the whole row", ""), of_the_row)
