"""Calls as compilers, tracers and exporters see them."""
