"""What a name in a captured graph stands for."""

from collections.abc import Callable
from typing import Any

KINDS: dict[str, Callable[..., Any]] = {}  # the classes of activations
FUNCTIONS: dict[str, Callable[..., Any]] = {}  # whose first argument is an activation
