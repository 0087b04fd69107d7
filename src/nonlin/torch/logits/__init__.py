"""`Logits`, a last layer's output that is computed a chunk of rows at a time.

A call that is given one goes to frontend.py, which flattens each operand to rows (operands.py). autograd.py decides
which pass computes the gradients, and chunks.py is the loop. A compiler sees that loop as one operator (operator.py).
"""

from nonlin.torch.logits.array import Logits

__all__ = ["Logits"]
