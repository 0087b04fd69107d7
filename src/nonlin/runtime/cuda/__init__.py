"""Compile programs with Triton, and launch them on CUDA tensors."""
