"""Launch the gated product, where it beats two of cuBLAS's products and an elementwise kernel."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from nonlin.graph.node import lost_in_single
from nonlin.graph.program import Program
from nonlin.runtime.cuda import internals, kernels
from nonlin.runtime.cuda.context import ensure_context
from nonlin.runtime.cuda.tiling import DeviceLimits, ceil_div, next_power_of_two
from nonlin.targets.triton.product import ProductTile, print_product
from nonlin.targets.triton.variant import WIDEST_ACCESS

_FORMATS = {torch.bfloat16: "bfloat16", torch.float16: "float16"}
_VECTOR_WIDTH = WIDEST_ACCESS // 2
_MAX_DESCRIPTOR_STRIDE = 2**40  # bytes, for a stride in a descriptor


def _choose_tile(limits: DeviceLimits, tokens: int, hidden: int, depth: int) -> ProductTile | None:
    """Return a tile, or None if many multiprocessors would stand idle: cuBLAS has tiles of more shapes."""
    product = ProductTile(128, 128, 64, warps=8, stages=3, is_up_first=False)
    if tokens <= 64:
        product = ProductTile(max(next_power_of_two(tokens), 16), 64, 128, warps=4, stages=4)
    blocks = ceil_div(tokens, product.tokens) * ceil_div(hidden, product.hidden)
    return product if blocks >= 0.8 * ceil_div(blocks, limits.multiprocessors) * limits.multiprocessors else None


def _is_aligned(matrix: Tensor) -> bool:
    (down, along), address = matrix.stride(), matrix.data_ptr()
    return along == 1 and down % _VECTOR_WIDTH == 0 and matrix.shape[1] <= down < 2**31 and address % WIDEST_ACCESS == 0


def gated_product(program: Program, numbers: Sequence[float], x: Tensor, w_gate: Tensor, w_up: Tensor) -> Tensor | None:
    """Return program(x·w_gateᵀ, x·w_upᵀ, *numbers), or None if cuBLAS should take the products first."""
    device, dtype, (tokens, depth), hidden = x.get_device(), x.dtype, x.shape, w_gate.shape[0]
    limits, format = kernels.limits_of(device), _FORMATS.get(dtype)
    if (
        format is None
        or not limits.is_hopper
        or hidden % _VECTOR_WIDTH
        or depth % _VECTOR_WIDTH
        or max(tokens, hidden) >= 2**24
    ):
        return None
    are_alike = all(
        w.dtype is dtype and w.get_device() == device and w.shape == (hidden, depth) for w in (w_gate, w_up)
    )
    if not (are_alike and w_gate.stride() == w_up.stride() and all(map(_is_aligned, (x, w_gate, w_up)))):
        return None
    if (product := _choose_tile(limits, tokens, hidden, depth)) is None:
        return None
    given: dict[str, Any] = {"tokens": tokens, "hidden": hidden, "depth": depth}
    blocks, stride = ceil_div(tokens, product.tokens) * ceil_div(hidden, product.hidden), w_gate.stride(0)
    if product.is_up_first is None:
        y = x.new_empty(tokens, hidden)
        for name, matrix in (("x", x), ("w_gate", w_gate), ("w_up", w_up), ("y", y)):
            given[name] = matrix.data_ptr()
        given["x_stride"], given["w_stride"] = x.stride(0), stride
    else:
        distance = w_up.data_ptr() - w_gate.data_ptr()
        if not 2 * hidden * stride <= abs(distance) < _MAX_DESCRIPTOR_STRIDE or not internals.has_tensor_descriptors():
            return None
        y, blocks = x.new_empty(tokens, hidden), min(blocks, limits.multiprocessors)
        product, strides = product._replace(is_up_first=distance < 0), [abs(distance) // 2, stride, 1]
        given["x"] = TensorDescriptor.from_tensor(x, [product.tokens, product.depth])
        given["y"] = TensorDescriptor.from_tensor(y, [product.tokens, product.hidden])
        tile = [2, product.hidden, product.depth]
        given["weights"] = TensorDescriptor(w_up if distance < 0 else w_gate, [2, hidden, depth], strides, tile)
    for operand, value in enumerate(numbers, 2):
        given[f"operand{operand}"], given[f"leftover{operand}"] = value, lost_in_single(value)

    def load() -> kernels.LoadedKernel:
        return kernels.load_kernel(print_product(program, format, product), device)

    signature, (run, handles, current_stream) = program.cached((product, format, device), load)
    with torch.cuda.device(device):
        ensure_context(device)  # Triton does this too, but only after it has encoded the descriptors
        run(blocks, 1, 1, current_stream(device), *handles, *[given[name] for name in signature])
    return y
