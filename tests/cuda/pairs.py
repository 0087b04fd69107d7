"""Parameters for tests of every pairing, of which `make test` runs a few."""

from itertools import cycle, product

import pytest


def all_pairs(firsts, seconds, quick=None):
    """Those not in `quick` are marked slow. By default each of `firsts` is quick with one of `seconds`, in turn."""
    quick = list(zip(firsts, cycle(seconds))) if quick is None else quick
    return [pytest.param(*pair, marks=() if pair in quick else pytest.mark.slow) for pair in product(firsts, seconds)]


def name_of(parameter):
    return getattr(parameter, "__name__", str(parameter))
