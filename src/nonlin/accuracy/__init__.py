"""Measure any implementation of an activation against the bounds in docs/accuracy.md.

>>> import nonlin as nl
>>> from nonlin import accuracy
>>> accuracy.measure(nl.gelu, accuracy.samples("float32", 1000)).passes
True
"""

from nonlin.accuracy.inputs import samples
from nonlin.accuracy.measure import Worst, errors, measure, measure_rows
from nonlin.accuracy.sweep import sweep

__all__ = ["Worst", "errors", "measure", "measure_rows", "samples", "sweep"]
