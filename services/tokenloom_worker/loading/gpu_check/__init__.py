"""Finds out whether the tuned kernels work on a card, before a worker trusts them.

`cards.py` and `toolchain.py` name what the machine lacks. `check.py` then has the kernels compared
with transformers, in a process of its own: a faulty kernel can hang, or spoil the CUDA context.
Only `compare.py`, `draws.py` and `random_model.py` run in that process.
"""
