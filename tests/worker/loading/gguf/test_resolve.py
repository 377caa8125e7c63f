"""From MODEL to a GGUF file: in a folder, and on a small hub on loopback."""

import os
import subprocess
import sys

import pytest

from harness.models.hub import running_hub
from tokenloom_service.findings import Fault
from tokenloom_worker.checkpoint.resolve import resolve

PARTS = ["Q6_K/m-Q6_K-00001-of-00002.gguf", "Q6_K/m-Q6_K-00002-of-00002.gguf"]
NAMES = [
    *PARTS,
    *(f"m-{tag}.gguf" for tag in ("BF16", "Q4_0", "Q4_0_4_4", "Q4_K_M", "UD-Q4_K_M", "UD-IQ1_S")),
    *("m.f16.gguf", "mmproj-F16.gguf", "a-Q2_K.gguf", "b-Q2_K.gguf", "config.json"),
    *("m-q8_0.gguf", "m-q8_0-00001-of-00002.gguf", "m-q8_0-00002-of-00002.gguf"),
]
RESOLVE = """
import sys, time
from tokenloom_service.findings import Fault
from tokenloom_worker.checkpoint.resolve import resolve
time.sleep = lambda seconds: None  # the hub's client waits between its retries
for model, _, revision in (argument.partition("@") for argument in sys.argv[1:]):
    try:
        print(str(resolve(model, revision).folder).partition("snapshots/")[2][39:])
    except Fault as fault:
        print(fault)
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "Q6_K").mkdir()
    for name in NAMES:
        (tmp_path / name).write_bytes(b"{}")
    return tmp_path


@pytest.mark.parametrize(
    ("tag", "name"),
    [
        ("", "m-Q4_K_M.gguf"),
        (":q4_0", "m-Q4_0.gguf"),
        (":F16", "m.f16.gguf"),
        (":Q8_0", "m-q8_0.gguf"),
        (":Q6_K", PARTS[0]),
        (":IQ1_S", "m-UD-IQ1_S.gguf"),
        (":UD-Q4_K_M", "m-UD-Q4_K_M.gguf"),
        (":b-Q2_K.gguf", "b-Q2_K.gguf"),
        ("/Q6_K", PARTS[0]),
        ("/a-Q2_K.gguf", "a-Q2_K.gguf"),
    ],
)
def test_a_tag_chooses_among_a_folders_files(folder, tag, name):
    assert resolve(f"{folder}{tag}").folder == folder / name


@pytest.mark.parametrize(
    ("tag", "cause"),
    [
        (":Q2_K", "several GGUF models for 'Q2_K': a-Q2_K.gguf, b-Q2_K.gguf"),
        (":Q4_K", "no GGUF model for 'Q4_K', but has these: Q6_K/m-Q6_K-00001"),
        ("/typo.gguf", "there is no file"),
        ("/config.json", "is not a folder"),
    ],
)
def test_a_model_that_is_not_there_or_not_clear_is_refused(folder, tag, cause):
    with pytest.raises(Fault, match=cause):
        resolve(f"{folder}{tag}")


def test_a_checkpoint_comes_before_the_gguf_files_beside_it(folder):
    (folder / "model.safetensors").touch()

    assert resolve(str(folder)).folder == folder
    assert resolve(f"{folder}:Q4_0").is_gguf


def test_a_file_is_known_by_its_content_too(tmp_path):
    (blob := tmp_path / "sha256:0123").write_bytes(b"GGUF")

    assert resolve(str(blob)).folder == blob
    with pytest.raises(Fault, match=r"--revision is for hub models, and .* is a file"):
        resolve(str(blob), "v1")


def test_only_the_chosen_files_are_fetched_and_they_serve_offline(tmp_path):
    repositories = {"m": dict.fromkeys(NAMES, b"{}"), "plain": {"config.json": b"{}"}}
    wanted = ["org/m", "org/m:Q6_K", "org/m:Q4_0@v1"]
    expected = ["a/m-Q4_K_M.gguf", f"a/{PARTS[0]}", "b/m-Q4_0.gguf"]

    with running_hub(repositories, tmp_path) as hub:

        def resolved(*models, **variables):
            command, env = [sys.executable, "-c", RESOLVE, *models], hub.env | variables
            return subprocess.check_output(command, env=os.environ | env, text=True).splitlines()

        hub.faults = {"m-BF16.gguf": 403}
        *found, absent, plain, refused = resolved(
            *wanted, "org/m:Q3", "org/plain:F16", "org/m:BF16"
        )
        fetched = {path.name for path in tmp_path.glob("*/snapshots/**/*.gguf")}
        next(tmp_path.glob(f"*/snapshots/*/{PARTS[1]}")).unlink()
        *cached, partial = resolved(wanted[0], wanted[2], wanted[1], HF_HUB_OFFLINE="1")

    assert found == expected and len(fetched) == 4
    assert "no GGUF model for 'Q3'" in absent and "has no GGUF files" in plain
    assert "HTTP 403" in refused
    assert cached == expected[::2] and "only partly cached" in partial
