"""WGSL functions and compute shaders."""
