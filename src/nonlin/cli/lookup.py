"""Turn a NAME on the command line into an activation that the commands can call."""

import ast
import dataclasses
import importlib
import os
import pkgutil
import re
import runpy
import sys
from collections.abc import Collection, Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

from nonlin.api.base import Activation
from nonlin.api.binding import suggestion
from nonlin.api.gated import Packed
from nonlin.api.reduction import Loss
from nonlin.bench.arguments import plain_arguments
from nonlin.catalogue.registry import activation
from nonlin.catalogue.spellings import UnknownNameError, get
from nonlin.exporting import default_name, packed_form
from nonlin.graph.program import Program

_CALL = re.compile(r"(?P<name>.+?)(?:(?:\.bind)?(?P<arguments>\([^()]*\)))?", re.DOTALL)
_ALIAS = re.compile(r"^(\w+)=")
_PACKAGE = re.compile(r"^(nl|nonlin)\.")


def public_object(text: str) -> Any:
    """Return what Python code reaches as `nl.<text>`, or None."""
    path = _PACKAGE.sub("", text.strip())
    if not re.fullmatch(r"[a-z]\w*(\.[a-z]\w*)*", path, re.IGNORECASE):
        return None
    try:
        return pkgutil.resolve_name(f"nonlin.{path}")
    except AttributeError:
        return None


def _built_in(name: str, source: str | None) -> Activation:
    try:
        return get(_PACKAGE.sub("", name), source)
    except UnknownNameError:
        if isinstance(found := public_object(name), Activation):  # a building block, such as stop_gradient
            return found
        raise


def find(text: str, source: str | None = None) -> Activation:
    """Load a name, `module:function` or `file.py:function`, and bind any parameters after it: `swish(beta=2)`."""
    if (match := _CALL.fullmatch(text.strip())) is None:
        raise ValueError("the name of an activation cannot be empty")
    place, colon, name = match["name"].rpartition(":")
    found = _load(place, name) if colon else _built_in(name, source)
    return found.bind(**_parameters(match["arguments"])) if match["arguments"] else found


def find_named(texts: Iterable[str], source: str | None = None) -> dict[str, Activation | Packed]:
    """Map each activation to its own name, or to the one that stands before it: `steep=swish(beta=2)`."""
    found: dict[str, Activation | Packed] = {}
    for text in dict.fromkeys(texts):
        alias = _ALIAS.match(text)
        spelled = text[alias.end() :] if alias else text
        unpacked = find(spelled.removesuffix(".packed"), source)
        f = packed_form(unpacked) if spelled.endswith(".packed") else unpacked
        if found.setdefault(name := alias[1] if alias else default_name(f), f) is not f:
            raise ValueError(f"two functions would be named {name}: rename one, as in 'other={text}'")
    return found


def refuse_to_overwrite_code(output: Path, texts: Iterable[str]) -> None:
    """Refuse to write over Python code: the loaded formulas, what they import, or any other, by whatever path."""
    if not output.is_file():
        return
    named = [_ALIAS.sub("", text.strip()).rpartition(":")[0] for text in texts]
    loaded = [vars(module).get("__file__") for module in list(sys.modules.values()) if isinstance(module, ModuleType)]
    sources = [path for path in (*named, *loaded) if path and os.path.isfile(path)]
    if output.resolve().suffix == ".py" or any(map(output.samefile, sources)):
        raise ValueError(f"{output} holds Python code, which would be lost: choose another file for -o")


# What a built-in needs to be a plain function of its inputs. prelu has no default slope, so it gets PyTorch's first.
_DISPLAY_ARGUMENTS: dict[str, dict[str, Any]] = {"prelu": {"slope": 0.25}, "sample": {"uniform": 0.5}}


def runnable(f: Activation) -> Activation:
    """Bind what `f` needs to be called on its inputs alone, with the same result each time. A loss gives its terms."""
    if isinstance(f, Loss) and f.reduction != "none":
        return f.bind(reduction="none")
    arguments = _DISPLAY_ARGUMENTS.get(f.__name__)
    return f.bind(**arguments | f.bound) if arguments and f.definition is get(f.__name__).definition else f


def illustrative(f: Activation) -> Activation:
    """Like `runnable`, for pictures and sample values. With no limit, truncated_softmax would look like softmax."""
    return f.bind(top_k=3) if f is get("truncated_softmax") else runnable(f)


def separate_results(f: Activation) -> list[Activation]:
    """Return an activation for each result of a tuple, named like `f[0]`. Any other activation stands for itself."""
    program = f.definition.program
    if not program.returns.is_tuple:
        return [f]
    functions = []
    for index in range(len(program.outputs)):
        one = program.select((index,))
        returns = one.returns._replace(is_tuple=False, reads=())
        one = Program(f"{f.__name__}[{index}]", one.inputs, one.outputs, per_row=one.per_row, returns=returns)
        functions.append(type(f)(dataclasses.replace(f.definition, program=one), f.bound))
    return functions


def float_results(f: Activation, lacking: str) -> list[Activation]:
    """Like `separate_results`, without the indices. `lacking` names what an index lacks, for the error."""
    functions = [each for each in separate_results(f) if not each.definition.program.returns.integer]
    if not functions:
        raise ValueError(f"{f.__name__} gives an index, which has no {lacking}")
    return functions


def along_first_input(f: Activation, x: Any, order: int = 0) -> Any:
    """Return the value, or a derivative, as the first input runs over `x`."""
    others = plain_arguments(f, x)
    if order and others:
        return f.vjp(1.0, x, *others, wrt=f.inputs[0])
    return f.derivative(x, order=order) if order else f(x, *others)


def label(f: Activation, without: Collection[str] = ()) -> str:
    parameters = ", ".join(f"{name}={value!r}" for name, value in f.bound.items() if name not in without)
    return f"{f.__name__}({parameters})" if parameters else f.__name__


def _parameters(arguments: str) -> dict[str, Any]:
    try:
        call: Any = ast.parse(f"f{arguments}", mode="eval").body
        values = {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}
        if not call.args and all(isinstance(value, int | float) for value in values.values()):
            return values
    except (SyntaxError, ValueError):
        pass
    raise ValueError(f"parameters must be numbers given by name, as in 'swish(beta=2)', not {arguments}")


def _load(place: str, name: str) -> Activation:
    is_file = place.endswith(".py")
    if is_file and not Path(place).is_file():
        raise FileNotFoundError(f"there is no file {place}")
    sys.path.insert(0, str(Path(place).resolve().parent if is_file else Path.cwd()))  # as Python itself would
    try:
        names = runpy.run_path(place) if is_file else vars(importlib.import_module(place))
        if name in names:
            return activation(names[name], name=name)
    except Exception as error:  # the user's code may raise anything
        raise ImportError(f"cannot load {place}:{name}: {type(error).__name__}: {error}") from error
    raise ValueError(f"{place} has no {name!r}.{suggestion(name, filter(lambda key: callable(names[key]), names))}")
