"""Quick routes for calls with no options, by the exact type of the first argument. Front ends enter their own."""

from collections.abc import Callable, Sequence
from typing import Any

from nonlin.graph.program import Program

# Each takes a program and its operands, and gives the outputs, or None to leave the call to the general path.
SHORTCUTS: dict[type, Callable[[Program, Sequence[Any]], Sequence[Any] | None]] = {}
