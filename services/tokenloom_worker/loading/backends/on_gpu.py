"""Puts the tuned decoder on a GPU. Only this path imports Triton."""

import logging
from typing import Any

import numpy as np
import torch

from tokenloom_worker.batch import Chunk, blocks_for
from tokenloom_worker.engine.sampling.device_readout import DeviceRunner
from tokenloom_worker.engine.sequence import SamplingParams, Sequence
from tokenloom_worker.kernels.cuda.cache import AttentionShape
from tokenloom_worker.kernels.cuda.device import Device
from tokenloom_worker.kernels.cuda.graph import CudaGraph
from tokenloom_worker.loading.placement import Placement
from tokenloom_worker.models import decoder
from tokenloom_worker.models.shards import Shard
from tokenloom_worker.models.weights import DecoderWeights
from tokenloom_worker.ranks.group import Ranks

log = logging.getLogger(__name__)

_CHECKED_CHUNKS = (200, 100, 50, 20, 1)  # one for each size of tile


class _AnyToken:
    def __init__(self, vocab_size: int) -> None:
        self._mask = np.full(vocab_size // 8 + 1, 255, np.uint8)

    def allowed(self) -> Any:
        return self._mask

    def advance(self, token_id: int) -> None:
        pass


def build(
    weights: DecoderWeights, context: int, step_tokens: int, device: torch.device, ranks: Ranks
) -> CudaGraph:
    shape = AttentionShape.of(decoder.cache_shape(weights.spec, context, ranks.count))
    graph = CudaGraph(shape, weights.dtype, step_tokens, Device(device), ranks)
    decoder.record(weights, Shard(ranks.index, ranks.count), context, graph)
    return graph


def free_bytes(graph: CudaGraph, first: Placement) -> int:
    """Summed over all ranks. Their caches are equal, so the fullest card sets the size."""
    own = first.of_rank(graph.ranks.index).free_bytes()
    return graph.ranks.count * graph.ranks.all_reduce_min(own)


def try_largest_step(graph: CudaGraph, vocab_size: int, tokens: int) -> bool:
    """Runs the largest step, so that every kernel is loaded before free memory is measured.

    Returns whether smaller steps give the same bits. That rests on the card's matrix instructions
    summing alike in every tile shape, which no manual promises.
    """
    ids = np.random.default_rng(0).integers(vocab_size, size=tokens).tolist()
    params = SamplingParams(max_tokens=1, temperature=1, top_k=2, top_p=0.5)
    sequence = Sequence(ids, params, credit=1, top_logprobs=1, guide=_AnyToken(vocab_size))
    sequence.blocks = blocks = list(range(blocks_for(tokens)))
    graph.allocate_cache(len(blocks))
    runner, plan = DeviceRunner(graph, vocab_size), [(sequence, Chunk(ids, 0, blocks, True))]
    runner.launch(plan)
    runner.read_out(plan).token(0, sequence)
    whole = graph.forward([Chunk(ids, 0, blocks, True, wants_all_logits=True)])[-1].tobytes()
    tails = (Chunk(ids[-n:], tokens - n, blocks, True) for n in _CHECKED_CHUNKS if n < tokens)
    if all(graph.forward([tail]).tobytes() == whole for tail in tails):
        return True
    log.warning(
        "on this card the logits depend on the batch, so answers are not promised to repeat, "
        "and nothing is speculated. Please report it, with the card's name."
    )
    return False
