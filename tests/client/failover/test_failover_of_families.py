"""Real workers with windows, experts, recurrences or 4-bit weights take over from a lost one."""

import pytest

from harness.cluster import TOKENLOOM, eventually
from harness.models.checkpoints import save_checkpoint, tiny_model
from harness.models.gguf_files import mixed_types, save_gguf

FAMILIES = {
    "gemma3_text": {"sliding_window": 21, "layer_types": ["sliding_attention", "full_attention"]},
    "qwen3_moe": {},
    "qwen3_5_text": {},
}
PROMPT = [40 + index * 7 % 53 for index in range(45)]
OPTIONS = {"seed": 5, "temperature": 1, "max_tokens": 200, "ignore_eos": True, "logprobs": 0}


@pytest.mark.slow
@pytest.mark.parametrize("family", [*FAMILIES, "gguf"])
def test_the_tokens_and_logprobs_are_those_of_an_undisturbed_stream(cluster, tmp_path, family):
    if family == "gguf":
        folder = save_gguf(tmp_path / "m.gguf", types=mixed_types)
    else:
        folder = save_checkpoint(tmp_path, tiny_model(family, **FAMILIES[family]))
    command = [*TOKENLOOM, "worker", str(folder), "--engine", "tuned", "--threads", "1"]
    workers = {worker.address: worker for worker in cluster.workers(2, command=command)}
    client = cluster.client()
    eventually(lambda: len(client.workers()) == 2)
    expected = client.complete(PROMPT, **OPTIONS).result()
    generation = client.complete(PROMPT, **OPTIONS)
    next(generation)  # its credit ends before its answer does

    workers[generation.accepted.worker_address].kill()

    result = generation.result()
    assert (result.token_ids, result.logprobs) == (expected.token_ids, expected.logprobs)
    assert generation.moves and not result.inexact
