"""Execute the PTX that Triton emits, on the CPU, behind Triton's own compiler, loader and launcher.

The emulator checks alignment, bounds, shared-memory races and barriers, and interleaves blocks and warps at random. It
cannot show time, faults of ptxas or the driver, weak memory ordering, `wgmma`, TMA, streams, or the true bits of
approximate instructions. Its semantics are checked on small kernels, not against a GPU.
"""
