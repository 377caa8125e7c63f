"""`docker compose up` with two workers, from a clone that only its owner can read."""

from contextlib import contextmanager

import httpx2
import pytest

from deploy.checks.chat import LONG_CONTEXT, answer, chat, status_for, text_of
from harness.cluster import DIRECT, eventually

pytestmark = pytest.mark.timeout(1800)  # a first build downloads torch

KEY = "compose-key"
LONG = {"max_tokens": 200, "ignore_eos": True}


@pytest.fixture(scope="module")
def started(project):
    project.configure(API_KEYS=KEY)
    project.compose("up", "--detach", "--wait", "--scale", "worker=2")
    yield project
    project.down()


@pytest.fixture
def stack(started):
    """Whole again, whatever the last test did to it."""

    def whole():
        workers = started.containers("worker")
        addresses = sorted(f"{worker.address}:21002" for worker in workers)
        return all(worker.healthy for worker in workers) and started.listed() == addresses

    eventually(whole, 300)
    return started


@pytest.fixture(scope="module")
def undisturbed(started):
    return answer(started.container("gateway"), KEY, **LONG)


def test_once_up_has_waited_the_stack_answers_those_who_have_its_key(started):
    gateway = started.container("gateway")

    assert len(started.listed()) == 2
    assert "Paris" in answer(gateway, KEY, max_tokens=12)
    assert status_for(gateway, "wrong") == 401


def test_the_mesh_demands_the_generated_token(stack):
    gateway = stack.container("gateway")

    token = gateway.execute("stat", "--format=%u %a", "/mesh/token")
    stranger = gateway.execute(
        "env", "TOKENLOOM_MESH_TOKEN_FILE=", "tokenloom", "status", check=False
    )

    assert token.stdout == "10001 600\n"
    assert "mesh token is missing" in stranger.stderr


def test_kernels_are_cached_in_the_volume(stack):
    worker = stack.containers("worker")[0]

    assert worker.execute("find", "/cache/tokenloom/kernels", "-name", "*.nbc").stdout


def test_a_worker_copies_a_long_context_to_the_other(stack):
    workers = {worker.address: worker for worker in stack.containers("worker")}

    with chat(stack.container("gateway"), KEY, messages=LONG_CONTEXT, **LONG) as (stream, address):
        next(stream)
        (standby,) = (worker for at, worker in workers.items() if at != address)

        eventually(lambda: standby.gauge("cache_copied_tokens") > 1000, 120)


def require_image(engine, dockerfile):
    engine.require_image(dockerfile.read_text().split()[1])


def test_prometheus_finds_every_replica(stack):
    require_image(stack.engine, stack.folder / "deploy/prometheus/Dockerfile")
    stack.compose("up", "--detach", "prometheus")
    prometheus = stack.container("prometheus")
    prometheus.logged("ready to receive web requests")
    url = f"{prometheus.url(9090)}/api/v1/query?query=up==1"

    def scraped():
        series = httpx2.get(url, **DIRECT).json()["data"]["result"]
        return sorted(one["metric"]["service"] for one in series)

    eventually(lambda: scraped() == ["gateway", "registry", "store", "worker", "worker"], 60)


def test_grafanas_user_can_read_its_files(stack):
    folder = stack.folder / "deploy/grafana"
    require_image(stack.engine, folder / "Dockerfile")
    files = [path for path in folder.glob("*/**/*") if path.is_file()]
    paths = [f"/etc/grafana/{path.relative_to(folder)}" for path in files]
    stack.compose("build", "grafana")

    read = stack.compose("run", "--rm", "--entrypoint", "cat", "grafana", *paths)

    assert files and read.stdout == "".join(path.read_text() for path in files)


def test_a_recreated_registry_is_found(stack):
    old, workers = stack.container("registry"), stack.listed()

    stack.compose("up", "--detach", "--wait", "--no-deps", "--force-recreate", "registry")

    assert stack.container("registry").id != old.id
    eventually(lambda: stack.listed() == workers)


@contextmanager
def fault(stack, name, worker):
    disconnect = ["network", "disconnect", stack.network]
    connect = ["network", "connect", "--alias=worker", stack.network]
    begin, end = {
        "kill": (["kill"], ["start"]),
        "stop": (["stop"], ["start"]),
        "pause": (["pause"], ["unpause"]),
        "cut": (disconnect, connect),
    }[name]
    stack.engine.docker(*begin, worker.id)
    try:
        yield
    finally:
        stack.engine.docker(*end, worker.id)


@pytest.mark.parametrize("name", ["pause", "cut", "stop", "kill"])
def test_a_stream_keeps_its_tokens_through_the_loss_of_its_worker(stack, undisturbed, name):
    workers = {worker.address: worker for worker in stack.containers("worker")}

    with chat(stack.container("gateway"), KEY, **LONG) as (stream, address):
        chunks = [next(stream) for _ in range(3)]
        lost = workers.pop(address)
        with fault(stack, name, lost):
            chunks += stream
            exit_code = lost.state["ExitCode"]

    (replica,) = workers
    move = [chunk["tokenloom_move"] for chunk in chunks if "tokenloom_move" in chunk][-1]
    assert move["position"] > 0 and move["worker_address"] == f"{replica}:21002"
    assert text_of(chunks) == undisturbed
    if name == "stop":
        assert exit_code == 0 and "with 1 generations to hand over" in lost.log


def test_a_gateway_without_a_model_fails_its_health_check(stack):
    gateway = stack.container("gateway")
    _, *command = stack.engine.inspect(gateway.id)["Config"]["Healthcheck"]["Test"]

    stack.compose("stop", "worker")
    try:
        eventually(lambda: gateway.execute(*command, check=False).stderr == "NOT_SERVING\n")
    finally:
        stack.compose("start", "worker")
