"""Sampling on the device, and steps that are planned ahead, against the CPU's engine."""

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

from harness.engine import all_outputs
from harness.models.checkpoints import served, tiny_model
from tests.support.cuda.gpu import DEVICE, moved_to_gpu
from tokenloom.internal import requests
from tokenloom_worker.batch import PENDING
from tokenloom_worker.engine.outputs import Read, Sampled, Scored
from tokenloom_worker.engine.sampling.adjustments import adjustments_for
from tokenloom_worker.engine.sampling.device_sampler import DeviceSampler, Draw
from tokenloom_worker.engine.sampling.sampler import sample
from tokenloom_worker.engine.sequence import SamplingParams, Sequence
from tokenloom_worker.kernels.cuda.device import Device
from tokenloom_worker.runtimes.pipeline.prepare import prepare
from tokenloom_worker.runtimes.pipeline.text_model import TextModel

pytestmark = pytest.mark.triton

PARAMS = [
    {},
    {"temperature": 1.0},
    {"temperature": 2.0, "top_k": 7},
    {"temperature": 1.2, "top_p": 0.3},
    {"temperature": 1.0, "top_p": 0},
    {"temperature": 1.5, "top_k": 30, "top_p": 0.8, "min_p": 0.05, "repetition_penalty": 1.3},
    {"temperature": 0.9, "typical_p": 0.5, "top_k": 40, "top_p": 0.95},
    {"presence_penalty": 2, "frequency_penalty": 1, "logit_bias": {7: 9.0}},
    {"min_tokens": 9, "ending_ids": frozenset(range(300))},
]


@pytest.mark.parametrize("ties", [False, True])
def test_draws_equal_the_cpus(ties):
    sequences = [
        Sequence(
            range(99),
            SamplingParams(max_tokens=99, seed=seed, **params),
            credit=1,
            generated=[7, 7],
        )
        for seed, params in enumerate(PARAMS * 2)
    ]
    logits = np.random.default_rng(1).normal(0, 2, (len(sequences), 610)).astype(np.float32)
    logits = logits.round() if ties else logits
    logits[:, 600:], logits[0, 5], logits[1, 5] = 99, np.nan, np.inf  # padding, and two bad rows
    sampled = torch.zeros(len(sequences), dtype=torch.int32, device=DEVICE)
    draws = [Draw(row, s.params, adjustments_for(s)) for row, s in enumerate(sequences)]
    sampler = DeviceSampler(Device(DEVICE), 600, sampled, lanes=256)

    drawn = sampler.draw(torch.tensor(logits, device=DEVICE), draws).tolist()

    expected = [sample(row[:600], s) for row, s in zip(logits, sequences, strict=True)]
    assert drawn == [-1 if token is None else token for token in expected]
    assert drawn[:2] == [-1, -1]


@pytest.mark.slow
def test_a_mixed_batch_gets_the_cpus_tokens_and_scores_with_steps_planned_ahead(tiny_checkpoint):
    cpu = served(tiny_checkpoint, device="cpu")
    gpu, launched = moved_to_gpu(cpu, tiny_model()), []
    launch = gpu.backend.network.launch
    gpu.backend.network.launch = lambda chunks, at: (launched.extend(chunks), launch(chunks, at))

    def run(model):
        guided = requests.completion_start("Hi", {"regex": "[a-c]{20}", "max_tokens": 4, "seed": 1})
        penalised = SamplingParams(max_tokens=4, temperature=1, seed=2, frequency_penalty=2)
        sequences = [
            prepare(guided, TextModel(model)).sequence,
            Sequence(range(5, 20), penalised, credit=9, top_logprobs=2),
            Sequence(
                [9, 8, 7], SamplingParams(max_tokens=2), credit=9, top_logprobs=1, first_unscored=0
            ),
            Sequence([9] * 6, SamplingParams(max_tokens=6, logit_bias={9: 99}), credit=9),
        ]
        sequences[0].credit = 9
        sequences.append(Sequence(range(30, 35), SamplingParams(max_tokens=1), credit=1))
        sequences[-1].picked_ids = (40, 41)
        outputs = [o for own in all_outputs(model, sequences, step_tokens=16) for o in own]
        scores = [o.score for o in outputs if isinstance(o, Sampled) and o.score]
        scores += [s for o in outputs if isinstance(o, Scored) for s in o.scores[1:]]
        scores += [other for score in scores for other in score.top]
        tokens = [o.token_id for o in outputs if isinstance(o, Sampled)]
        [picked] = [o.logits for o in outputs if isinstance(o, Read)]
        return tokens + [s.token_id for s in scores], [*picked, *(s.logprob for s in scores)]

    (tokens, logprobs), (expected_tokens, expected_logprobs) = run(gpu), run(cpu)

    assert tokens == expected_tokens
    np.testing.assert_allclose(logprobs, expected_logprobs, atol=1e-3)
    assert any(chunk.token_ids[0] == PENDING for chunk in launched)
