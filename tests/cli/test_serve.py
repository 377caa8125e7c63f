"""`tokenloom serve` with a real model, as its users meet it."""

import json
import signal
import subprocess

import psutil
import pytest
import torch
import transformers

from harness.cluster import SMOLLM, TOKENLOOM, Cluster, Gateway, alive, eventually, free_port, run
from tests.support.programs import require

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


def serve(cluster, *arguments, **options):
    command = [*TOKENLOOM, "serve", *arguments, "--port", 0, "--grpc-port", 0]
    server = cluster.start(command, Gateway, **options)
    server.logged("tokenloom is ready")
    return server


def children(server, role=None):
    found = psutil.Process(server.process.pid).children()
    return [child for child in found if alive(child) and (not role or role in child.cmdline())]


@pytest.fixture(scope="module")
def server():
    with Cluster() as cluster:
        yield serve(cluster, SMOLLM)


def test_greedy_output_equals_transformers_in_float32(server, cluster):
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM)
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    client = cluster.client(server.grpc_address)
    texts = [
        "What is the capital of France?",
        "Write a poem about 鲸.",
        "Count on: " + "1 2 3 " * 50,
    ]
    chats = [[{"role": "user", "content": text}] for text in texts]

    generations = [client.chat(chat, temperature=0, max_tokens=32) for chat in chats]

    for chat, result in zip(chats, [g.result() for g in generations], strict=True):
        prompt = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        )
        output = model.generate(**prompt, do_sample=False, max_new_tokens=32)
        expected = output[0, prompt["input_ids"].shape[1] :].tolist()
        assert result.token_ids == expected
        assert result.text == tokenizer.decode(expected, skip_special_tokens=True)


def test_the_openai_client_streams(server):
    chunks = server.openai().chat.completions.create(
        model="SmolLM2-135M-Instruct", messages=QUESTION, temperature=0, stream=True
    )
    texts = [chunk.choices[0].delta.content or "" for chunk in chunks]

    assert len(texts) > 5 and "Paris" in "".join(texts)


def test_grpcurl_streams(server):
    request = json.dumps(
        {"spec": {"chat": {"messages": QUESTION}, "parameters": {"temperature": 0}}}
    )
    method = "tokenloom.v1.GenerateService/Stream"

    output = subprocess.check_output(
        [require("grpcurl"), "-plaintext", "-d", request, server.grpc_address, method], text=True
    )

    assert '" Paris"' in output and "FINISH_REASON_END_TOKEN" in output


def test_the_printed_curl_command_works(server):
    require("curl")
    reply = subprocess.check_output(server.logged(r"curl .*")[0], shell=True)

    assert json.loads(reply)["choices"][0]["message"]["content"]


def test_status_and_chat_use_the_running_mesh(server):
    mesh = ["--registry", server.grpc_address]

    table, as_json = run("status", *mesh), run("status", "--json", *mesh)
    chat = run(
        "chat",
        "--temperature",
        0,
        "--max-tokens",
        20,
        *mesh,
        input="Name a fruit.\n\n" + QUESTION[0]["content"],
    )

    assert SMOLLM in table.stdout and "ready" in table.stdout
    assert json.loads(as_json.stdout)["workers"][0]["id"] == server.workers()[0]["id"]
    assert "Paris" in chat.stdout.splitlines()[-1]


@pytest.mark.slow
def test_a_stream_outlives_its_only_worker(server, cluster):
    client = cluster.client(server.grpc_address)
    options = {"seed": 4, "max_tokens": 200, "ignore_eos": True, "repetition_penalty": 1.1}
    expected = client.chat("Hi", cache_salt="a", **options).result()
    generation = client.chat("Hi", cache_salt="b", **options)
    next(generation)

    children(server, "worker")[0].kill()

    assert generation.result() == expected
    assert "restarting worker" in server.log


@pytest.mark.parametrize("role", ["registry", "gateway"])
def test_a_crashed_child_comes_back_on_its_port(server, role):
    children(server, role)[0].kill()

    eventually(lambda: server.log.count(f"{role}: ready on") == 2)

    eventually(lambda: server.get("/health").status_code == 200)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=repr)
def test_no_process_outlives_serve_even_while_it_loads(cluster, tiny_checkpoint, number):
    server = cluster.start([*TOKENLOOM, "serve", tiny_checkpoint, "--port", 0, "--grpc-port", 0])
    server.logged("gateway: ready")
    processes = children(server)

    server.signal(number)

    eventually(lambda: not any(map(alive, processes)))
    assert len(processes) == 4
    assert server.wait() == (0 if number == signal.SIGINT else -number)
    assert "Traceback" not in server.log


@pytest.mark.slow
def test_options_and_variables_reach_the_children_and_sigterm_drains(cluster, tiny_checkpoint):
    env = {
        "TOKENLOOM_MAX_MODEL_LEN": "64",
        "TOKENLOOM_MESH_TOKEN": "hush",
        "TOKENLOOM_PROCESSES": "2",
        "TOKENLOOM_GATEWAY_PORT": "tcp://x",
    }
    server = serve(cluster, tiny_checkpoint, "--workers", 2, "--name", "a,b", env=env)
    processes = psutil.Process(server.process.pid).children(recursive=True)

    assert len(children(server, "gateway")[0].children()) == 2
    assert [worker["models"] for worker in server.workers()] == [["a", "b"]] * 2
    assert server.openai().models.retrieve("b").max_model_len == 64
    assert not any("hush" in " ".join(process.cmdline()) for process in processes)
    server.signal(signal.SIGTERM)
    assert server.wait() == 0
    assert not any(map(alive, processes))


@pytest.mark.slow
def test_a_child_that_never_got_ready_ends_serve_with_the_cause(server, tmp_path):
    missing = run("serve", tmp_path / "missing", "--port", 0, "--grpc-port", 0)
    taken = run("serve", SMOLLM, "--port", server.port, "--grpc-port", 0)

    assert (missing.returncode, taken.returncode) == (1, 1)
    assert "missing is not a folder" in missing.stderr.splitlines()[-1]
    assert "port in use" in taken.stderr.splitlines()[-1]


def test_status_without_a_mesh_says_where_it_looked():
    address = f"127.0.0.1:{free_port()}"

    done = run("status", "--registry", address)

    assert done.returncode == 1 and address in done.stderr and "Traceback" not in done.stderr
