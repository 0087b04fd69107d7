"""Print a program as a Triton kernel. Nothing here imports Triton or needs a device."""
