"""Compiles the GPU kernels for a card that need not be there, and prints their shared memory.

    python -m tests.support.cuda.compile_kernels CAPABILITY [--all]

The real graph is recorded for one layer of Llama-3-8B's shape, and each launch only compiles.
By default one product stands for each tile. --all takes every matrix, in every dtype and in int8.
"""

import json
import sys
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from tokenloom_worker.engine.sampling.adjustments import LogitAdjustments
from tokenloom_worker.engine.sampling.device_sampler import DeviceSampler, Draw, LogprobQuery
from tokenloom_worker.engine.sequence import SamplingParams
from tokenloom_worker.kernels.cuda.cache import AttentionShape
from tokenloom_worker.kernels.cuda.device import Device
from tokenloom_worker.kernels.cuda.graph import CudaGraph
from tokenloom_worker.kernels.formats import WeightFormat
from tokenloom_worker.kernels.interface import Activation, Linear, Norm
from tokenloom_worker.ranks.group import Ranks

VOCABULARY, HIDDEN, INTERMEDIATE = 128256, 4096, 14336


def compile_only(capability, everything):
    """Returns the dict in which each kernel's largest need is gathered."""
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    triton.runtime.driver.set_active(driver)
    run, shared, tiles = triton.JITFunction.run, {}, set()

    def compile_(function, *arguments, grid, warmup, **options):
        if function.__name__ == "_multiply" and not everything:
            if (tile := arguments[9:12]) in tiles:
                return
            tiles.add(tile)
        kernel = run(function, *arguments, grid=grid, warmup=True, **options)
        shared[function.__name__] = max(kernel.metadata.shared, shared.get(function.__name__, 0))

    triton.JITFunction.run = compile_
    return shared


def launch_a_layer(device, dtype, int8, head_dim=128):
    def linear(outputs, inputs):
        return Linear(torch.empty(outputs, inputs, dtype=dtype, device="meta"))

    rotations = np.zeros((2, 2, head_dim // 2), np.float32)
    shape = AttentionShape(HIDDEN // head_dim, 1024 // head_dim, head_dim, (None,), 2)
    graph, norm = CudaGraph(shape, dtype, 384, device, Ranks()), Norm(torch.ones(HIDDEN), 1e-5)
    form = WeightFormat.INT8 if int8 else WeightFormat.of(dtype)
    hidden, normed, qkv, gated = map(graph.rows, (HIDDEN, HIDDEN, 6144, INTERMEDIATE))
    graph.embed(head := graph.pack(form, linear(VOCABULARY, HIDDEN)), hidden, 1)
    graph.rms_norm(hidden, norm, normed)
    graph.add_linear(gated, graph.pack(form, linear(HIDDEN, INTERMEDIATE)), hidden, 1)
    graph.linear(normed, graph.pack(form, linear(6144, HIDDEN)), qkv)
    graph.rotate_and_cache(qkv, 0, (norm, norm), rotations)
    graph.attend(qkv, 0, normed, head_dim**-0.5, None)
    gate_and_up = graph.pack_gated(form, *[linear(INTERMEDIATE, HIDDEN)] * 2)
    graph.gated_linear(normed, gate_and_up, gated, Activation.SILU)
    graph.output(hidden, norm, head, 1, None)
    device.capture = lambda launch: launch()
    graph.allocate_cache(1)


def launch_the_sampler():
    sampler = DeviceSampler(Device(torch.device("cpu")), VOCABULARY, torch.zeros(1).int())
    logits, edits = (
        torch.zeros(1, VOCABULARY),
        LogitAdjustments(np.ones(VOCABULARY // 8, np.uint8), key=1),
    )
    sampler.draw(logits, [Draw(0, SamplingParams(max_tokens=1, temperature=1, top_k=2), edits)])
    sampler.score(logits, [LogprobQuery(0, 1)])


def main():
    capability, everything = int(sys.argv[1]), "--all" in sys.argv
    shared, device = compile_only(capability, everything), Device(torch.device("meta"))
    device.large_tiles = capability == 90
    launch_a_layer(device, torch.bfloat16, False)
    launch_the_sampler()
    if everything:
        launch_a_layer(device, torch.bfloat16, True, head_dim=64)
        launch_a_layer(device, torch.float16, False, head_dim=256)
        launch_a_layer(device, torch.float32, False)
    print(json.dumps(shared))


if __name__ == "__main__":
    main()
