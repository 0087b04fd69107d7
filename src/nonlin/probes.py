"""Probes of other libraries' internals, which any release of those libraries may change.

Each library's probes stand in one file named `internals.py`. A failed probe turns off what needs it, and the caller
takes a slower way through public interfaces.
"""

import functools
import logging
import os
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

FAST_PATH_ENABLED = os.environ.get("NONLIN_FAST_PATH") != "0"


def probe(find: Callable[[], T]) -> Callable[[], T | None]:
    """Decorate a function that finds and checks an internal. It runs at first use, and gives None if it raises."""

    @functools.cache
    @functools.wraps(find)
    def result() -> T | None:
        try:
            return find()
        except Exception:
            logging.getLogger("nonlin").info("%s failed, so nonlin takes a slower way", find.__name__, exc_info=True)
            return None

    return result


def require(holds: object, expected: str = "what nonlin assumes") -> None:
    """Fail a probe unless an assumption holds. An `assert` would vanish under `python -O`."""
    if not holds:
        raise RuntimeError(f"another library's internals differ: expected {expected}")
