"""The store, under compose and in the chart's pods. A stub worker on this machine spares torch."""

import json
from contextlib import closing, contextmanager

import httpx2
import openai
import pytest

from deploy.checks.chat import answer
from deploy.checks.pods import Pods
from deploy.checks.project import Project
from harness.cluster import DIRECT, STUB_WORKER, Service, eventually
from harness.postgres import Postgres
from harness.stub_worker import script
from tests.support.deployments import chart_objects

pytestmark = pytest.mark.timeout(1800)

KEY = "compose-key"
SLIM = ("registry", "store", "gateway")


@pytest.fixture(scope="module")
def built(engine, tmp_path_factory):
    folders = map(tmp_path_factory.mktemp, ("clone", "no-models"))
    with closing(Project(engine, *folders)) as project:
        project.compose("build", *SLIM)
        yield project


@contextmanager
def stub_worker(registry, token, host):
    flags = ["--registry", f"{registry.address}:21001", "--host", host, "--port", 0]
    with closing(Service([*STUB_WORKER, *flags], {"TOKENLOOM_MESH_TOKEN": token})) as worker:
        worker.logged("registered with")
        yield


@contextmanager
def stack(project, **settings):
    """Yields the gateway. The volumes stay."""
    try:
        project.configure(API_KEYS=KEY, **settings)
        project.compose("up", "--detach", "--no-deps", "--wait", "registry", "store")
        project.compose("up", "--detach", "--no-deps", "gateway")
        registry, gateway = map(project.container, ("registry", "gateway"))
        token = registry.execute("cat", "/mesh/token").stdout.strip()
        with stub_worker(registry, token, project.engine.host_address(project.network)):
            eventually(lambda: gateway.healthy, 120)
            yield gateway
    finally:
        project.down()


def client_of(gateway, key=KEY):
    url, http = f"{gateway.url(8000)}/v1", httpx2.Client(**DIRECT)
    return openai.OpenAI(base_url=url, api_key=key, max_retries=0, http_client=http)


def respond(client, text, **fields):
    (model,) = client.models.list()
    return client.responses.create(model=model.id, input=script(text), **fields)


def chats(gateway, key=KEY):
    return answer(gateway, key, messages=[{"role": "user", "content": script("Hi")}]) == "Hi"


def stored_text(client, response):
    """Waits for a store that has just started, and for a background response to end."""

    def finished():
        try:
            found = client.responses.retrieve(response.id)
        except openai.InternalServerError:
            return None
        return found.status == "completed" and found.output_text

    return eventually(finished, 60)


def test_a_response_outlives_a_recreated_store_and_down(built):
    with stack(built) as gateway:
        client, old = client_of(gateway), built.container("store")
        kept, later = respond(client, "Kept"), respond(client, "Later", background=True)
        assert stored_text(client, later) == "Later"  # so the store reaches the mesh
        assert "storing in /data/tokenloom/store.sqlite, for 7d" in old.log
        file = old.execute("stat", "--format=%u %a", "/data/tokenloom/store.sqlite")
        assert file.stdout == "10001 600\n"

        assert old.stop() == 0
        assert chats(gateway)
        built.compose("up", "--detach", "--no-deps", "--force-recreate", "--wait", "store")

        assert built.container("store").id != old.id
        assert stored_text(client, kept) == "Kept"

    with stack(built) as gateway:
        assert stored_text(client_of(gateway), kept) == "Kept"


def test_the_store_refuses_the_token_that_workers_have(built):
    call = """
import grpc, sys
get = grpc.insecure_channel("store:21003").unary_unary("/tokenloom.v1.StoreService/GetResponse")
try:
    get(b"", metadata=[("authorization", f"Bearer {open(sys.argv[1]).read().strip()}")])
except grpc.RpcError as error:
    print(error.code().name, end="")
"""
    with stack(built) as gateway:
        registry = built.container("registry")

        assert gateway.execute("python", "-c", call, "/store/token").stdout == "NOT_FOUND"
        assert registry.execute("python", "-c", call, "/mesh/token").stdout == "UNAUTHENTICATED"
        assert registry.execute("ls", "/store", "/data").stdout.split() == ["/data:", "/store:"]


def test_with_no_database_the_stack_works_and_stores_nothing(built):
    with stack(built, TOKENLOOM_DATABASE="none") as gateway:
        client, store = client_of(gateway), built.container("store")

        assert chats(gateway) and respond(client, "Gone").output_text == "Gone"
        with pytest.raises(openai.BadRequestError, match="--database none"):
            respond(client, "Later", background=True)
        assert store.healthy and built.engine.inspect(store.id)["RestartCount"] == 0


def test_the_charts_stores_share_a_database_and_outlive_its_loss(built):
    with Pods(built, {}, {}) as pods:
        host = built.engine.host_address(pods.network)
        postgres = pods.enter_context(Postgres(host))
        store = json.dumps({"databaseUrl": postgres.new_database()})
        pods.upgrade(chart_objects("--set-json", f"store={store}"))
        registry, first = map(pods.start, ["t-registry", "t-store"])
        pods.enter_context(stub_worker(registry, pods.secret("t-secrets", "mesh-token"), host))
        gateway, key = pods.start("t-gateway"), pods.secret("t-secrets", "api-keys")
        client = client_of(gateway, key)
        later = respond(client, "Later", background=True)

        second = pods.start("t-store")
        assert first.stop() == 0
        assert stored_text(client, later) == "Later"

        postgres.crash()
        readiness = ["python", "/opt/healthcheck.py", 21003]
        eventually(lambda: second.execute(*readiness, check=False).stderr == "NOT_SERVING\n")
        assert chats(gateway, key)
        postgres.start()
        assert stored_text(client, later) == "Later"
