"""Make up the arguments of any activation, for the commands that time, check or draw it."""

from typing import Any

import numpy as np

from nonlin.api.base import Activation
from nonlin.frontends.numpy.operands import NDArray
from nonlin.graph.node import Input


def required_inputs(f: Activation) -> list[Input]:
    """Return the arguments that a call must pass, in order: the data, and any labels or masks."""
    program = f.definition.program
    described = {node.attr.name: node.attr for node in program.inputs}
    inputs = [described[name] for name, x in f.__signature__.parameters.items() if x.default is x.empty]
    if inputs[0].role != "data":
        raise ValueError(
            f"this varies the first argument of {f.__name__}, so that must be its data, not {inputs[0].name}"
        )
    return inputs


def _shape_beside(argument: Input, x: NDArray) -> tuple[int, ...]:
    shapes: dict[str, tuple[int, ...]]
    shapes = {"element": x.shape, "row": (*x.shape[:-1], 1), "dropped": x.shape[:-1], "scalar": ()}
    return shapes[argument.extent]


def _is_mask(argument: Input) -> bool:
    return argument.role == "mask" or argument.accepts == "booleans"


def plain_arguments(f: Activation, x: NDArray) -> list[NDArray]:
    """Return the arguments that follow `x`: ones, the first class as a label, and a mask that hides nothing."""
    arguments = []
    for argument in required_inputs(f)[1:]:
        shape = _shape_beside(argument, x)
        if argument.role == "index":
            arguments.append(np.zeros(shape, np.int64))
        else:
            arguments.append(np.ones(shape, bool if _is_mask(argument) else x.dtype))
    return arguments


def normal(random: np.random.Generator, shape: tuple[int, ...], dtype: np.dtype[Any], spread: float) -> NDArray:
    """Draw from N(0, spread²)."""
    drawn: Any = np.float64 if dtype.itemsize == 8 else np.float32
    return np.asarray(spread * random.standard_normal(shape, drawn)).astype(dtype, copy=False)


def random_arguments(f: Activation, x: NDArray, random: np.random.Generator, spread: float = 2) -> list[NDArray]:
    """Return random arguments to follow `x`. Numbers are normal, but those named `labels` are probabilities."""
    arguments = []
    for argument in required_inputs(f)[1:]:
        shape = _shape_beside(argument, x)
        value: Any
        if argument.role == "index":
            value = random.integers(0, x.shape[-1], shape)
        elif _is_mask(argument):
            value = random.random(shape) < 0.9
        elif argument.name == "labels":
            value = random.random(shape).astype(x.dtype)
        else:
            value = normal(random, shape, x.dtype, spread)
        arguments.append(np.asarray(value))
    return arguments
