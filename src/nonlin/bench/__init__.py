"""Timing beside other libraries, shared by the benchmarks and the command line."""
