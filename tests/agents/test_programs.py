"""Real agents and SDKs, told only the URL, the key and the model. `make install-agents` gets them.

Each is asked a question that the model answers with a tool call. The tool's result holds the script
of the model's next answer, so that answer shows that the result arrived. A second turn follows.
"""

import json
import os
import signal
import subprocess
from contextlib import closing, suppress
from pathlib import Path

import pytest

from harness.cluster import ROOT, TOKENLOOM, Cluster, eventually, free_port
from harness.stub_worker import script
from harness.tools import call
from tests.support.pictures import RED
from tests.support.programs import require
from tests.support.upstreams.scripted_upstream import DONE, ScriptedUpstream, chunk, saying

pytestmark = pytest.mark.slow

PROGRAMS = Path(__file__).with_name("programs")
PACKAGES = PROGRAMS / "node_modules"
PYTHON = ROOT / ".venv-agents" / "bin" / "python"
KEY, MODEL = "a-key-for-agents", "stub"
KNOWN_TO_CODEX = "gpt-5.5"  # it offers apply_patch, a custom tool, only to the models that it knows
CONTEXT = 2**17  # the agents' instructions and tools are 50 KB, and a token here is a byte
THOUGHT = "<think>\nHm.\n</think>\n\n"
RESULT = script(f"{THOUGHT}It costs 42")
FOLLOW_UP = script("You are welcome")
CAT = call("exec_command", cmd="cat note.txt", yield_time_ms=30_000)
NO_TELEMETRY = {
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
}
CODEX_CONFIG = """
model = "{model}"
model_provider = "tokenloom"
model_providers.tokenloom = {{ name = "tokenloom", base_url = "{url}/v1", env_key = "MESH_KEY" }}

# These would call its maker's servers.
analytics.enabled = false
check_for_update_on_startup = false
features.plugins = false
"""


@pytest.fixture(scope="module")
def seeing_engine():
    with closing(ScriptedUpstream()) as engine:
        yield engine


@pytest.fixture(scope="module")
def gateway(tmp_path_factory, seeing_engine):
    require(PYTHON)
    with Cluster() as cluster:
        names = f"{MODEL},{KNOWN_TO_CODEX}"
        cluster.worker("--name", names, "--max-model-len", CONTEXT, "--blocks", 20_000)
        cluster.worker("--model", "short", "--max-model-len", 128, "--scores")
        cluster.worker("--upstream", seeing_engine.url, command=[*TOKENLOOM, "worker", "sees"])
        store = cluster.store(tmp_path_factory.mktemp("store"))
        gateway = cluster.gateway("--api-keys", KEY, "--store", store.address)
        eventually(lambda: len(list(gateway.openai(KEY).models.list())) == 4, seconds=200)
        yield gateway


@pytest.fixture
def run(gateway, tmp_path):
    """Runs a program in an empty home. Its proxy is a closed port, so it reaches only the mesh."""
    node, proxy = Path(require("node")), f"http://127.0.0.1:{free_port()}"
    clean = {"HOME": str(tmp_path), "PATH": f"{node.parent}:{os.defpath}", **NO_TELEMETRY}
    clean |= {"HTTP_PROXY": proxy, "HTTPS_PROXY": proxy, "NO_PROXY": "127.0.0.1"}
    (tmp_path / "note.txt").write_text(RESULT)

    def run(*command, fails=False, **variables):
        logged = len(gateway.log)
        with (tmp_path / "out").open("w") as out, (tmp_path / "err").open("w") as err:
            streams = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": err}
            options = {"cwd": tmp_path, "env": clean | variables, "start_new_session": True}
            process = subprocess.Popen(command, **streams, **options)
            try:
                process.wait(200)
            finally:
                with suppress(ProcessLookupError):  # a launcher's children would outlive it
                    os.killpg(process.pid, signal.SIGKILL)
        output, errors = (tmp_path / "out").read_text(), (tmp_path / "err").read_text()
        assert bool(process.returncode) == fails, output + errors
        # Some would hide a refusal, by asking again for less.
        assert fails or "status=400" not in gateway.log[logged:], gateway.log[logged:]
        return errors if fails else output

    return run


@pytest.fixture
def codex(run, gateway, tmp_path):
    (tmp_path / ".codex").mkdir()
    (tmp_path / ".codex/config.toml").write_text(CODEX_CONFIG.format(model=MODEL, url=gateway.url))
    command = [require(PACKAGES / ".bin/codex"), "exec", "--skip-git-repo-check", "--json"]

    def ask(*arguments):
        """The last message, and the conversation's usage."""
        events = list(map(json.loads, run(*command, *arguments, MESH_KEY=KEY).splitlines()))
        latest = {event.get("item", event)["type"]: event.get("item", event) for event in events}
        return latest["agent_message"]["text"], latest["turn.completed"]["usage"]

    return ask


