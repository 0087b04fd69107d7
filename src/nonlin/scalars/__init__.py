"""Activations inside other libraries' compiled code: Numba's functions and SciPy's integrators."""
