import json
import shutil

import pytest
import torch

from harness.cluster import SMOLLM, eventually, free_port, run
from harness.models import vocabulary
from harness.models.checkpoints import edit_weights, save_checkpoint, tiny_model
from tokenloom_cli.connection import ConnectionSettings
from tokenloom_cli.doctor import diagnose
from tokenloom_worker.models.families.parts import dense
from tokenloom_worker.settings import WorkerSettings

pytestmark = pytest.mark.slow


@pytest.fixture
def report(capsys):
    def diagnosis(folder, **settings):
        worker = WorkerSettings(model=str(folder), **settings)
        healthy = diagnose(worker, ConnectionSettings(), as_json=True)
        result = json.loads(capsys.readouterr().out)
        assert healthy == (result["verdict"] == "healthy")
        assert all(finding["remedy"] for finding in result["findings"] if finding["status"] != "ok")
        return result["verdict"], json.dumps(result["findings"])

    return diagnosis


def test_a_healthy_model():
    done = run("doctor", SMOLLM)

    assert done.returncode == 0 and done.stdout.endswith("Verdict: healthy\n")
    for evidence in (
        "49152 tokens, and the model 49152",
        "the checkpoint's own",
        r"France?<|im_end|>\n<|im_start|>assistant\n",
        "tools get tokenloom's own instructions",
        "one BOS",
        "ends at '<|im_end|>' (2)",
        "of float16's limit",
        "agrees with plain transformers",
        "ends its turn after",
    ):
        assert evidence in done.stdout


def test_every_bad_tensor_is_named_in_full_with_the_first_bad_layer(tmp_path, capsys):
    model = tiny_model(num_hidden_layers=9)
    for layer in model.model.layers[2:]:
        layer.mlp.up_proj.weight[0, 0] = torch.nan
    folder = save_checkpoint(tmp_path / ("[bold]long" * 20), model)

    assert not diagnose(WorkerSettings(model=str(folder)), ConnectionSettings(), as_json=False)

    text = capsys.readouterr().out
    assert all(f"model.layers.{n}.mlp.up_proj.weight\n" in text for n in range(2, 9))
    assert "first in model.layers.2.mlp.up_proj\n" in text and str(folder) in text
    assert text.endswith("Verdict: the checkpoint is at fault\n")


def test_a_renamed_head_is_named_under_both_names(tiny_checkpoint, tmp_path, report):
    folder = shutil.copytree(tiny_checkpoint, tmp_path / "merged")
    edit_weights(folder, lambda weights: weights.update(head=weights.pop("lm_head.weight")))

    verdict, findings = report(folder)

    assert verdict == "checkpoint" and '["lm_head.weight"]' in findings and '["head"]' in findings


def test_an_overflow_is_the_set_ups_fault_only_in_float16(tmp_path, report):
    model = tiny_model("phi3", dtype=torch.bfloat16, pad_token_id=0)
    model.model.layers[1].mlp.down_proj.weight *= 3e4
    save_checkpoint(tmp_path, model)

    kept, warnings = report(tmp_path, engine="transformers")
    narrowed, faults = report(tmp_path, engine="transformers", dtype="float16")

    assert kept == "healthy" and "in model.layers.1" in warnings and "beyond float16" in warnings
    assert narrowed == "serving set-up" and "--dtype bfloat16" in faults


def test_a_serving_path_that_computes_something_else_is_caught(tmp_path, report, monkeypatch):
    save_checkpoint(tmp_path, tiny_model(hidden_act="relu"))
    monkeypatch.setitem(dense._ACTIVATIONS, "relu", dense.Activation.SILU)

    verdict, findings = report(tmp_path)

    assert verdict == "serving set-up" and "disagrees with plain transformers" in findings


def test_a_missing_bos_and_an_endless_answer_are_warned_of(tmp_path, report):
    model = tiny_model()
    model.lm_head.weight[: len(vocabulary.CONTROL)] = 0
    tokenizer = vocabulary.pretrained(vocabulary.CHATML.replace("{{ bos_token }}", ""))

    _, findings = report(save_checkpoint(tmp_path, model, tokenizer))

    assert "it has no BOS, although" in findings and "does not end its turn" in findings


def test_what_cannot_be_opened_has_a_verdict_too(tiny_checkpoint, tmp_path, report):
    folder = shutil.copytree(tiny_checkpoint, tmp_path / "cut")
    (folder / "model.safetensors").write_text("cut")

    assert report(folder)[0] == "checkpoint"
    assert report(tiny_checkpoint, chat_template="no-such")[0] == "serving set-up"


@pytest.mark.parametrize("door", ["registry", "gateway"])
def test_a_healthy_mesh(mesh, door):
    address = mesh.registry if door == "registry" else mesh.gateway.grpc_address

    done = run("doctor", "--registry", address)

    assert done.returncode == 0 and f"the {door} at" in done.stdout
    assert "continues 'Hello' with" in done.stdout


def test_a_mesh_with_every_fault(cluster):
    cluster.flags = ("--mesh-token", "right")
    nowhere = f"127.0.0.1:{free_port()}"
    cluster.worker("--model", "a")
    cluster.worker("--model", "a", "--weights", "other")
    cluster.worker("--model", "b")
    cluster.worker("--model", "b", "--numerics", "other", "--advertise", nowhere)
    client = cluster.client(token="right")
    eventually(lambda: len(client.workers()) == 4)
    command = ["doctor", "--json", "--registry", cluster.addresses, "--mesh-token"]

    done, refused = run(*command, "right"), run(*command, "wrong")

    problems = [f for f in json.loads(done.stdout)["findings"] if f["status"] != "ok"]
    assert (done.returncode, refused.returncode) == (1, 1)
    assert [(f["check"], f["status"], len(f["names"])) for f in sorted(problems, key=str)] == [
        ("address", "fault", 0),
        ("replicas", "fault", 2),
        ("replicas", "warning", 2),
    ]
    assert any(nowhere in f["message"] and "--advertise" in f["remedy"] for f in problems)
    assert json.loads(refused.stdout)["findings"][0]["check"] == "token"


def test_a_model_is_examined_split_and_no_token_file_is_made(tiny_checkpoint, tmp_path):
    missing = run("doctor", tiny_checkpoint, "--mesh-token-file", tmp_path / "token")
    split = run("doctor", tiny_checkpoint, "--tensor-parallel", 2)

    assert missing.returncode == 1 and not (tmp_path / "token").exists()
    assert "split between 2 ranks" in split.stdout and "agrees with plain" in split.stdout


def test_no_mesh():
    address = f"127.0.0.1:{free_port()}"

    done = run("doctor", "--registry", address)

    assert done.returncode == 1 and address in done.stdout and "serving set-up" in done.stdout
