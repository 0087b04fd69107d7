"""The fast path for tensors: compiled code that replays what the plain path decided for a call of the same class.

There are three kinds of table: one for each method of an activation (`calls.py`), one for each backward pass
(`backward.py`, a level up), and one for each program that the operator or the plain path runs (`run_kernel`).
"""
