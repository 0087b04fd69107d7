import pytest


def quick_and_slow(quick, every):
    """Return every case as a parameter. Those that are not among the quick ones run only in `make test-all`."""
    return [
        pytest.param(*(case if isinstance(case, tuple) else (case,)), marks=() if case in quick else pytest.mark.slow)
        for case in every
    ]
