"""The decorators that register a built-in formula in the catalogue, and `activation`, which users call."""

import inspect
from collections.abc import Callable, Collection
from typing import Any, TypeVar

import numpy as np

from nonlin.api.base import Activation
from nonlin.api.definition import Definition, RowBound
from nonlin.api.gated import GatedActivation, gated_definition
from nonlin.api.rows import RowActivation
from nonlin.graph.node import Input
from nonlin.primitives import casts, numpy_functions, reductions  # noqa: F401 (they fill the table of spellings)

PACKAGE = "nonlin"
BUILT_INS: dict[str, Activation] = {}
A = TypeVar("A", bound=Activation)


def register(entry: A) -> A:
    BUILT_INS[entry.__name__] = entry
    return entry


def built_in(*, parameters: Collection[str] = (), **facts: Any) -> Callable[[Callable[..., Any]], Activation]:
    """Register an elementwise formula. See `Definition` for the facts; `parameters` names those without a default."""

    def decorate(formula: Callable[..., Any]) -> Activation:
        declared = [Input(name, "parameter") for name in parameters]
        stated: dict[str, Any] = {"ulp": 4, "declared": declared, "module": PACKAGE, "defer": True, **facts}
        return register(Activation(Definition.of(formula, formula.__name__, **stated)))

    return decorate


def built_in_row(bound: RowBound, *, notes: str = "", **facts: Any) -> Callable[[Callable[..., Any]], RowActivation]:
    """Register a formula along an axis. `notes` end its docstring."""

    def decorate(formula: Callable[..., Any]) -> RowActivation:
        doc = f"{inspect.getdoc(formula)}\n\n{notes}".strip()
        stated: dict[str, Any] = {"bound": bound, "ulp": 8, "doc": doc, "module": PACKAGE, "defer": True, **facts}
        return register(RowActivation(Definition.of(formula, formula.__name__, **stated)))

    return decorate


def built_in_gated(name: str, inner: Activation, doc: str) -> GatedActivation:
    return register(GatedActivation(gated_definition(inner.definition, name, doc, PACKAGE, may_overflow=False)))


def _as_formula(function: Callable[..., Any]) -> Callable[..., Any]:
    """Call a ufunc or a function of PyTorch on its inputs alone. Its signature has options, or cannot be read."""
    is_ufunc = isinstance(function, np.ufunc)
    if is_ufunc and getattr(function, "nin", 1) == 2:
        return lambda x, y: function(x, y)
    if is_ufunc or str(getattr(function, "__module__", "")).partition(".")[0] == "torch":
        return lambda x: function(x)
    return function


def activation(formula: Callable[..., Any], *, name: str | None = None) -> Activation:
    """Compile a NumPy formula into an activation, with exact derivatives, for every target.

    Arguments without defaults are inputs, and the others are parameters. All of them broadcast. A formula that reduces
    along axis -1 gives an activation that takes `axis`. A formula may return a tuple, which one kernel computes.

    >>> import numpy as np, nonlin as nl
    >>> @nl.activation
    ... def telu(x, beta=1.0):
    ...     return x * np.tanh(np.exp(beta * x))
    >>> round(telu(1.0), 6), round(telu.derivative(0.0), 6)
    (0.991329, 0.761594)
    """
    if isinstance(formula, Activation):
        return formula
    if not callable(formula):
        raise TypeError(f"activation takes a function, not {type(formula).__name__}: use nl.get to look up a name")
    own_name = getattr(formula, "__name__", "<lambda>")
    formula = _as_formula(formula)
    definition = Definition.of(formula, name or ("formula" if own_name == "<lambda>" else own_name))
    compiled = (RowActivation if definition.program.spans_rows else Activation)(definition)
    vars(compiled)["__wrapped__"] = formula
    return compiled
