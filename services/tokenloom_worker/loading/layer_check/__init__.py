"""Compares some of a checkpoint's layers on the tuned decoder with the same in transformers.

Most families are tested only with random weights, so a first start tries the user's weights.
`check.py` and `record.py` run in the worker. The rest runs in a separate process, so that the
worker keeps none of the comparison's memory, threads or imports.
"""