def test_codex(codex, tmp_path):
    calls = [call("goals__get_goal"), CAT]

    first, before = codex(script(THOUGHT + "\n".join(calls)))
    second, after = codex("resume", "--last", FOLLOW_UP)

    assert (first, second) == ("It costs 42", "You are welcome")
    added = {name: after[name] - before[name] for name in ("input_tokens", "cached_input_tokens")}
    assert added["cached_input_tokens"] > 0.95 * added["input_tokens"]
    [session] = tmp_path.glob(".codex/sessions/**/*.jsonl")
    items = [json.loads(line)["payload"] for line in session.read_text().splitlines()]
    [id_] = [item["call_id"] for item in items if item.get("name") == "get_goal"]
    [result] = [item["output"] for item in items if "output" in item and item["call_id"] == id_]
    assert json.loads(result)["goal"] is None  # Codex found the tool in its namespace


def test_codex_applies_a_patch(codex, tmp_path):
    patch = '*** Begin Patch\n*** Add File: new.py\n+print("a\\tb")\n*** End Patch'
    calls = [call("apply_patch", input=patch), CAT]

    answer, _ = codex("-m", KNOWN_TO_CODEX, "-s", "workspace-write", script("\n".join(calls)))

    assert (answer, (tmp_path / "new.py").read_text()) == ("It costs 42", 'print("a\\tb")\n')


def test_claude_code(run, gateway, tmp_path):
    launcher = PACKAGES / "@anthropic-ai/claude-code/cli-wrapper.cjs"
    command = ["node", launcher, "--print", "--output-format", "json"]
    where = {"ANTHROPIC_BASE_URL": gateway.url, "ANTHROPIC_AUTH_TOKEN": KEY}
    where["ANTHROPIC_MODEL"] = MODEL
    search = call("ToolSearch", query="select:NotebookEdit", max_results=1)  # gives a reference
    read = call("Read", file_path=str(tmp_path / "note.txt"))

    first = json.loads(run(*command, script(f"{THOUGHT}{search}\n{read}"), **where))
    second = json.loads(run(*command, "--continue", FOLLOW_UP, **where))

    assert (first["result"], second["result"]) == ("It costs 42", "You are welcome")
    assert second["usage"]["cache_read_input_tokens"] > 20 * second["usage"]["input_tokens"]


@pytest.mark.parametrize("agent", ["codex", "claude"])
def test_an_agent_looks_at_a_screenshot(agent, run, codex, gateway, seeing_engine, tmp_path):
    (shot := tmp_path / "shot.png").write_bytes(RED)
    tool, field = ("view_image", "path") if agent == "codex" else ("Read", "file_path")
    function = {"name": tool, "arguments": json.dumps({field: str(shot)})}
    look = [chunk(tool_calls=[{"index": 0, "id": "a", "function": function}], finish="tool_calls")]

    def reply(body):
        if all(turn["role"] != "tool" for turn in body["messages"]):
            return [*look, DONE]
        return saying("A picture" if "data:image/" in json.dumps(body["messages"]) else "Nothing")

    seeing_engine.reply = reply
    if agent == "codex":
        answer, _ = codex("-m", "sees", "Look")
    else:
        launcher = PACKAGES / "@anthropic-ai/claude-code/cli-wrapper.cjs"
        where = {"ANTHROPIC_BASE_URL": gateway.url, "ANTHROPIC_AUTH_TOKEN": KEY}
        answer = run("node", launcher, "--print", "Look", ANTHROPIC_MODEL="sees", **where)

    assert answer.strip() == "A picture"


SDKS = {
    "ai_sdk": ["node", PROGRAMS / "with_ai_sdk.js"],
    "litellm": [PYTHON, PROGRAMS / "with_litellm.py"],
    "pydantic_ai": [PYTHON, PROGRAMS / "with_pydantic_ai.py"],
}
QUESTIONS = [script(f"{THOUGHT}One moment.\n\n{call(sku=7)}\n{call(sku=8)}"), FOLLOW_UP]


@pytest.fixture
def converse(run, gateway):
    def converse(sdk, route, model=MODEL, **options):
        return run(*SDKS[sdk], route, gateway.url, KEY, model, RESULT, *QUESTIONS, **options)

    return converse


@pytest.mark.parametrize("route", ["chat", "responses", "messages"])
@pytest.mark.parametrize("sdk", SDKS)
def test_sdk(converse, sdk, route):
    seen = json.loads(converse(sdk, route).splitlines()[-1])

    assert seen["answers"] == ["It costs 42", "You are welcome"] * 2
    assert sorted(seen["skus"]) == [7, 7, 8, 8]


@pytest.mark.parametrize("route", ["chat", "messages"])
def test_litellm_knows_a_full_context(converse, route):
    assert "ContextWindowExceededError" in converse("litellm", route, "short", fails=True)


def test_langchain_and_litellm_rerank(run, gateway):
    documents = ["a pear", "a plum", "x" * 500, "a fig"]
    body = {"model": "short", "query": "fruit", "documents": documents, "top_n": 3}
    expected = gateway.post("/v1/rerank", body, headers={"x-api-key": KEY}).json()["results"]

    output = run(PYTHON, PROGRAMS / "reranking.py", gateway.url, KEY, "short", "fruit", *documents)

    ranking = [[result["document"]["text"], result["relevance_score"]] for result in expected]
    assert json.loads(output.splitlines()[-1]) == [ranking] * 3
