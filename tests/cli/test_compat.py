"""The command lines of TGI and FastChat."""

import shlex

import pytest
import text_generation

from harness.cluster import TOKENLOOM, Gateway, eventually, free_port, run
from tokenloom_cli.compat import fastchat, tgi
from tokenloom_service.process import ServiceError


def launcher(line, **environment):
    return tgi.translate(shlex.split(line), environment, {"--port", "--host", "--api-keys"})


def program(line):
    name, *arguments = shlex.split(line)
    return fastchat.translate(name, arguments)


@pytest.mark.slow
def test_the_launcher_with_an_adapter(cluster, tmp_path):
    from harness.models.checkpoints import save_adapter

    adapter, _ = save_adapter(tmp_path)
    port = free_port()
    line = [
        "--model-id",
        tmp_path / "base",
        "--num-shard",
        1,
        "--port",
        port,
        "--trust-remote-code",
    ]
    env = {
        "MAX_TOTAL_TOKENS": "64",
        "LORA_ADAPTERS": f"mine={adapter}",
        "HOSTNAME": "pod-7",
        "MAX_BEST_OF": "2",
        "TOKENLOOM_IDLE_TIMEOUT": "1h",  # the first reply must have its details all the same
    }
    server = cluster.start([*TOKENLOOM, "serve", *line], Gateway, env=env)
    server.logged("tokenloom is ready")

    def tokens(**parameters):
        body = {"inputs": "Hi", "parameters": {"details": True, "max_new_tokens": 4} | parameters}
        return server.post("/generate", body).json()["details"]["tokens"]

    client = text_generation.Client(f"http://127.0.0.1:{port}", timeout=200)
    base = client.generate("Hi", max_new_tokens=4)
    assert (
        [token.model_dump() for token in base.details.tokens]
        == tokens()
        != tokens(adapter_id="mine")
    )
    assert server.get("/info").json()["max_total_tokens"] == 64
    assert "--max-best-of has no effect" in server.log


@pytest.mark.slow
def test_fastchats_three_programs_and_its_cli(cluster, tiny_checkpoint):
    port, worker_port = free_port(), free_port()
    controller = ["--controller", f"http://localhost:{port}"]
    registry = cluster.start(
        [*TOKENLOOM, "controller", "--port", port, "--dispatch-method", "lottery"]
    )
    worker = [
        *(
            "--model-path",
            tiny_checkpoint,
            "--model-name",
            "gpt-3.5-turbo,other",
            "--device",
            "cpu",
        ),
        *(
            "--port",
            worker_port,
            "--worker",
            f"http://localhost:{worker_port}",
            "--conv-template",
            "raw",
        ),
    ]
    cluster.start([*TOKENLOOM, "model_worker", *worker, *controller])
    api = [*TOKENLOOM, "openai_api_server", "--host", "localhost", "--port", 0, "--api-keys", "k"]
    gateway = cluster.start([*api, *controller], Gateway)
    eventually(lambda: gateway.get("/health").status_code == 200, 120)

    reply = gateway.openai("k").chat.completions.create(
        model="gpt-3.5-turbo", messages=[{"role": "user", "content": "Hi"}], max_tokens=3
    )
    line = ["--model", "other", "--max-new-tokens", 3, "--style", "programmatic"]
    cli = run(
        "cli",
        *line,
        "--registry",
        f"localhost:{port}",
        input="a\nb __END_OF_A_MESSAGE_47582648__\n",
    )

    assert reply.usage.prompt_tokens == 3
    assert cli.stdout.startswith("[!OP:USER]: a\nb\n[!OP:ASSISTANT]: ")
    assert "warning: as in FastChat" in registry.log and "--dispatch-method has no" in registry.log


def test_the_launchers_variables_count_only_on_its_own_line():
    variables = {"MODEL_ID": "org/m", "PORT": "80", "TRUST_REMOTE_CODE": "false", "ENV": "prod"}

    ours, theirs = launcher("--port 1 mine", **variables), launcher("--port 1", **variables)

    assert (ours.arguments, ours.defaults, ours.notes) == (["serve", "--port=1", "mine"], {}, [])
    assert theirs.arguments == ["serve", "--port=1", "--", "org/m"]
    assert theirs.defaults == {"port": "80", "grpc_port": 0}


