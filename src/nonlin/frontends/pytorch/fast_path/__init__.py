"""The fast path for tensors: compiled code that replays what the plain path decided for an earlier call.

A class of calls is all those with one signature (`signature.py`), which holds dtypes and layouts but no exact size.

There are three kinds of table: one for each method of an activation (`calls.py`), one for each backward pass
(`backward.py`, a level up), and one for each program that the operator or the plain path runs (`run_kernel`).
"""
