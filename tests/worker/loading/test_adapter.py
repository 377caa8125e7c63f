import shutil

import numpy as np
import pytest
import torch

from harness.models import vocabulary
from harness.models.checkpoints import (
    ADAPTER_IDS,
    edit_json,
    edit_weights,
    logits_after,
    save_adapter,
    served,
    tiny_model,
)
from tokenloom_service.process import ServiceError

ADAPTER = "adapter_model.safetensors"


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_dora": True},
        {"added_tokens": 3},
        {"added_tokens": 3, "modules_to_save": ["embed_tokens", "lm_head"]},
        {"layer_replication": [[0, 2], [0, 2]]},
        {"tied": True, "added_tokens": 3, "target_modules": ["q_proj", "lm_head"]},
        {"tied": True, "added_tokens": 3, "trainable_token_indices": [271, 272, 273]},
        {"tied": True, "modules_to_save": ["lm_head"]},
        {"tied": True, "target_modules": ["embed_tokens", "v_proj"]},
        {"tied": True, "trainable_token_indices": [40, 7]},
        {"tied": True, "modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    ],
    ids=str,
)
def test_an_adapter_folder_gives_pefts_logits(tmp_path, options):
    adapter, expected = save_adapter(tmp_path, **options)

    model = served(adapter)

    np.testing.assert_allclose(
        logits_after(model, [*ADAPTER_IDS, model.info.vocab_size - 1]), expected, atol=1e-3
    )
    assert model.info.vocab_size == len(vocabulary.TOKENS) + options.get("added_tokens", 0)
    assert model.info.model_fingerprint != served(tmp_path / "base").info.model_fingerprint


def test_a_base_that_has_moved_is_named_with_the_flag(tmp_path):
    adapter, expected = save_adapter(tmp_path)
    moved = (tmp_path / "base").rename(tmp_path / "moved")

    with pytest.raises(ServiceError, match=f"{tmp_path / 'base'}.*--base-model"):
        served(adapter)

    logits = logits_after(served(adapter, base_model=str(moved)), [*ADAPTER_IDS, 270])
    np.testing.assert_allclose(logits, expected, atol=1e-3)


def test_full_weights_beside_an_adapter_are_its_merge(tmp_path, caplog):
    adapter, _ = save_adapter(tmp_path)
    before = served(tmp_path / "base").info.model_fingerprint

    shutil.copytree(tmp_path / "base", adapter, dirs_exist_ok=True)

    assert served(adapter).info.model_fingerprint == before and "--base-model" in caplog.text


def test_an_adapters_own_template_is_used(tmp_path):
    adapter, _ = save_adapter(tmp_path)
    (adapter / "chat_template.jinja").write_text("Q: {{ messages[0].content }}")

    assert served(adapter).chat_format.template.source.startswith("Q:")


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_added_tokens_whose_embeddings_were_not_saved_are_refused(tmp_path):
    adapter, _ = save_adapter(tmp_path, added_tokens=2, target_modules=["lm_head"])

    with pytest.raises(ServiceError, match="adds 2 tokens, but holds no embeddings"):
        served(adapter)


FAULTS = {
    "lacks weights": lambda a: edit_weights(a, lambda w: w.popitem(), ADAPTER),
    "no place": lambda a: edit_json(a / "adapter_config.json", target_modules=["q_proj"]),
    "NaN": lambda a: edit_weights(a, lambda w: w[min(w)].fill_(torch.nan), ADAPTER),
    "--base-model": lambda a: tiny_model(hidden_size=30).save_pretrained(a.parent / "base"),
    "holds no tensors": lambda a: edit_weights(a, dict.clear, ADAPTER),
    "SEQ_CLS": lambda a: edit_json(a / "adapter_config.json", task_type="SEQ_CLS"),
    "has no weights": lambda a: (a / ADAPTER).unlink(),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_broken_adapter_is_refused_in_a_short_line(tmp_path, cause):
    adapter, _ = save_adapter(tmp_path)
    FAULTS[cause](adapter)

    with pytest.raises(ServiceError, match=cause) as refusal:
        served(adapter)

    assert len(str(refusal.value)) < 800
