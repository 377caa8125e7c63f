"""The tutorial's own commands, run as its reader would, with other ports and a smaller model.

Only the installation is left out. .ci/check-installs covers that.
"""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from harness.cluster import ROOT, SMOLLM, alive, eventually, free_port
from tests.support.programs import require

pytestmark = pytest.mark.slow

PACKAGES = ROOT / "tests/agents/programs/node_modules"


class Terminals:
    """Each command gets a shell of its own, in one folder."""

    def __init__(self, folder):
        self.folder, self._shells = folder, []
        self.http, grpc = free_port(), free_port()
        self.variables = os.environ | {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "XDG_RUNTIME_DIR": str(folder),
            "XDG_DATA_HOME": str(folder),
            "TOKENLOOM_GATEWAY_LISTEN_PORT": str(self.http),
            "TOKENLOOM_GATEWAY_GRPC_LISTEN_PORT": str(grpc),
            "TOKENLOOM_REGISTRY": f"localhost:{grpc}",
        }

    def commands(self):
        page = (ROOT / "docs/tutorial.md").read_text()
        page = page.replace("localhost:8000", f"localhost:{self.http}")
        page = page.replace("HuggingFaceTB/SmolLM2-360M-Instruct", SMOLLM)
        return re.findall(r"```sh\n(.*?)```", page, re.DOTALL)

    def start(self, command, variables=None):
        """The shell, and the file that gets all that it prints."""
        screen = self.folder / f"screen-{len(self._shells)}"
        with screen.open("w") as output:
            shell = subprocess.Popen(
                ["bash", "-e", "-o", "pipefail", "-c", command],
                cwd=self.folder,
                env=variables or self.variables,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        self._shells.append(shell)
        return shell, screen

    def run(self, command, variables=None):
        shell, screen = self.start(command, variables)
        assert shell.wait(600) == 0, screen.read_text()
        return screen.read_text()

    def close(self):
        for shell in self._shells:
            with suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)
            shell.wait()


@pytest.fixture
def terminals(tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    terminals = Terminals(tmp_path)
    yield terminals
    terminals.close()


def agents_environment(home):
    """An empty home, and a closed port for a proxy, so that the agent reaches only the gateway."""
    node, proxy = Path(require("node")), f"http://127.0.0.1:{free_port()}"
    require(PACKAGES / ".bin/claude")
    launcher = shlex.quote(str(PACKAGES / "@anthropic-ai/claude-code/cli-wrapper.cjs"))
    home.mkdir()
    (home / "claude").write_text(f'#!/bin/sh\nexec node {launcher} "$@"\n')
    (home / "claude").chmod(0o755)
    return {
        "HOME": str(home),
        "PATH": f"{home}:{node.parent}:{os.defpath}",
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "HTTP_PROXY": proxy,
        "HTTPS_PROXY": proxy,
        "NO_PROXY": "localhost",
    }


@pytest.mark.timeout(900)
def test_the_tutorial(terminals, tmp_path):
    require("curl")
    _, serve, call, status, calm, kill, killed, compare, train, add, ask, agent = (
        terminals.commands()
    )

    server, log = terminals.start(serve)
    eventually(lambda: "is ready at" in log.read_text() or server.poll() is not None, seconds=600)
    assert "serving smol" in log.read_text()

    reply = json.loads(re.search(r"\{.*\}", terminals.run(call))[0])
    assert "Paris" in reply["choices"][0]["message"]["content"]

    rows = terminals.run(status).splitlines()[1:]
    workers = [psutil.Process(int(row.split()[-1])) for row in rows]
    terminals.run(calm)
    chat, story = terminals.start(killed)
    eventually(story.read_text, seconds=200)
    terminals.run(kill)
    assert chat.wait(200) == 0 and "took over after" in story.read_text()
    assert sorted(map(alive, workers)) == [False, True]
    assert "the same story" in terminals.run(compare)

    terminals.run(train)
    terminals.run(add)
    assert terminals.run(ask).startswith("Arr, matey!")

    # Without the agent the test is skipped only here, once the rest has passed.
    terminals.run(agent, agents_environment(tmp_path / "home"))
    eventually(lambda: "POST /v1/messages status=200" in log.read_text())

    services = psutil.Process(server.pid).children(recursive=True)
    os.killpg(server.pid, signal.SIGINT)
    eventually(lambda: not any(map(alive, services)))
