"""Draws from known logits on the card, against the CPU's sampler and torch's softmax."""

from typing import Any

import numpy as np
import torch

from tokenloom_worker.batch import Floats
from tokenloom_worker.engine.sampling.adjustments import adjustments_for
from tokenloom_worker.engine.sampling.device_sampler import DeviceSampler, Draw, LogprobQuery
from tokenloom_worker.engine.sampling.sampler import sample
from tokenloom_worker.engine.sequence import SamplingParams, Sequence
from tokenloom_worker.kernels.cuda.graph import CudaGraph

# Only these few tokens have any weight, and they are spread over the whole vocabulary. So a seed
# picks the same candidate for every model, and no rounding can move a draw to a neighbour.
_CANDIDATES = (1.0, 2.0, 0.5, 1.5, 1.5, 0.0, 2.25, 1.75)
_ALL_OTHERS = -100.0
_CASES: dict[str, dict[str, Any]] = {
    "a greedy choice": {},
    "a temperature": {"temperature": 1.5},
    "top_k": {"temperature": 2.0, "top_k": 4},
    "top_p": {"temperature": 1.0, "top_p": 0.5},
    "min_p": {"temperature": 1.0, "min_p": 0.55},
    "typical_p": {"temperature": 1.0, "typical_p": 0.4},
    "penalties": {"presence_penalty": 0.2, "repetition_penalty": 1.1},
    "a grammar": {},
}
_ALTERNATIVES = 3
_LOGPROB_TOLERANCE = 1e-3  # a card's quick exponentials and logarithms are good to about 1e-6


class _AllBut:
    def __init__(self, token_id: int, vocab_size: int) -> None:
        self._mask = np.packbits(np.arange(vocab_size) != token_id, bitorder="little")

    def allowed(self) -> Any:
        return self._mask

    def advance(self, token_id: int) -> None:
        pass


def wrong_draw(graph: CudaGraph, vocab_size: int) -> str:
    """Describes the first wrong draw or log-probability. Empty if all are right."""
    logits = np.full(vocab_size, _ALL_OTHERS, np.float32)
    logits[np.linspace(0, vocab_size - 1, len(_CANDIDATES)).astype(int)] = _CANDIDATES
    # In the head's own buffer, whose rows may be wider than the vocabulary.
    raw = graph.logits[:1]
    raw[0, :vocab_size] = torch.from_numpy(logits).to(raw.device)
    sampler = DeviceSampler(graph.device, vocab_size, graph.sampled)
    for seed, case in enumerate(_CASES):
        sequence = _sequence(case, seed, logits)
        drawn = int(sampler.draw(raw, [Draw(0, sequence.params, adjustments_for(sequence))])[0])
        if drawn != (right := sample(logits.copy(), sequence)):
            return f"with {case}, token {drawn} is drawn where {right} is right"
    ids, logprobs = sampler.score(raw, [LogprobQuery(0, _ALTERNATIVES, token_id=vocab_size - 1)])
    exact = torch.from_numpy(logits).log_softmax(0)
    right_ids = [vocab_size - 1, *exact.topk(_ALTERNATIVES).indices.tolist()]
    errors = (logprobs[0, : len(right_ids)].cpu() - exact[right_ids]).abs()
    if ids[0, : len(right_ids)].tolist() != right_ids or not errors.max() < _LOGPROB_TOLERANCE:
        return "the log-probabilities are wrong"
    return ""


def _sequence(case: str, seed: int, logits: Floats) -> Sequence:
    best = int(logits.argmax())
    params = SamplingParams(max_tokens=2, seed=seed, **_CASES[case])
    guide = _AllBut(best, len(logits)) if case == "a grammar" else None
    return Sequence([0], params, credit=1, generated=[best], guide=guide)
