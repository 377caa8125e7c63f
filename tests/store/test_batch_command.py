"""`tokenloom batch`."""

import json
import os
import signal

import pexpect
import pytest

from harness.cluster import TOKENLOOM, free_port, run
from harness.loads.batches import CHAT, line, seeded
from harness.stub_worker import script
from tokenloom_cli.batch.command import run_batch
from tokenloom_cli.batch.settings import BatchSettings
from tokenloom_service.process import ServiceError

KEY = "ours-secret-key-0123"
HI = {"prompt": script("Hi")}


@pytest.fixture
def paths(tmp_path):
    return tmp_path / "in.jsonl", tmp_path / "out.jsonl"


def rows(path):
    return [json.loads(text) for text in path.read_bytes().splitlines()]


def test_every_result_is_written_in_order_and_failures_are_summed_up(batch_mesh, tmp_path, capsys):
    source, target = tmp_path / os.fsdecode(b'caf\xe9 "1"\n.jsonl'), tmp_path / "out.jsonl"
    content = line("a", CHAT, **HI) + line("b", **HI) + b"\n{\n" + line("c", **HI)
    source.write_text(content.decode(), "utf-16", newline="\r\n")  # as PowerShell's > does

    assert not run_batch(source, target, batch_mesh.gateway.url, BatchSettings(api_key=KEY))

    out, err = capsys.readouterr()
    assert "2 of 4 lines succeeded" in out
    assert "1 failed with invalid_json, such as line 4: it is not valid JSON" in err
    assert "validating\n" in err and "\x1b" not in err
    assert [(row["line"], row["custom_id"], bool(row["error"])) for row in rows(target)] == [
        (1, "a", True),
        (2, "b", False),
        (4, None, True),
        (5, "c", False),
    ]
    assert sorted(source.parent.iterdir()) == [source, target]


@pytest.mark.slow
def test_after_ctrl_c_it_picks_the_same_batch_up(batch_mesh, paths):
    source, target = paths
    source.write_bytes(seeded(4, max_tokens=2) + line(4))
    arguments = ["batch", *map(str, paths), batch_mesh.gateway.address, "--api-key", KEY]
    with batch_mesh.cluster.brake(seconds=45):
        first = pexpect.spawn(TOKENLOOM[0], [*TOKENLOOM[1:], *arguments], encoding="utf-8")
        first.expect(r"started (batch_\w{32})")
        id_ = first.match[1]
        first.expect(r"in progress .*━.*[01]/5")
        first.kill(signal.SIGINT)
        first.expect("run this command again")
        assert first.wait() == 130 and not target.exists()

    second = run(*arguments)

    assert second.returncode == 1 and f"picking up {id_}" in second.stderr
    assert [row["custom_id"] for row in rows(target)] == list("01234")
    batches = batch_mesh.client("ours").batches
    assert batches.list().data[0].id == id_
    run_batch(*paths, batch_mesh.gateway.url, BatchSettings(api_key=KEY, fresh=True))
    assert batches.list().data[1].id == id_


@pytest.mark.parametrize(
    ("content", "target", "message"),
    [
        (line("a", **HI), "in.jsonl", "would overwrite the input"),
        (line("a", **HI), "link", "would overwrite the input"),
        (line("a", **HI), "nowhere/out", "cannot write .*No such file"),
        (line("a", **HI), ".", "not a regular file"),
        (line("a", **HI), "out", "cannot connect: Connection refused"),
        (line("a", **HI).decode().encode("utf-32"), "out", "is UTF-32"),
        (b'[\n{"prompt": "Hi"}\n]', "out", "no line is like .* Line 1: it is not valid JSON"),
        (b"\n", "out", "has no lines"),
        (b"{}\n" * 50_001, "out", "limit of 50000 lines"),
    ],
    ids=range(9),
)
def test_what_cannot_work_is_refused_at_once(tmp_path, content, target, message):
    (source := tmp_path / "in.jsonl").write_bytes(content)
    (tmp_path / "link").symlink_to(source)

    with pytest.raises(ServiceError, match=message):
        run_batch(source, tmp_path / target, f"127.0.0.1:{free_port()}", BatchSettings())

    assert source.read_bytes() == content