def test_a_key_that_looks_like_one_of_their_flags_stays_a_key():
    assert launcher("m --api-keys -esecret").arguments == ["serve", "m", "--api-keys=-esecret"]


def test_a_typed_flag_wins_over_our_variable(cluster):
    command = [*TOKENLOOM, "openai_api_server", "--port", 0, "--api-keys", "new"]
    command += ["--controller-address", cluster.addresses]
    gateway = cluster.start(command, Gateway, env={"TOKENLOOM_API_KEYS": "old"})

    statuses = [
        gateway.get("/v1/models", headers={"x-api-key": k}).status_code for k in ("old", "new")
    ]

    assert statuses == [401, 200]


def test_the_launchers_monitoring_flags_are_mapped():
    flags = launcher("--model-id m --prometheus-port 9000 --json-output --otlp-service-name mine")
    variables = launcher("--model-id m", OTLP_ENDPOINT="http://collector:4317")

    assert flags.options == {"model": "m", "metrics_port": "9000", "log_format": "json"}
    assert flags.environment == {"OTEL_SERVICE_NAME": "mine"}
    assert variables.defaults["otlp_endpoint"] == "http://collector:4317"


def test_flags_are_mapped():
    origins = "--cors-allow-origin a --cors-allow-origin=b"
    mapped = launcher(
        f"--model-id=m --hostname 0.0.0.0 -p 80 --max-concurrent-requests 128 {origins}"
    )
    wild = program("model_worker --controller http://0.0.0.0:1/ --worker http://0.0.0.0:2")

    assert mapped.options == {
        "model": "m",
        "host": "0.0.0.0",
        "port": "80",
        "cors_origins": "a,b",
        "max_running": 64,
        "max_waiting": 64,
    }
    assert program("model_worker --load-8bit").options["quantize"] == "int8"
    assert launcher("--model-id m --quantize eetq").options["quantize"] == "int8"
    assert launcher("m --quantize int8 --speculate 2").arguments == [
        *("serve", "--quantize=int8", "m", "--speculate", "2")
    ]
    assert wild.options["registry"] == "127.0.0.1:1" and "advertise" not in wild.options
    assert program("""openai_api_server --allowed-origins '["*"]'""").options["cors_origins"] == "*"


def test_shards_and_gpus_become_ranks():
    by_flag = launcher("--model-id m --num-shard 4", SHARDED="true")
    by_variable = launcher("--model-id m --sharded true", NUM_SHARD="2")
    by_cards = launcher("--model-id m --sharded true", CUDA_VISIBLE_DEVICES="0,1,3")

    assert by_flag.arguments == ["serve", "--tensor-parallel=4", "--", "m"]
    assert [t.defaults["tensor_parallel"] for t in (by_variable, by_cards)] == [2, 3]
    assert program("model_worker --num-gpus 2").options == {"tensor_parallel": 2}
    assert program("cli --num-gpus 0").options == {"tensor_parallel": 1}


@pytest.mark.parametrize(
    ("translate", "line", "named"),
    [
        (launcher, "--model-id m --num-shard 2 --sharded false", "contradicts --num-shard 2"),
        (launcher, "--model-id m --sharded true", "needs --num-shard"),
        (program, "vllm_worker --model-path a", "--upstream URL"),
        (launcher, "--model-id m --quantize fp8", "--quantize fp8"),
        (launcher, "--model-id m --kv-cache-dtype fp8_e5m2", "use int8"),
        (launcher, "--model-id m --max-concurrent-requests many", "'many'"),
        (program, "model_worker --enable-xft", "--enable-xft"),
        (program, "model_worker --cpu-offloading", "--cpu-offloading"),
        (program, "model_worker --controller https://a:1", "--mesh-ca"),
        (program, "multi_model_worker --model-path a", "serve A B"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_honoured_is_refused_by_name(translate, line, named):
    with pytest.raises(ServiceError, match=named):
        translate(line)


def test_none_of_it_is_in_the_help():
    text = run("--help").stdout + run("serve", "--help").stdout

    assert "--workers" in text
    assert not any(word in text for word in ("model_worker", "--model-id", "--lora"))
