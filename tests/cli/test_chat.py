import json
import os
import re

import pexpect
import pytest

from harness.cluster import TOKENLOOM, eventually, idle, run
from harness.stub_worker import script
from tokenloom_cli.chat import saved
from tokenloom_service.process import ServiceError

# As the first release wrote it. It must load in every later one.
VERSION_1 = """{"format": "tokenloom-chat", "version": 1, "messages": [
  {"role": "system", "content": "S"}, {"role": "user", "content": "鲸?"},
  {"role": "assistant", "content": "A"}]}"""
FASTCHAT = {
    "template_name": "one_shot",
    "system_message": "S",
    "roles": ["Human", "Assistant"],
    "messages": [
        ["Human", "example"],
        ["Assistant", "example"],
        ["Human", "鲸?"],
        ["Assistant", "A"],
    ],
    "offset": 2,
}


def messages(path):
    return [(turn["role"], turn["content"]) for turn in json.loads(path.read_bytes())["messages"]]


def test_commands_in_a_pipe(mesh, tmp_path):
    one, two = script("One"), script("Two")
    lines = [
        one,
        two,
        "!!remove",
        "/save a",
        "/regen",
        "!!reset",
        "/save b.txt",
        "!!load a",
        two,
        "/save c",
        "!!exit",
        one,
    ]

    done = run(
        "chat", "--system", "S", "--registry", mesh.registry, input="\r\n".join(lines), cwd=tmp_path
    )

    first = [("system", "S"), ("user", one), ("assistant", "One")]
    assert done.stdout.split() == ["One", "Two", "One", "Two"]
    assert (messages(tmp_path / "a.json"), messages(tmp_path / "b.txt")) == (first, first[:1])
    assert messages(tmp_path / "c.json") == [*first, ("user", two), ("assistant", "Two")]


@pytest.mark.parametrize("flag", ["--dtype=float32", "--max-model-len=64", "--threads=1"])
def test_a_worker_option_is_refused_for_a_named_mesh(mesh, flag):
    done = run("chat", flag, "--registry", mesh.registry, input="")

    assert done.returncode == 1
    assert f"{flag.partition('=')[0]} is for the workers of that mesh" in done.stderr


@pytest.mark.parametrize("text", [VERSION_1, "\ufeff" + VERSION_1, json.dumps(FASTCHAT)], ids=len)
def test_saved_chats_load_whole(tmp_path, text):
    (path := tmp_path / "chat.json").write_bytes(text.encode())

    saved.save(path, saved.load(path))

    assert json.loads(path.read_bytes()) == json.loads(VERSION_1)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (VERSION_1.replace(": 1", ": 3"), "upgrade"),
        ("My notes", "not a saved chat"),
        ("[]", "not a"),
        (VERSION_1.replace(": 1", ': "1"'), "chat: version must be a number$"),
        (VERSION_1.replace('"A"', "null"), r"chat: messages\[2].content must be a string$"),
        (json.dumps(FASTCHAT | {"roles": ["a", "b"]}), r"messages\[2] must have one of the two"),
    ],
    ids=["newer", "text", "other", "version", "content", "role"],
)
def test_another_file_is_named_and_never_overwritten(tmp_path, text, cause):
    (path := tmp_path / "file.json").write_bytes(text.encode())

    with pytest.raises(ServiceError, match=cause):
        saved.save(path, [])

    assert path.read_bytes() == text.encode()


def test_a_failed_or_empty_save_leaves_the_old_chat(tmp_path):
    (path := tmp_path / "chat.json").write_bytes(VERSION_1.encode())

    for turns in ([], [{"role": "user", "content": "\ud800"}]):
        with pytest.raises(ServiceError):
            saved.save(path, turns)

    assert path.read_bytes() == VERSION_1.encode() and list(tmp_path.iterdir()) == [path]


def test_in_a_terminal(mesh, tmp_path):
    env = os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
    command = [*TOKENLOOM[1:], "chat", "--registry", mesh.registry]
    terminal = pexpect.spawn(
        TOKENLOOM[0], command, env=env, cwd=tmp_path, encoding="utf-8", timeout=60
    )

    def type_at_prompt(keys):
        terminal.expect_exact("\x1b[?2004h")  # the editor turns bracketed paste on
        terminal.send(keys)

    markdown = script("# Head\n\n**bold** <b>tag</b>\n\n- item\x1b[2J")
    type_at_prompt(f"first\x1b\r\x1b[200~pasted\n{markdown}\x1b[201~\r")
    terminal.expect("tokens/s")
    screen = re.sub(r"\x1b\[[0-9;]*m", "", terminal.before)
    assert "bold <b>tag</b>" in screen and "• item[2J" in screen and "\x1b[2J" not in screen

    type_at_prompt(script("Z" * 400, seconds=0.2) + "\r")
    terminal.expect("ZZ")
    terminal.sendintr()
    type_at_prompt("/save a\r")
    eventually(lambda: idle(mesh.client))
    type_at_prompt("\x1b[A\r")  # the last input again
    terminal.expect("Saved to a.json")
    type_at_prompt("\x04")

    terminal.expect(pexpect.EOF)
    turns = messages(tmp_path / "a.json")
    assert terminal.wait() == 0 and turns[0] == ("user", f"first\npasted\n{markdown}")
    assert 2 <= len(turns[3][1]) < 400
