"""Split workers as real processes, on gloo."""

import subprocess
import sys

import psutil
import pytest
import torch
import transformers

from harness.cluster import ROOT, SMOLLM, TOKENLOOM, alive, eventually, run
from harness.models.checkpoints import edit_weights, save_checkpoint, tiny_model

WORKER = [*TOKENLOOM, "worker"]
QUESTION = [{"role": "user", "content": "Why is the sky blue?"}]


def other_ranks(worker):
    return psutil.Process(worker.process.pid).children()


def greedy_in_transformers(tokens):
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM)
    prompt = tokenizer.apply_chat_template(
        QUESTION, add_generation_prompt=True, return_tensors="pt"
    )
    output = model.generate(**prompt, max_new_tokens=tokens, do_sample=False)
    return output[0, -tokens:].tolist()


@pytest.mark.slow
def test_three_ranks_answer_as_transformers_does_and_their_stream_outlives_one(cluster):
    (split,) = cluster.workers(1, SMOLLM, "--tensor-parallel", 3, command=WORKER)
    client, ranks = cluster.client(replica_wait=200), other_ranks(split)
    answer = client.chat(QUESTION, temperature=0, max_tokens=24).result()
    assert list(answer.token_ids) == greedy_in_transformers(24)
    assert len(ranks) == 2 and len(client.workers()) == 1
    for process in (psutil.Process(split.process.pid), *ranks):
        listening = [c.laddr.ip for c in process.net_connections() if c.status == "LISTEN"]
        assert listening and all(ip.endswith("127.0.0.1") for ip in listening)

    options = {"seed": 1, "temperature": 1, "max_tokens": 60, "ignore_eos": True}
    generation = client.chat(QUESTION, **options)
    next(generation)
    ranks[0].kill()
    cluster.workers(1, SMOLLM, command=WORKER)

    moved = generation.result()
    assert moved.token_ids == client.chat(QUESTION, **options).result().token_ids
    assert not moved.inexact
    assert split.wait() == 1 and "Traceback" not in split.log
    assert f"error: rank 1 (process {ranks[0].pid}) has ended: it was killed" in split.log
    eventually(lambda: not alive(ranks[1]))


@pytest.mark.slow
def test_an_idle_worker_ends_with_a_rank_and_leaves_no_frozen_one_behind(cluster, tmp_path):
    folder = save_checkpoint(tmp_path, tiny_model(num_key_value_heads=3))
    (worker,) = cluster.workers(1, folder, "--tensor-parallel", 3, command=["setsid", *WORKER])
    killed, frozen = other_ranks(worker)
    frozen.suspend()
    eventually(lambda: frozen.status() == psutil.STATUS_STOPPED)

    killed.kill()

    assert worker.wait() == 1 and f"(process {killed.pid}) has ended" in worker.log
    eventually(lambda: not alive(frozen))


def test_a_fault_in_another_ranks_shard_is_named(tmp_path):
    name = "model.layers.1.mlp.up_proj.weight"
    edit_weights(save_checkpoint(tmp_path), lambda weights: weights[name][-1].fill_(torch.nan))

    result = run("worker", tmp_path, "--tensor-parallel", 2, "--port", 0)

    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert f"NaN or infinite values: {name}" in result.stderr


@pytest.mark.triton
@pytest.mark.skipif(torch.cuda.is_available(), reason="tests on a card take its place")
@pytest.mark.slow
def test_the_gpu_path_on_two_ranks(tmp_path, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=":")
    program = "import sys, tests.support.cuda.split_gpu as it; it.main(sys.argv[1])"

    result = subprocess.run(
        [sys.executable, "-c", program, tmp_path], capture_output=True, text=True
    )

    assert result.returncode == 0, result.stderr
    whole, split = result.stdout.splitlines()
    assert split == whole and whole.count(",") == 3
