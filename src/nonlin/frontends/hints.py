"""What the catalogue declares of a built-in, so that no front end has to recognise a function by its graph."""

from weakref import WeakSet

from nonlin.graph.program import Program

# Programs of one input whose slope at their result is their slope at that input. Autograd keeps the result for them,
# which the next layer keeps anyway. Every other program keeps its input, which its tails need.
KEEPS_RESULT: WeakSet[Program] = WeakSet()
