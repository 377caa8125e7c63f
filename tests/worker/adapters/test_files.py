"""Which adapters are batched, what is said of a broken one, and what a fingerprint covers."""

import os
import shutil
import subprocess
import sys

import pytest
import torch

from harness.models import vocabulary
from harness.models.adapters import WEIGHTS, listed, random_lora, trained_lora
from harness.models.checkpoints import edit_json, edit_weights, served, tiny_model
from harness.models.hub import running_hub
from tokenloom_service.process import ServiceError
from tokenloom_worker.checkpoint.lora.entries import AdapterEntry, format_adapters, parse_adapters
from tokenloom_worker.loading.adapters.batching import why_not_batched
from tokenloom_worker.loading.adapters.stored import Intake
from tokenloom_worker.settings import WorkerSettings

Q = "base_model.model.model.layers.0.self_attn.q_proj"
ASK = """
import sys
from tokenloom_worker.checkpoint.lora.entries import parse_adapters
from tokenloom_worker.loading.adapters.batching import WorkerSettings, why_not_batched
base = WorkerSettings(model=sys.argv[1], device="cpu")
for entry, reason in why_not_batched(parse_adapters(sys.argv[2]), base).items():
    print(f"{entry}: {reason}")
assert "torch" not in sys.modules
"""


@pytest.fixture(scope="module")
def shapes():
    return tiny_model()


@pytest.fixture
def adapter(tmp_path, shapes):
    return random_lora(tmp_path / "tuned", shapes)


def reason(adapter, base, **options):
    settings = WorkerSettings(model=str(base), **{"device": "cpu"} | options)
    return "".join(why_not_batched([AdapterEntry(str(adapter), "mine")], settings).values())


def ask(base, adapters, **options):
    return subprocess.check_output(
        [sys.executable, "-c", ASK, base, adapters], text=True, **options
    )


def config(**values):
    return lambda folder: edit_json(folder / "adapter_config.json", **values)


def weights(edit):
    return lambda folder: edit_weights(folder, edit, WEIGHTS)


def written(name, text):
    return lambda folder: (folder / name).write_text(text)


def with_a_new_token(folder):
    (tokenizer := vocabulary.pretrained()).add_tokens(["<new>"])
    tokenizer.save_pretrained(folder)


def test_entries_are_read_as_people_type_them_and_written_back(tmp_path):
    (odd := tmp_path / "lr=1e-4@best").mkdir()
    entries = parse_adapters(f" sql = org/sql@v2, org/chat,{odd},\nx={odd},")

    assert entries == [
        AdapterEntry("org/sql", "sql", "v2"),
        AdapterEntry("org/chat"),
        AdapterEntry(str(odd)),
        AdapterEntry(str(odd), "x"),
    ]
    assert parse_adapters(format_adapters(entries)) == entries
    with pytest.raises(ServiceError, match="cannot be listed"):
        format_adapters([AdapterEntry("org/sql", "a,b")])
    with pytest.raises(ServiceError, match="'sql=' names no folder"):
        parse_adapters("sql=")


def test_an_alias_that_two_share_is_dropped_and_a_shared_name_is_refused():
    def names(adapters):
        return [*WorkerSettings(model="org/base", adapters=adapters).adapter_names().values()]

    assert names("a/last,b/last,c/base,d/own") == [
        ["a/last"],
        ["b/last"],
        ["c/base"],
        ["d/own", "own"],
    ]
    for twice in ("x=a/b,x=c/d", "org/base=a/b"):
        with pytest.raises(ServiceError, match="two models would be named"):
            names(twice)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (config(use_dora=True), "DoRA"),
        (config(peft_type="IA3"), "IA3"),
        (config(modules_to_save=["lm_head"]), "whole modules"),
        (config(bias="all"), "biases"),
        (config(init_lora_weights="pissa"), "changes the base's weights"),
        (config(next_years_variant={"on": True}), "next_years_variant"),
        (weights(lambda w: w.update({"lm_head.lora_A.weight": torch.ones(4, 60)})), "the head"),
        (weights(lambda w: w.update({"model.norm.weight": torch.ones(60)})), "a whole tensor"),
        (lambda folder: (folder / WEIGHTS).rename(folder / "adapter_model.bin"), "not in"),
        (with_a_new_token, "tokenizer of its own"),
        (written("modules.json", "[]"), "pools embeddings"),
        (written("chat_template.jinja", "{{ messages[0].content }}"), "chat template"),
        (written("generation_config.json", '{"eos_token_id": 7}'), "generation_config"),
    ],
)
def test_what_cannot_be_batched_says_why(adapter, tiny_checkpoint, change, expected):
    change(adapter)

    assert expected in reason(adapter, tiny_checkpoint)
    with pytest.raises(ServiceError, match=f"mine cannot be batched.*{expected}.*--base-model"):
        served(tiny_checkpoint, adapters=listed(mine=adapter))


