"""Random quantised matrices, what the gguf library makes of them, and their products."""

import gguf
import numpy as np
import torch

from tokenloom_worker.checkpoint.quant.encodings import Encoding
from tokenloom_worker.kernels.cpu.executor import Executor
from tokenloom_worker.kernels.cpu.graph import CpuGraph
from tokenloom_worker.kernels.cpu.program import Step
from tokenloom_worker.kernels.formats import WeightFormat
from tokenloom_worker.kernels.interface import CacheShape
from tokenloom_worker.ranks.group import Ranks

_HALVES = {"Q8_0": [0], "Q4_0": [0], "Q4_K": [0, 2], "Q5_K": [0, 2], "Q6_K": [208]}  # by offset


def random_blocks(encoding, outputs, inputs, seed=0):
    """Any codes at all, and scales that give weights of a tenth or so."""
    random = np.random.RandomState(seed)
    shape = (outputs, inputs // encoding.block_weights)
    blocks = random.randint(0, 256, (*shape, encoding.block_bytes), dtype=np.uint8)
    unit = {"Q8_0": 2**-16, "Q4_K": 2**-17, "Q5_K": 2**-18, "Q6_K": 2**-20}.get(
        encoding.name, 2**-12
    )
    for offset in _HALVES.get(encoding.name, ()):
        scales = (random.randint(-99, 100, (*shape, 1)) * unit).astype(np.float16)
        blocks[..., offset : offset + 2] = scales.view(np.uint8)
    if encoding is Encoding.MXFP4:
        blocks[..., 0] = blocks[..., 0] % 4 + 120
    elif encoding.name not in _HALVES:
        scales = (random.randint(1, 100, (*shape, 1)) * unit).astype(np.float32)
        blocks[..., :4], blocks[..., 4] = scales.view(np.uint8), blocks[..., 4] % 16
    return torch.from_numpy(blocks.reshape(outputs, -1))


def widened(encoding, blocks):
    if encoding.name in gguf.GGMLQuantizationType.__members__:
        kind = gguf.GGMLQuantizationType[encoding.name]
        return torch.from_numpy(gguf.dequantize(blocks.numpy(), kind))
    blocks = blocks.unflatten(1, (-1, encoding.block_bytes))
    codes = torch.cat([blocks[..., 5:] & 15, blocks[..., 5:] >> 4], dim=-1).float()
    return ((codes - blocks[..., 4:5]) * blocks[..., :4].clone().view(torch.float32)).flatten(1)


def run(record, x, width, threads=2):
    """The operations that `record(graph, source, out)` adds, on the rows of `x`."""
    graph = CpuGraph(CacheShape((), 16), len(x), threads, Ranks())
    source, out = graph.rows(x.shape[1]), graph.rows(width)
    source.values[:, : x.shape[1]] = x
    record(graph, source, out)
    step = Step(
        np.array([1, len(x), 0, 0, 0, 0]), np.arange(len(x)), *[None] * (len(Step._fields) - 2)
    )
    Executor(threads, graph._program.scratch_floats).run(graph._program.cut(), step)
    return torch.from_numpy(out.values[:, :width].copy())


def product(parts, x, threads=2):
    def record(graph, source, out):
        graph.linear(source, graph.pack(WeightFormat.FLOAT32, *parts), out)

    return run(record, x, sum(len(part.weight) for part in parts), threads)
