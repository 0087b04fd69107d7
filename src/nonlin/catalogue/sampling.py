"""Draw a token from logits."""

import inspect
from dataclasses import replace
from typing import Any

from nonlin.api.definition import Definition, RowBound
from nonlin.api.requirements import Requirement
from nonlin.api.sampling import Sampler
from nonlin.catalogue.along_axis import LIMITS, ON_LOGITS, logits_of, merged_facts
from nonlin.catalogue.registry import PACKAGE, register
from nonlin.graph import ops
from nonlin.graph.node import Input, Node, Operand, make, number
from nonlin.primitives.rows import Row
from nonlin.primitives.sampling import draw
from nonlin.primitives.thresholds import is_truncated

_LEAST_TEMPERATURE = 2.0**-100  # a lower one would only make the logits overflow, and so tie


def _sample(
    logits: Node,
    axis: Any = -1,
    *,
    temperature: Operand = 1,
    top_k: Any = None,
    top_p: Operand = 1,
    min_p: Operand = 0,
    bias: Any = None,
    where: Any = None,
    uniform: Node,
) -> Node:
    """Draw an index for each row: argmax(cumsum(truncated_softmax(logits / temperature)) > uniform).

    The result is int64, and the probabilities are never written out. The limits, `bias` and `where` are those of
    truncated_softmax. A temperature of 0 takes the first largest of logits + bias. `uniform` holds a number in [0, 1)
    for each row. Left out, it comes from NumPy's or PyTorch's default generator; JAX and exports need it given. An
    entry of probability 0 is never drawn. A row with NaN, or with nothing to draw, gives -1.
    """
    is_greedy, uniform = number(temperature) == 0, uniform[..., None]
    divisor = ops.where(is_greedy, 1, ops.where(temperature < _LEAST_TEMPERATURE, _LEAST_TEMPERATURE, temperature))
    z = logits_of(logits, 1 / divisor, bias, where)
    is_out = is_truncated(z, top_k, number(top_p), number(min_p)) | (is_greedy & (z < Row(z).level))
    drawn = draw(z, is_out, ops.where(is_greedy, 0, uniform))
    # A float64 number just under 1 may have been rounded to 1.
    return ops.integer(make("dropped", ops.where((uniform >= 0) & (uniform <= 1), drawn, -1)))


_IN_UNIT_INTERVAL = Requirement(
    ("uniform",),
    lambda uniform: (uniform >= 0) & (uniform < 1),
    "uniform must lie in [0, 1), but it holds {!r}".format,
    kind="enforced",
)


def _definition() -> Definition:
    own = {
        "declared": (Input("temperature", "parameter", "row"), Input("uniform", "parameter")),
        "requires": ("temperature >= 0", _IN_UNIT_INTERVAL),
        "per_entry": ("uniform",),
    }
    bound = RowBound("each boundary between two draws may move by 16ε of probability", lambda x, y: (0, 0))
    facts = merged_facts(ON_LOGITS, LIMITS, own)
    traced = Definition.of(_sample, "sample", bound=bound, ulp=8, module=PACKAGE, **facts)
    # The formula cannot do without `uniform`, but a call can.
    arguments = dict(traced.signature.parameters)
    arguments["uniform"] = arguments["uniform"].replace(default=None)
    return replace(traced, signature=inspect.Signature(list(arguments.values())))


sample = register(Sampler(_definition()))
