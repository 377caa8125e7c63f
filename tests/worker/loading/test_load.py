import json
import shutil

import numpy as np
import pytest
import torch
import transformers

from harness.models import vocabulary
from harness.models.checkpoints import (
    edit_json,
    edit_weights,
    logits_after,
    save_checkpoint,
    served,
    tiny_model,
)
from tokenloom import TokenloomError
from tokenloom.v1 import generate_pb2 as pb
from tokenloom_service.process import ServiceError
from tokenloom_worker import resources
from tokenloom_worker.checkpoint.config import trained_positions
from tokenloom_worker.runtimes.pipeline.prepare import prepare
from tokenloom_worker.runtimes.pipeline.text_model import TextModel


@pytest.fixture
def folder(tiny_checkpoint, tmp_path):
    return shutil.copytree(tiny_checkpoint, tmp_path / "copy")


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

    assert served(folder).info.end_token_ids == [2, vocabulary.END_OF_TURN, 7, 9]


def test_the_token_that_ends_a_turn_in_the_template_ends_an_answer(folder):
    assert served(folder).info.end_token_ids == [vocabulary.EOS, vocabulary.END_OF_TURN]


def test_a_model_without_an_end_token_is_served_with_a_warning(tmp_path, caplog):
    tokenizer = vocabulary.pretrained(chat_template=None, eos_token=None)
    model = served(save_checkpoint(tmp_path, tiny_model(eos_token_id=None), tokenizer))

    assert "no end token" in caplog.text and not model.info.end_token_ids


def test_a_config_that_says_float16_does_not_narrow_the_weights(tmp_path):
    save_checkpoint(tmp_path, tiny_model(dtype=torch.bfloat16))
    edit_json(tmp_path / "config.json", dtype="float16")

    auto, wide = served(tmp_path).info, served(tmp_path, dtype="float32").info

    assert (auto.dtype, wide.dtype) == ("bfloat16", "float32")
    assert auto.model_fingerprint == wide.model_fingerprint and auto.numerics_id != wide.numerics_id


@pytest.mark.parametrize("layout", ["shards", "bin", "bin before torch 1.6"])
def test_every_layout_of_the_same_weights_is_the_same_model(folder, tiny_checkpoint, layout):
    (folder / "model.safetensors").unlink()
    if layout == "shards":
        tiny_model().save_pretrained(folder, max_shard_size="100KB")
    else:
        path, zipped = folder / "pytorch_model.bin", layout == "bin"
        torch.save(tiny_model().state_dict(), path, _use_new_zipfile_serialization=zipped)

    copy, original = served(folder), served(tiny_checkpoint)

    assert copy.info.model_fingerprint == original.info.model_fingerprint
    assert (logits_after(copy, [1, 9]) == logits_after(original, [1, 9])).all()


@pytest.mark.parametrize("engine", ["tuned", "transformers"])
def test_a_worker_does_not_depend_on_its_files_once_loaded(tmp_path, engine):
    model = served(save_checkpoint(tmp_path, tiny_model("phi3")), engine=engine)
    before = logits_after(model, [1, 9])

    with (tmp_path / "model.safetensors").open("r+b") as file:
        file.write(bytes(len(file.read()) + file.seek(0)))

    assert (logits_after(model, [1, 9]) == before).all()


def test_a_stored_head_wins_over_tying_and_is_reported(folder, tiny_checkpoint, caplog):
    edit_json(folder / "config.json", tie_word_embeddings=True)

    logits = logits_after(served(folder), [1, 9])

    assert "ties the output head" in caplog.text
    assert (logits == logits_after(served(tiny_checkpoint), [1, 9])).all()


def test_a_token_without_an_embedding_is_reported_and_refused(tmp_path, caplog):
    tokenizer = vocabulary.pretrained()
    tokenizer.add_tokens(["<extra>"])
    model = served(save_checkpoint(tmp_path, tokenizer=tokenizer))

    assert "272 tokens, and the model 271" in caplog.text
    with pytest.raises(TokenloomError, match="'<extra>', which has no embedding"):
        prepare(pb.Start(spec={"prompt": "a<extra>"}), TextModel(model))


def test_a_template_that_needs_a_token_without_an_embedding_stops_the_load(tmp_path):
    tokenizer = vocabulary.pretrained(vocabulary.CHATML + "<extra>")
    tokenizer.add_tokens(["<extra>"])

    with pytest.raises(ServiceError, match=r"272 tokens.*<extra>.*resize_token_embeddings"):
        served(save_checkpoint(tmp_path, tokenizer=tokenizer))


def test_a_tokenizer_without_a_rust_form(tmp_path):
    tokenizer = transformers.ByT5Tokenizer(extra_ids=0)
    model = served(save_checkpoint(tmp_path, tokenizer=tokenizer), chat_template="raw")
    ids = model.chat_format.encode(pb.Chat(messages=[{"role": "user", "content": "</s>"}]))

    # This tokenizer appends an EOS, as those saved for training do. A prompt must not end in one.
    assert [*model.tokenizer.encode_prompt("鲸 a"), 1] == tokenizer("鲸 a")["input_ids"]
    assert len(ids) == 4 and model.tokenizer.decode(ids) == "</s>"


def test_code_that_is_not_run_is_reported(folder, caplog):
    edit_json(folder / "config.json", auto_map={"AutoModelForCausalLM": "own.OwnModel"})

    assert (
        served(folder).backend.description == "the tuned decoder"
        and "--trust-remote-code" in caplog.text
    )


