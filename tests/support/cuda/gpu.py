"""The GPU path: on a card if there is one, and otherwise in Triton's interpreter."""

import torch

from harness import interpreter
from harness.engine import on_device
from harness.models.checkpoints import weights_of
from tokenloom_worker.engine.sampling.device_readout import DeviceRunner
from tokenloom_worker.kernels.formats import WeightFormat
from tokenloom_worker.loading.backends import on_gpu
from tokenloom_worker.ranks.group import Ranks

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")

interpreter.multiply_by_rows()


def gpu_graph(model, int8=False, blocks=64, step_tokens=128, context=256):
    weights = weights_of(model, WeightFormat.INT8 if int8 else None)
    graph = on_gpu.build(weights, context, step_tokens, DEVICE, Ranks())
    graph.allocate_cache(blocks)
    return graph


def moved_to_gpu(served_model, model):
    graph = gpu_graph(model)
    runner = DeviceRunner(graph, served_model.info.vocab_size)
    return on_device(served_model, graph, runner, cache_blocks=64)
