"""Checks and measures a GPU, within 8 minutes and with only a worker's packages.

    python -m benchmarks.gpu [FOLDER]

It prints each result as it comes: correctness, equal bits, failover, speed, and then int8. A part
that fails stops no other, and makes the exit status 1.

The model has Llama-3-8B's shape. FOLDER gets its 16 GB of random weights, unless it has them
already. By default they go to a temporary folder. With TRITON_INTERPRET=1 no card is needed: a tiny
shape runs in Triton's interpreter, and its speeds mean nothing.
"""
