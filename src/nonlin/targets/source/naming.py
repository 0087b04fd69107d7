"""Names for the variables of generated code, made from the names of the values that they are computed from."""

import math
from collections.abc import Mapping

from nonlin.graph.node import REDUCTIONS, Node

_LONGEST_NAME = 28
_DEEPEST_SEARCH = 12  # operations between a value and the named one that it is called after

# For each operation: its name from two named operands, from one, and from none.
_PATTERNS = {
    "add": ("{}_plus_{}", "shifted_{}", "sum"),
    "sub": ("{}_minus_{}", "shifted_{}", "difference"),
    "mul": ("{}_times_{}", "scaled_{}", "product"),
    "div": ("{}_over_{}", "{}_quotient", "quotient"),
    "fma": ("{}_{}_sum", "{}_sum", "sum"),
    "min": ("{}_up_to_{}", "capped_{}", "capped"),
    "max": ("{}_at_least_{}", "floored_{}", "floored"),
    "where": ("{}_or_{}", "chosen_{}", "chosen"),
    "copysign": ("{}_signed_as_{}", "signed_{}", "with_sign"),
    "neg": ("", "minus_{}", "negated"),
    "abs": ("", "abs_{}", "magnitude"),
    "sqrt": ("", "sqrt_{}", "root"),
    "round": ("", "rounded_{}", "whole"),
    "bits": ("", "{}_bits", "pattern"),
    "polynomial": ("", "{}_series", "series"),
    "lt": ("{}_below_{}", "{}_is_low", "is_below"),
    "le": ("{}_within_{}", "{}_is_low", "is_within"),
    "eq": ("{}_is_{}", "{}_is_equal", "is_equal"),
    "ne": ("{}_is_not_{}", "{}_differs", "differs"),
    "and": ("", "{}_qualifies", "both_hold"),
    "or": ("", "{}_is_special", "either_holds"),
    "not": ("", "{}_fails", "fails"),
}
_CONSTANTS = {0: "zero", 1: "one", math.inf: "inf", -math.inf: "minus_inf"}
_NOUNS_OF_REDUCTIONS = {"add": "sum", "max": "max"}


def suggest_name(node: Node, hints: Mapping[Node, str]) -> str:
    """Return the name that a recipe gave the node, or else one that says how it is computed."""
    if node in hints:
        return hints[node]
    if node.op == "input":
        return f"{node.attr.name}_entry" if node.per_element else f"{node.attr.name}_value"
    operands = node.args[1:] if node.op == "where" else node.args
    subjects = list(dict.fromkeys(filter(None, (_subject(arg, hints) for arg in operands))))
    of_two, of_one, of_none = _patterns(node)
    if len(subjects) == 1 and node.op in ("where", "lt", "le", "eq", "ne"):
        subjects = [_CONSTANTS.get(arg.attr, "") if arg.op == "const" else subjects[0] for arg in operands]
        subjects = list(dict.fromkeys(filter(None, subjects)))
    candidates = [of_two.format(*subjects)] if len(subjects) > 1 and of_two else []
    candidates += [of_one.format(subject) for subject in subjects]
    candidates += [of_one.format(subject.rpartition("_")[2]) for subject in subjects]  # the last word alone
    return next((name for name in candidates if len(name) <= _LONGEST_NAME), of_none)


def _patterns(node: Node) -> tuple[str, str, str]:
    if node.op == "call":
        return "", f"{node.attr.name}_of_{{}}", f"{node.attr.name}_value"
    if node.op in REDUCTIONS:
        noun = _NOUNS_OF_REDUCTIONS[REDUCTIONS[node.op].combine]
        return "", f"{noun}_of_{{}}", f"row_{noun}"
    if node.op == "mul" and node.args[0] is node.args[1]:
        return "", "{}_squared", "square"
    if node.op == "div" and node.args[0].equals(1):
        return "", "inverse_{}", "reciprocal"
    if node.op == "ne" and node.args[0] is node.args[1]:
        return "", "{}_is_nan", "is_nan"
    if node.op in ("lt", "le") and node.args[0].op == "const":
        return "{1}_above_{0}", "{}_is_high", "is_above"
    return _PATTERNS.get(node.op, ("", "{}_value", "value"))


def _subject(node: Node, hints: Mapping[Node, str]) -> str | None:
    """Return the name of the nearest named value that the node is computed from."""
    sign = ""
    for _ in range(_DEEPEST_SEARCH):
        if node in hints:
            return sign + hints[node]
        if node.op == "input":
            return sign + str(node.attr.name)
        if node.op == "call":
            return sign + str(node.attr.name)
        if node.op == "neg":
            sign = "" if sign else "minus_"
        operands = [arg for arg in (node.args[1:] if node.op == "where" else node.args) if arg.op != "const"]
        if not operands and node.op != "where":
            break
        node = operands[0] if operands else node.args[0]
    return None
