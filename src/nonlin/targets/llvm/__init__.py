"""Explicit vector LLVM IR, for any vector width."""
