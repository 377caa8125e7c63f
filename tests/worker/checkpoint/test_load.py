import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import vocabulary
from tests.support.checkpoints import save_checkpoint, tiny_model
from tokenloom import TokenloomError
from tokenloom._process import ServiceError
from tokenloom.v1 import generate_pb2 as pb
from tokenloom.v1.model_pb2 import CAPABILITY_CHAT
from tokenloom_worker.checkpoint.load import load
from tokenloom_worker.settings import WorkerSettings


@pytest.fixture
def folder(tiny_checkpoint, tmp_path):
    return shutil.copytree(tiny_checkpoint, tmp_path / "copy")


def served(folder, **settings):
    return load(WorkerSettings(model=str(folder), **settings))


def edit_json(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def edit_weights(folder, edit):
    weights = {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()}
    edit(weights)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def test_names(folder):
    assert served(f"{folder}/").info.names == [str(folder), "copy"]
    assert served(folder, name="a, b").info.names == ["a", "b"]


def test_weights_keep_their_precision(tmp_path):
    save_checkpoint(tmp_path, tiny_model(dtype=torch.bfloat16))

    assert served(tmp_path).info.dtype == "bfloat16"


def test_the_generation_config_gives_the_defaults(folder):
    config = {"temperature": 0.7, "top_k": -1, "top_p": 1, "repetition_penalty": 1.1, "min_p": None}
    (folder / "generation_config.json").write_text(json.dumps(config), encoding="utf-8-sig")

    defaults = served(folder).info.defaults

    assert (defaults.temperature, defaults.top_k, defaults.top_p) == (0.7, -1, 1)
    assert (defaults.repetition_penalty, defaults.min_p) == (1.1, 0)


@pytest.mark.parametrize("config", [{"do_sample": False, "temperature": 0.6}, {"temperature": 0}])
def test_a_checkpoint_can_default_to_greedy(folder, config):
    edit_json(folder / "generation_config.json", **config)

    assert served(folder).info.defaults.temperature == 0


def test_end_tokens_are_the_union_of_all_configs(folder):
    edit_json(folder / "config.json", eos_token_id=7)
    edit_json(folder / "generation_config.json", eos_token_id=[2, 9])

    assert served(folder).info.end_token_ids == [2, 7, 9]


def test_a_model_without_end_token_or_template_serves_prompts(tmp_path, caplog):
    tokenizer = vocabulary.pretrained(chat_template=None, eos_token=None)
    model = served(save_checkpoint(tmp_path, tiny_model(eos_token_id=None), tokenizer))

    assert "no end token" in caplog.text
    assert CAPABILITY_CHAT not in model.info.capabilities
    assert model.encode(pb.GenerationSpec(prompt="a"))
    with pytest.raises(TokenloomError, match="chat template"):
        model.encode(pb.GenerationSpec(chat={"messages": [{"role": "user"}]}))


def test_the_fingerprint_follows_content_and_not_place(folder, tiny_checkpoint):
    prints = [served(tiny_checkpoint).info.model_fingerprint, served(folder).info.model_fingerprint]
    for change in (
        lambda: edit_weights(folder, lambda weights: weights["model.norm.weight"][:1].add_(1)),
        lambda: edit_json(folder / "config.json", rms_norm_eps=0.01),
        lambda: (folder / "chat_template.jinja").write_text("{{ messages }}"),
    ):
        change()
        prints.append(served(folder).info.model_fingerprint)

    assert prints[0] == prints[1]
    assert len(set(prints)) == 4


FAULTS = {
    "no config.json": lambda f: (f / "config.json").unlink(),
    "config.json": lambda f: (f / "config.json").write_text("{"),
    "gelu": lambda f: edit_json(f / "config.json", hidden_act="gelu"),
    "temperature cannot be -1": lambda f: edit_json(f / "generation_config.json", temperature=-1),
    "lm_head.weight": lambda f: edit_weights(f, lambda w: w.pop("lm_head.weight")),
    "NaN": lambda f: edit_weights(f, lambda w: w["model.norm.weight"][:1].fill_(torch.nan)),
    "the weights in": lambda f: (f / "model.safetensors").write_text("cut"),
    "unused.*layers.1": lambda f: edit_json(f / "config.json", num_hidden_layers=1),
    "wrong shape.*mlp": lambda f: edit_json(f / "config.json", intermediate_size=7),
    "271 tokens, and the model 999": lambda f: edit_json(f / "config.json", vocab_size=999),
    "TemplateSyntaxError": lambda f: (f / "chat_template.jinja").write_text("{{ a }"),
    "do_sample": lambda f: edit_json(f / "generation_config.json", do_sample="false"),
    "is not a folder": shutil.rmtree,
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_broken_checkpoint_is_refused_in_one_line(folder, cause):
    FAULTS[cause](folder)

    with pytest.raises(ServiceError, match=cause) as refusal:
        served(folder)

    assert "\n" not in str(refusal.value)
