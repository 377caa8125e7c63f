"""transformers' weights reach a card without gathering in the host. The meta device is the card."""

import weakref

import pytest
import torch
import transformers
from transformers import core_model_loading

from harness.models.checkpoints import save_checkpoint, save_vicuna
from tokenloom_worker.checkpoint import pretrained
from tokenloom_worker.checkpoint.files import WeightFiles


@pytest.mark.parametrize("save", [save_checkpoint, save_vicuna], ids=["safetensors", "bin"])
def test_the_host_holds_one_tensor_at_a_time(save, tmp_path, monkeypatch):
    save(folder := tmp_path / "model")
    copy, seen, held = core_model_loading._materialize_copy, [], []

    def watched(stored, *arguments, **options):
        assert not torch.is_tensor(stored), "it was read ahead"
        held.append(sum(tensor() is not None for tensor in seen))
        seen.append(weakref.ref(tensor := stored[...]))
        return copy(tensor, *arguments, **options)

    monkeypatch.setattr(core_model_loading, "_materialize_copy", watched)
    config, files = transformers.AutoConfig.from_pretrained(folder), WeightFiles(folder)
    auto, card = transformers.AutoModelForCausalLM, torch.device("meta")

    model, findings = pretrained.read_model(auto, folder, config, files, files.dtype, False, card)

    assert {weight.device for weight in model.parameters()} == {card} and not findings
    assert len(held) == len(list(model.parameters())) and not any(held)
