"""Compares some of a checkpoint's layers on the tuned decoder with the same in transformers.

Most families are tested only with random weights, so a first start tries the user's own.
`check.py` and `record.py` run in the worker. The rest runs in a process of its own, which takes
its memory, its threads and transformers' modelling code with it when it ends.
"""
