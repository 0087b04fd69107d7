"""softmax and its logarithms, with scale, bias and mask fused."""

import inspect
import math
from collections.abc import Callable
from typing import Any

from nonlin.api.definition import Definition
from nonlin.api.rows import RowActivation
from nonlin.catalogue.registry import PACKAGE, register
from nonlin.graph.derivatives import with_slopes
from nonlin.graph.node import Node, placeholder
from nonlin.graph.ops import fma, where
from nonlin.graph.primitive import RowPrimitive
from nonlin.graph.program import Program
from nonlin.primitives import rows

_ARGUMENTS = """

It acts on scale * x + bias, over the entries where `where` is true. `bias` and `where` broadcast, and never widen the
dtype. `axis` is an int, a tuple or None. Masked and -inf entries have a gradient of zero."""

_INPUTS = _x, _scale, _bias, _mask = (
    placeholder("x"),
    placeholder("scale", "parameter"),
    placeholder("bias", "parameter"),
    placeholder("where", "mask"),
)
_scaled = with_slopes(fma(_scale, _x, _bias), {_scale: where(abs(_x) == math.inf, 0, _x)})
_LOGITS = where(_mask, _scaled, -math.inf)


def _along_axis(primitive: RowPrimitive, *jacobian: Node) -> Callable[[Callable[..., Any]], RowActivation]:
    """`jacobian` is the diagonal and the two factors of `api.jacobian.assemble`, or a gradient."""

    def decorate(prototype: Callable[..., Any]) -> RowActivation:
        name, signature = prototype.__name__, inspect.signature(prototype)
        definition = Definition(
            Program(name, _INPUTS, [primitive(_LOGITS)], short=True),
            inspect.Signature([entry.replace(annotation=entry.empty) for entry in signature.parameters.values()]),
            defaults={"scale": 1.0, "bias": -0.0, "where": True},  # adding −0 is exact, so it compiles to nothing
            doc=(inspect.getdoc(prototype) or "") + _ARGUMENTS,
            module=PACKAGE,
            ulp=8,
            unbounded=("bias",),
            extras={"jacobian": Program(f"{name}_jacobian", _INPUTS, jacobian)},
        )
        return register(RowActivation(definition))

    return decorate


_p, _complement = rows.softmax(_LOGITS), rows.complement(_LOGITS)


@_along_axis(rows.softmax, _scale * _p * _complement, _p, _scale * _p)
def softmax(x: Any, axis: Any = -1, *, scale: Any = 1, bias: Any = None, where: Any = None) -> None:
    """Probabilities from logits: exp(x) / sum(exp(x)) along an axis.

    A row with nothing but masked or -inf entries gives zeros. Entries of +inf share the probability equally.
    """


@_along_axis(rows.log_softmax, rows.present(_LOGITS, _scale * _complement), rows.present(_LOGITS, 1), _scale * _p)
def log_softmax(x: Any, axis: Any = -1, *, scale: Any = 1, bias: Any = None, where: Any = None) -> None:
    """Log-probabilities from logits: x - log(sum(exp(x))) along an axis.

    The largest entry keeps its tiny value: log_softmax([0, -18])[0] is -1.523e-8. Masked entries give -inf.
    """


@_along_axis(rows.logsumexp, _scale * _p)
def logsumexp(
    x: Any, axis: Any = -1, *, scale: Any = 1, bias: Any = None, where: Any = None, keepdims: bool = False
) -> None:
    """Smooth maximum: log(sum(exp(x))) along an axis.

    A row with no entries, or only masked ones, gives -inf.
    """
