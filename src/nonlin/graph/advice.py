"""The messages for what a formula cannot do. Each says what to write instead."""

import difflib
import re
from collections.abc import Iterable

NO_BRANCHES = (
    "a formula runs on all elements at once, so it cannot branch on a value: write np.where(x > 0, a, b) for `if`, "
    "& | ~ for `and` `or` `not`, and np.maximum or np.minimum for max or min"
)
NOT_A_PYTHON_NUMBER = (
    "an argument of a formula is not one Python number: write np.exp(x) for math.exp(x), nl.erf(x) for math.erf(x), "
    "and so on; keep loop counts out of the arguments"
)
NO_SLICES = (
    "a formula cannot slice: write np.where(condition, a, b) for x[condition], and np.take_along_axis or x.gather to "
    "pick one entry of each row. Pass any other slice or matrix product as an argument"
)
NO_REMAINDERS = "% and // are not available in a formula: write np.floor(a / b), or a - b * np.floor(a / b)"
NO_XOR = "^ is not available in a formula: write x ** 2 for a power, and a != b for the exclusive or of two conditions"
NO_CONVERSIONS = (
    "an argument of a formula needs no conversion: drop np.asarray or np.array, and use it as it is. If another "
    "library's array or variable asks for one, pass that as an argument too"
)
NO_TESTS_OF_DTYPES = "one formula serves every dtype, so it cannot test x.dtype: use that only as in y.to(x.dtype)"
NO_LIMITS_OF_DTYPES = (
    "one formula serves every dtype, so it cannot look one up: write a number, such as -np.inf or 1e-6"
)
ARITHMETIC_ON_TRUTH_VALUES = (
    "NumPy and PyTorch take + between two truth values as `or`, and refuse -: write a | b or ~a for the logic, "
    "or 1.0 * a + b to count"
)
LOGIC_ON_NUMBERS = (
    "& | and ~ take truth values in a formula, since they work on the bits of a number: compare first, in "
    "parentheses, as in (x > 0) & (mask != 0)"
)

_OUTSIDE = "compute it outside the formula, and pass the result as an argument"
_ALTERNATIVES = {
    "arccos acos": "write 2 * np.arctan(np.sqrt((1 - x) / (1 + x)))",
    "arccosh acosh": "write np.arcsinh(np.sqrt((x - 1) * (x + 1)))",
    "arcsin asin": "write np.arctan(x / np.sqrt((1 - x) * (1 + x)))",
    "arctan2 atan2": "write np.arctan(y / x), with np.where for the quadrant",
    "average": "write np.sum(weight * x, axis=-1) / np.sum(weight, axis=-1)",
    "cbrt": "write np.sign(x) * abs(x) ** (1 / 3)",
    "count_nonzero": "write np.sum(x != 0, axis=-1)",
    "cross_entropy nll_loss": 'write nl.cross_entropy(logits, labels, reduction="none")',
    "dot inner vdot vecdot einsum": "write np.sum(a * b, axis=-1)",
    "cosine_similarity": "write np.sum(F.normalize(a, dim=-1) * F.normalize(b, dim=-1), axis=-1)",
    "double half bfloat16": "pass dtype= when you call the activation",
    "device": "leave that out, since a formula runs where its arguments are",
    "equal": "write a == b, which compares element by element",
    "erfc": "write 2 * nl.normal_cdf(-(2**0.5) * x)",
    "entropy": "write nl.entropy(logits), or scipy.special.entr(p).sum(axis=-1)",
    "exp10": "write 10 ** x",
    "floor_divide": "write np.floor(a / b)",
    "fmax": "write np.maximum(a, b), with np.where and np.isnan to skip NaN",
    "fmin": "write np.minimum(a, b), with np.where and np.isnan to skip NaN",
    "full_like": "write the number itself",
    "glu chunk split": "pass the halves as two arguments, or use nl.glu.packed outside the formula",
    "heaviside select piecewise": "write np.where(x > 0, a, b)",
    "kl_div": "write nl.kl_divergence(p_logits, q_logits)",
    "lerp": "write a + weight * (b - a)",
    "log_softmax": "write nl.log_softmax(x)",
    "logical_xor": "write a != b",
    "logsumexp logaddexp.reduce": "write nl.logsumexp(x)",
    "add.reduce": "write np.sum(x, axis=-1)",
    "maximum.reduce": "write np.max(x, axis=-1)",
    "minimum.reduce": "write np.min(x, axis=-1)",
    "mod fmod remainder": "write a - b * np.floor(a / b)",
    "nan_to_num": "write np.where(np.isfinite(x), x, 0)",
    "nansum nanmean nanmax nanmin": "write np.where(np.isnan(x), 0, x), and reduce that",
    "prelu": "write nl.prelu(x, slope)",
    "prod": "write np.exp(np.log(x).sum(axis=-1)) for positive x",
    "ptp": "write x.max(axis=-1) - x.min(axis=-1)",
    "softmax": "write nl.softmax(x)",
    "sort argsort topk partition": f"use x.max, x.argmax or nl.truncated_softmax, or {_OUTSIDE}",
    "take index_select": "write np.take_along_axis(x, labels[..., None], -1) or x.gather",
    "tan": "write np.sin(x) / np.cos(x)",
    "trunc fix": "write np.sign(x) * np.floor(abs(x))",
    "values indices": "only x.max(-1) and x.min(-1) have that",
    "var_mean std_mean": "call x.var or x.std, and x.mean",
    "zscore": "write nl.layer_norm(x, eps=0)",
    "cumsum cumprod median quantile roll flip diff matmul linear reshape view transpose permute T": _OUTSIDE,
    "stack concatenate cat": "return a tuple of the parts",
}
_ALTERNATIVE_BY_NAME = {name: text for names, text in _ALTERNATIVES.items() for name in names.split()}


def alternative(name: str, known: Iterable[str]) -> str:
    """The nearest thing to a function that works in a formula. `known` has the names of those that do."""
    known = list(known)
    if name in _ALTERNATIVE_BY_NAME:
        return _ALTERNATIVE_BY_NAME[name]
    if name in known:  # another library's function of the same name was called
        return f"write the {name} of NumPy, PyTorch or nonlin"
    if name.endswith("_") and name[:-1] in known:
        return f"a formula changes nothing in place, so use the result of {name[:-1]}"
    if nearest := difflib.get_close_matches(name, known, n=1, cutoff=0.8):
        return f"the nearest name that works is {nearest[0]}; otherwise {_OUTSIDE}"
    return f"write it with arithmetic and functions such as np.exp and nl.sigmoid, or {_OUTSIDE}"


def unavailable(name: str, known: Iterable[str]) -> str:
    """The message for a function that is not in the table of spellings."""
    return f"{name} is not available in a formula: {alternative(name, known)}"


def unavailable_arguments(name: str, error: TypeError) -> str | None:
    """The message for a call of a known function whose arguments did not fit, or None if the error is another."""
    if keyword := re.search(r"unexpected keyword argument '(\w+)'", str(error)):
        hints = {"out": "use its result", "where": "use np.where", "dtype": "pass that when you call the activation"}
        return f"{name} takes no {keyword[1]}= in a formula: {hints.get(keyword[1], 'leave that out')}"
    if counts := re.search(r"\(\) (takes .* positional argument.*|missing .*)", str(error)):
        return f"in a formula, {name} {counts[1]}"
    return None
