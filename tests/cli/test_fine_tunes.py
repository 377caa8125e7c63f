"""Checkpoints that break other servers, through real workers."""

import socket

import pytest
import sentencepiece
import torch

from harness.cluster import TOKENLOOM, eventually, free_port, run
from harness.models import vocabulary
from harness.models.checkpoints import edit_json, save_checkpoint, save_vicuna, tiny_model

WORKER = [*TOKENLOOM, "worker"]
HI = [{"role": "user", "content": "Hi"}]


@pytest.mark.slow
def test_a_merged_mistral_is_the_same_in_the_cli_and_the_api_or_is_never_listed(cluster, tmp_path):
    model = tiny_model("mistral", dtype=torch.bfloat16, max_position_embeddings=1024)
    model.model.layers[0].mlp.down_proj.weight *= 3e4  # overflows float16
    model.lm_head.weight[: vocabulary.byte_ids("A")[0]] = 0  # never ends its turn
    folder = save_checkpoint(tmp_path / "Med-Tuning", model, vocabulary.pretrained(None))
    edit_json(folder / "config.json", dtype="float16", _name_or_path="org/Mistral-7B-Instruct")
    model.model.layers[1].mlp.up_proj.weight[3, 3] = torch.nan
    broken = cluster.worker(save_checkpoint(tmp_path / "broken", model), command=WORKER)
    cluster.workers(1, folder, command=WORKER)
    gateway, client = cluster.gateway(), cluster.client()

    def api(**limit):
        create = gateway.openai().chat.completions.create
        return create(model="Med-Tuning", messages=HI, temperature=0, **limit)

    short, unlimited = api(max_tokens=30), api()
    options = ["--registry", cluster.addresses, "--temperature", 0, "--max-tokens", 30]
    cli = run("chat", *options, input="Hi")

    prompt = vocabulary.pretrained()("[INST] Hi [/INST]")["input_ids"]
    assert prompt[0] == vocabulary.BOS and client.tokenize(HI) == prompt
    assert short.usage.prompt_tokens == unlimited.usage.prompt_tokens == len(prompt)
    assert unlimited.usage.total_tokens == 1024
    assert letters(cli.stdout) == letters(short.choices[0].message.content) != ""
    assert broken.wait() == 1 and "registered" not in broken.log
    assert "model.layers.1.mlp.up_proj.weight" in broken.log.splitlines()[-1]
    assert [entry.id for entry in gateway.openai().models.list()] == [str(folder), "Med-Tuning"]


def letters(text):
    return "".join(filter(str.isalpha, text))


@pytest.mark.slow
def test_vicuna_starts_behind_a_proxy_before_its_registry(cluster, tmp_path):
    folder, port = tmp_path / "vicuna-7b-v1.3", free_port()
    reference = save_vicuna(folder).float()
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        url = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        env = dict.fromkeys(("http_proxy", "https_proxy", "grpc_proxy"), url)
        command = [*WORKER, folder, "--port", 0, "--registry", f"127.0.0.1:{port}"]
        worker = cluster.start(command, env=env | {"no_proxy": "", "NO_PROXY": ""})
        worker.logged("will keep trying")
        cluster.registry(port=port)
        worker.logged("registered with")

    generation = cluster.client().chat(HI, temperature=0, max_tokens=8, ignore_eos=True)

    text = (
        "A chat between a curious user and an artificial intelligence assistant. The assistant "
        "gives helpful, detailed, and polite answers to the user's questions. USER: Hi ASSISTANT:"
    )
    ids = [1, *sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model")).encode(text)]
    expected = reference.generate(torch.tensor([ids]), max_new_tokens=8, eos_token_id=None)
    assert list(generation.accepted.prompt_token_ids) == ids
    assert generation.result().token_ids == expected[0, -8:].tolist()
    assert "pad_token" not in worker.log


@pytest.mark.slow
def test_a_stream_on_the_generic_path_outlives_its_worker(cluster, tmp_path):
    folder = save_checkpoint(tmp_path / "mamba", tiny_model("mamba"))
    workers = cluster.workers(2, folder, "--threads", 1, command=WORKER)
    client = cluster.client()
    eventually(lambda: len(client.workers()) == 2)
    options = {"seed": 1, "max_tokens": 200, "ignore_eos": True, "top_k": 5}
    expected = client.chat(HI, **options).result()
    generation = client.chat(HI, **options)
    next(generation)

    next(w for w in workers if w.address == generation.accepted.worker_address).kill()

    result = generation.result()
    assert result.token_ids == expected.token_ids and result.inexact and not expected.inexact
