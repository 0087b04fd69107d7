"""Losses: a formula that gives one term for each row or element, and then the sum or the mean of those terms."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

from nonlin.api.base import Activation, Names
from nonlin.api.definition import Definition
from nonlin.api.dynamo import one_node
from nonlin.api.rows import RowActivation
from nonlin.frontends import frontend_for
from nonlin.frontends.lazy import for_total
from nonlin.frontends.wrappers import unwrap_variable
from nonlin.graph.node import FormulaError, Node, make
from nonlin.graph.ops import at_least, length, row_sum

REDUCTIONS = ("mean", "sum", "none")


def _sum(terms: Node, axis: Any = None) -> Node:
    return make("dropped", row_sum(terms))


def _mean(terms: Node, axis: Any = None) -> Node:
    """A mean of no terms is zero."""
    return _sum(terms) / at_least(length(), 1)


SUM = RowActivation(Definition.of(_sum, "sum_of_losses"))
MEAN = RowActivation(Definition.of(_mean, "mean_of_losses"))


def check_reduction(reduction: Any) -> str:
    if not isinstance(reduction, str) or reduction not in REDUCTIONS:
        raise ValueError(f"reduction must be one of {', '.join(map(repr, REDUCTIONS))}, not {reduction!r}")
    return reduction


def is_in_formula(args: Sequence[Any], options: Mapping[str, Any]) -> bool:
    return Node in map(type, args) or Node in map(type, options.values())


class LossCall:
    """One call of a loss. `formula(*args, **options)` gives its terms, and `reduction` says what becomes of them."""

    def __init__(self, formula: Activation, args: Sequence[Any], options: dict[str, Any], reduction: str) -> None:
        self.formula, self.args, self.options, self.reduction = formula, tuple(args), options, reduction
        self.result_options = {name: options.pop(name) for name in options.keys() & {"out", "dtype"}}

    def value(self) -> Any:
        if self.reduction == "none":
            return self.formula(*self.args, **self.options, **self.result_options)
        return self.reducer()(self.terms(), **self.result_options)

    def terms(self) -> Any:
        """The terms of a sum or a mean, which gives each the same cotangent."""
        return self.formula(*map(for_total, self.args), **self.options)

    def reducer(self) -> Callable[..., Any]:
        """The sum or the mean, as a function of the terms."""
        return SUM if self.reduction == "sum" else MEAN

    def mean_cotangent(self, dy: Any) -> Any:
        """The cotangent of each term, from that of their mean. The terms tell how many there are, and which count."""
        return MEAN.vjp(dy, self.terms())

    def vjp(self, dy: Any, wrt: Names) -> Any:
        dy = unwrap_variable(dy)
        if self.reduction != "none" and (shape := frontend_for([dy]).describe(dy)[1]):
            raise ValueError(f"dy has shape {tuple(shape)}, but the {self.reduction} of the losses is one number")
        cotangent = self.mean_cotangent(dy) if self.reduction == "mean" else dy
        return self.formula.vjp(cotangent, *self.args, wrt=wrt, **self.options, **self.result_options)

    def jvp(self, tangent: Any, wrt: Names) -> Any:
        of_terms = partial(self.formula.jvp, tangent, *self.args, wrt=wrt, **self.options)
        if self.reduction == "none":
            return of_terms(**self.result_options)
        return self.reducer()(of_terms(), **self.result_options)


class Loss(Activation):
    """A function that takes `reduction`: "none" for its terms, or "sum" or "mean" for one number."""

    def __init__(self, definition: Definition, bound: Mapping[str, Any] | None = None) -> None:
        super().__init__(definition, bound)
        arguments = definition.signature.parameters.values()
        self.inputs = tuple([entry.name for entry in arguments if entry.default is entry.empty])
        self.positional_names = [entry.name for entry in arguments if entry.kind != entry.KEYWORD_ONLY]
        default = definition.signature.parameters["reduction"].default
        self.reduction = check_reduction(self.bound.get("reduction", default))

    @cached_property
    def unreduced(self) -> Activation:
        """The ordinary activation that gives the terms."""
        kind = RowActivation if self.definition.program.spans_rows else Activation
        return kind(self.definition, {name: value for name, value in self.bound.items() if name != "reduction"})

    def take_reduction(self, args: Sequence[Any], options: dict[str, Any]) -> str:
        """Remove the reduction from the options of a call, and return it."""
        reduction = check_reduction(options.pop("reduction", self.reduction))
        if reduction != "none" and is_in_formula(args, options):
            raise FormulaError(
                f'a formula works on each row apart, so {self.__name__} needs reduction="none" there: '
                f"take the {reduction} of the formula's result"
            )
        return reduction

    def analyse(self, args: Sequence[Any], options: Mapping[str, Any]) -> LossCall:
        options = dict(options)
        return LossCall(self.unreduced, args, options, self.take_reduction(args, options))

    @one_node
    def __call__(self, /, *args: Any, **options: Any) -> Any:
        return self.analyse(args, options).value()

    @one_node
    def vjp(self, dy: Any, /, *args: Any, wrt: Names = None, **options: Any) -> Any:
        """The backward pass: `dy`, then the arguments of the forward call. It gives the gradient by the logits.

        `wrt` names other arguments to differentiate by.
        """
        return self.analyse(args, options).vjp(dy, wrt)

    @one_node
    def jvp(self, tangent: Any, /, *args: Any, wrt: Names = None, **options: Any) -> Any:
        """Forward mode: the tangent of the logits, then the arguments of the forward call."""
        return self.analyse(args, options).jvp(tangent, wrt)

    def jacobian(self, /, *args: Any, **options: Any) -> Any:
        """The gradient of the loss, or of each of its terms, by the logits."""
        return self.vjp(1.0, *args, **options)

    def resolve(self, args: Any, options: Any) -> Any:
        options = dict(options)
        if (reduction := self.take_reduction((), options)) != "none":
            raise TypeError(
                f'the {reduction} of {self.__name__} takes two kernels, so it cannot run here: bind reduction="none"'
            )
        return self.unreduced.resolve(args, options)


class RowLoss(Loss, RowActivation):
    """A loss with one term for each row."""