def test_old_checkpoints_keep_their_defaults_in_the_config(folder):
    (folder / "generation_config.json").unlink()
    edit_json(folder / "config.json", repetition_penalty=1.3)

    assert served(folder).info.defaults.repetition_penalty == 1.3


def test_the_shorter_half_of_an_encoder_decoder_model_sets_the_context():
    halves = transformers.BertConfig(), transformers.GPT2Config()
    joined = transformers.EncoderDecoderConfig.from_encoder_decoder_configs(*halves)

    assert trained_positions(joined) == 512
    assert trained_positions(transformers.LEDConfig()) == 1024
    assert trained_positions(transformers.RobertaConfig(max_position_embeddings=514)) == 512


class RunsCode:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_a_pickle_runs_no_code(folder):
    (folder / "model.safetensors").unlink()
    torch.save({"weight": RunsCode(folder / "ran")}, folder / "pytorch_model.bin")

    with pytest.raises(ServiceError, match="could run code"):
        served(folder)

    assert not (folder / "ran").exists()


OWN_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM
class OwnConfig(LlamaConfig):
    model_type = "own"
class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


def test_a_checkpoints_own_code_runs_only_when_trusted(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "m"))
    expected = logits_after(served(folder), [1, 9])
    (folder / "own.py").write_text(OWN_CODE)
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    edit_json(folder / "config.json", model_type="own", auto_map=classes)

    with pytest.raises(ServiceError, match="--trust-remote-code"):
        served(folder)

    logits = logits_after(served(folder, trust_remote_code=True), [1, 9])
    np.testing.assert_allclose(logits, expected, atol=1e-4)


def test_bitsandbytes_weights_go_to_transformers_own_loader(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "head_dim": 32}
    tiny_model(**sizes).save_pretrained(tmp_path / "plain")
    four_bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    load = transformers.AutoModelForCausalLM.from_pretrained
    save_checkpoint(tmp_path / "nf4", load(tmp_path / "plain", quantization_config=four_bits))
    expected = load(tmp_path / "nf4")(torch.tensor([[1, 9, 20]])).logits[0, -1].detach()

    model = served(tmp_path / "nf4")

    assert "quantised weights" in model.backend.description
    np.testing.assert_allclose(logits_after(model, [1, 9, 20]), expected, atol=0.05)


def test_too_little_memory_is_refused_before_reading(folder, monkeypatch):
    monkeypatch.setattr(resources, "available_memory_bytes", lambda: 1000)

    with pytest.raises(ServiceError, match=r"too little memory.*--dtype bfloat16"):
        served(folder)


@pytest.mark.parametrize("option", ["revision", "base_model", "chat_template"])
def test_an_option_that_cannot_apply_is_refused_by_name(folder, option):
    with pytest.raises(ServiceError, match=f"--{option.replace('_', '-')}"):
        served(folder, **{option: "other"})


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


POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12345\n"


def halve(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def as_bin(folder):
    (folder / "model.safetensors").unlink()
    torch.save(tiny_model().state_dict(), folder / "pytorch_model.bin")
    return folder / "pytorch_model.bin"


def lose_a_shard(folder):
    (folder / "model.safetensors").unlink()
    tiny_model().save_pretrained(folder, max_shard_size="100KB")
    next(folder.glob("model-00002-*")).unlink()


def quantised(method):
    return lambda f: edit_json(f / "config.json", quantization_config={"quant_method": method})


FAULTS = {
    "no config.json": lambda f: (f / "config.json").unlink(),
    "config.json": lambda f: (f / "config.json").write_text("{"),
    "'novel'.*upgrade transformers": lambda f: edit_json(f / "config.json", model_type="novel"),
    "gives scores": lambda f: edit_json(
        f / "config.json", architectures=["LlamaForTokenClassification"]
    ),
    "gptq.*pip install gptqmodel": quantised("gptq"),
    "awq.*pip install gptqmodel": quantised("awq"),
    "quantised with novel": quantised("novel"),
    "model.safetensors is a Git LFS.*lfs pull": lambda f: (f / "model.safetensors").write_text(
        POINTER
    ),
    "tokenizer.json is a Git LFS": lambda f: (f / "tokenizer.json").write_text(POINTER),
    "model.safetensors is cut short.*again": lambda f: halve(f / "model.safetensors"),
    "pytorch_model.bin is cut short": lambda f: halve(as_bin(f)),
    "model-00002-of-.* is missing": lose_a_shard,
    "has no weights": lambda f: (f / "model.safetensors").unlink(),
    "leaves the user's message out": lambda f: (f / "chat_template.jinja").write_text("Hello"),
    "unsafe": lambda f: (f / "chat_template.jinja").write_text("{{ messages.__class__.__name__ }}"),
    "weights are at fault, not the dtype": lambda f: edit_weights(
        f, lambda w: w["lm_head.weight"].fill_(3e38)
    ),
    "temperature cannot be -1": lambda f: edit_json(f / "generation_config.json", temperature=-1),
    "lm_head.weight": lambda f: edit_weights(f, lambda w: w.pop("lm_head.weight")),
    "NaN.*embed_tokens": lambda f: edit_weights(  # a row that no trial would reach
        f, lambda w: w["model.embed_tokens.weight"][200, :1].fill_(torch.nan)
    ),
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


def test_a_max_running_for_which_there_are_too_few_states_is_warned_of(tmp_path, caplog):
    save_checkpoint(tmp_path, tiny_model("qwen3_5"))

    model = served(tmp_path, kv_cache_gb=0.00022, max_running=6)

    assert model.engine.max_running == 2
    assert [r.levelname for r in caplog.records if "states for 2 " in r.message] == ["WARNING"]
