"""Quick routes for common calls, by the exact type of the first argument. Front ends enter their own."""

from collections.abc import Callable, Sequence
from typing import Any

# Each takes (program, operands, rows=None, out=None), and gives the outputs, or None to leave it to the general path.
SHORTCUTS: dict[type, Callable[..., Sequence[Any] | None]] = {}
