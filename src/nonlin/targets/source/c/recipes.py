"""Recipes for the operations that C has only in libm, for processors that lack an instruction."""

from nonlin.graph.node import Node
from nonlin.graph.ops import bits, fma, where
from nonlin.graph.primitive import Machine


def heron_sqrt(machine: Machine, x: Node) -> Node:
    """sqrt(x) within 0.75 ULP, by Heron's method from a guess that halves the exponent."""
    fraction, bias = machine.precision.fraction_bits, machine.precision.exponent_bias
    tiny = x < 2.0 ** (1 - bias)
    normal = where(tiny, x * 4.0**fraction, x).named("normal")
    # Half the pattern of 1.0, less the offset that centres the guess: it is then within 3.6%.
    root = bits(normal, (">>", 1), ("+", round((bias / 2 - 0.0368) * 2**fraction))).named("guess")
    for _ in range(3 if machine.precision.width == 32 else 4):
        root = fma(0.5, normal / root - root, root).named("root")
    is_ordinary = (x > 0) & (x <= machine.precision.largest)
    return where(is_ordinary, where(tiny, root * 2.0**-fraction, root), where(x < 0, float("nan"), x))


RECIPES = {"heron_sqrt": heron_sqrt}