def test_some_bases_batch_none(adapter, tiny_checkpoint):
    assert "--tensor-parallel" in reason(adapter, tiny_checkpoint, tensor_parallel=2)
    assert "only on a CPU" in reason(adapter, tiny_checkpoint, device="cuda", quantize="int8")
    assert not reason(adapter, tiny_checkpoint, device="cuda")


def test_what_a_trainer_saves_is_batched_and_asking_needs_no_torch(
    tmp_path, tiny_checkpoint, shapes
):
    trained_lora(tmp_path, shapes, lora_dropout=0.1, task_type="CAUSAL_LM")
    tokenizer = vocabulary.pretrained()
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer(["a", "bb"], padding=True, truncation=True, max_length=9)  # which is saved too
    tokenizer.save_pretrained(tmp_path)
    path = tmp_path / "adapter_config.json"
    path.write_text("\ufeff" + path.read_text(), newline="\r\n")

    assert ask(tiny_checkpoint, tmp_path) == ""


def cut_short(folder):
    (folder / WEIGHTS).write_bytes((folder / WEIGHTS).read_bytes()[:-9])


def as_a_trainers_output(folder):
    for step in (500, 1000):
        (inner := folder / f"checkpoint-{step}").mkdir()
        shutil.copy(folder / "adapter_config.json", inner)
    (folder / "adapter_config.json").unlink()


def for_model(**sizes):
    return lambda folder: random_lora(folder, tiny_model(**sizes))


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (shutil.rmtree, "is not a folder"),
        (as_a_trainers_output, "Perhaps you meant .*checkpoint-1000"),
        (cut_short, "cut short"),
        (written(WEIGHTS, ""), "cut short"),
        (written(WEIGHTS, "version https://git-lfs.github.com/spec/v1"), "Git LFS pointer"),
        (lambda folder: (folder / WEIGHTS).unlink(), "No such file"),
        (written("adapter_config.json", "{"), "adapter_config.json"),
        (config(r=8), "does not describe its .* of rank 4"),
        (config(lora_alpha="high"), "adapter_config.json"),
        (weights(lambda w: w.clear()), "holds no tensors"),
        (weights(lambda w: w.pop(f"{Q}.lora_B.weight")), "only one of lora_A and lora_B"),
        (
            weights(lambda w: w[f"{Q}.lora_B.weight"][3].fill_(torch.inf)),
            "infinite: .*0.self_attn.q",
        ),
        (for_model(hidden_size=30), r"other shapes: .* is \[\d+, 30\]"),
        (for_model(num_hidden_layers=3), "no place for .*layers.2"),
        (for_model(num_hidden_layers=1), "lacks weights .*layers.1"),
    ],
)
def test_a_broken_adapter_is_named_with_its_cause(
    adapter, tiny_checkpoint, shapes, change, expected
):
    good = random_lora(adapter.with_name("good"), shapes)
    change(adapter)

    with pytest.raises(ServiceError, match=f"^the adapter mine: .*{expected}"):
        served(tiny_checkpoint, adapters=listed(good=good, mine=adapter))


def test_the_digest_follows_what_is_computed(adapter, shapes, tmp_path):
    def digest():
        return Intake(tmp_path).take(adapter, ["any"]).digest

    first = digest()
    config(base_model_name_or_path="/elsewhere", lora_dropout=0.1, peft_version="9")(adapter)
    weights(lambda w: w.update({"visual.blocks.0.qkv.lora_A.weight": torch.ones(4, 3)}))(adapter)
    assert digest() == first
    config(lora_alpha=9)(adapter)
    scaled = digest()
    random_lora(adapter, shapes, seed=1)
    assert len({first, scaled, digest()}) == 3


def test_with_nowhere_to_copy_it_an_overwritten_adapter_is_refused(adapter, shapes, caplog):
    stored = Intake(adapter / WEIGHTS / "not a folder").take(adapter, ["mine"])
    assert "cannot keep copies of adapters" in caplog.text and len(stored.read()) == 4

    for change in (lambda folder: random_lora(folder, shapes, seed=1), cut_short):
        change(adapter)
        with pytest.raises(ServiceError, match="has changed since the worker started"):
            stored.read()


@pytest.mark.slow
def test_asking_downloads_the_adapters_but_not_the_bases_weights(
    adapter, tiny_checkpoint, tmp_path
):
    def contents(folder):
        return {path.name: path.read_bytes() for path in folder.iterdir()}

    repositories = {"base": contents(tiny_checkpoint), "plain": contents(adapter)}
    with_a_new_token(adapter)
    repositories["wider"] = contents(adapter)

    with running_hub(repositories, tmp_path / "cache") as hub:
        answer = ask("org/base", "org/plain@main,org/wider", env=os.environ | hub.env)

    assert answer == "org/wider: it has a tokenizer of its own\n"
    assert {path.name for path in tmp_path.glob("cache/**/*.safetensors")} == {WEIGHTS}
