"""What casts mean inside a formula.

A formula computes in float32 at least, and rounds once, at its end. So a cast changes no value on the way: it decides
only the dtype of the results that are computed from it.
"""

from typing import Any

from nonlin.graph.marks import is_widened
from nonlin.graph.node import METHODS, NUMPY_FUNCTIONS, DTypeOf, FormulaError, Node, condition, is_truth, make, number
from nonlin.graph.ops import integer, widened

_FLOATS = ("float", "float64", "float32", "float16", "bfloat16")


def _name_of(dtype: Any) -> str:
    return dtype.__name__ if isinstance(dtype, type) else str(dtype).removeprefix("torch.")


def _to_integer(x: Node) -> Node:
    if x.op == "integer" or is_truth(x):
        return integer(number(x))
    if (x.args[0] if x.op == "restored" else x).op == "input":
        return make("index", x)
    raise FormulaError(
        "a formula cannot cast a computed value to an integer: leave the cast out, and write np.floor or np.round if "
        "the value has a fraction"
    )


def _to_dtype_of(x: Node, other: Node) -> Node:
    if is_truth(other):
        return condition(x)
    if other.op == "integer":
        return _to_integer(x)
    return make("cast", number(x), attr="float32" if is_widened(number(other)) else "inputs")


def cast(x: Node, dtype: Any) -> Node:
    """`x` with a dtype: one of NumPy or PyTorch, or that of another value of the formula."""
    if isinstance(dtype, Node | DTypeOf):
        return _to_dtype_of(x, dtype.node if isinstance(dtype, DTypeOf) else dtype)
    name = _name_of(dtype)
    if name == "float32":
        return widened(x)
    if name == "bool":
        return condition(x)
    if name in ("int", "int64"):
        return _to_integer(x)
    if name in _FLOATS and is_truth(x):  # 0 and 1 are the same in each
        return number(x)
    raise FormulaError(
        f"a formula cannot cast to {name}, only to float32 and back, as in x.float() and y.to(x.dtype): "
        "pass dtype= when you call the activation"
    )


NUMPY_FUNCTIONS["astype"] = lambda x, dtype, *, copy=True: cast(x, dtype)
METHODS.update(
    to=cast,
    type=cast,
    type_as=lambda x, other: cast(x, other),
    float=widened,
    long=_to_integer,
    bool=condition,
)
