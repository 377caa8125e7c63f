"""The GPU path with no card, in Triton's interpreter. This runs a real worker on it:

TRITON_INTERPRET=1 python -m harness.interpreter MODEL --device cpu [worker options]
"""

import sys

import numpy as np
from triton.runtime import interpreter


def multiply_by_rows():
    """The interpreter's products call BLAS, whose bits for a row depend on its place in a tile."""

    def dot(builder, a, b, total, *_):
        product = np.einsum("ik,kj->ij", a.data.astype(np.float32), b.data.astype(np.float32))
        return interpreter.TensorHandle(total.data + product, total.dtype.scalar)

    interpreter.InterpreterBuilder.create_dot = dot


def main():
    from tokenloom_cli.main import app
    from tokenloom_worker.loading.backends import on_gpu, tuned

    def record(weights, placement, limits, ranks, *_, **cpu_only):
        return on_gpu.build(weights, limits.context, limits.step_tokens, placement.device, ranks)

    multiply_by_rows()
    tuned.record = record
    app(["worker", *sys.argv[1:]])


if __name__ == "__main__":
    main()
