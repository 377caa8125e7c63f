"""--engine, and what the tuned decoder needs to load."""

import shutil

import numpy as np
import pytest
import torch
import transformers

from harness.models.checkpoints import (
    edit_weights,
    logits_after,
    save_adapter,
    save_checkpoint,
    served,
    tiny_model,
)
from tokenloom.v1.model_pb2 import CAPABILITY_BATCH_INVARIANT
from tokenloom_service.findings import Fault
from tokenloom_worker import resources
from tokenloom_worker.checkpoint.config import Kind
from tokenloom_worker.loading.backends.choice import why_not_tuned
from tokenloom_worker.loading.placement import Placement

IDS = [1, 40, 41]


def test_either_engine_serves_the_same_model(tiny_checkpoint):
    auto, tuned, plain = (
        served(tiny_checkpoint, engine=e) for e in ("auto", "tuned", "transformers")
    )

    assert auto.backend.description == tuned.backend.description == "the tuned decoder"
    assert plain.backend.description.endswith("paged cache, as --engine says")
    assert CAPABILITY_BATCH_INVARIANT not in plain.info.capabilities
    assert plain.info.model_fingerprint == tuned.info.model_fingerprint
    assert plain.info.numerics_id != tuned.info.numerics_id
    np.testing.assert_allclose(logits_after(plain, IDS), logits_after(tuned, IDS), atol=1e-4)


def test_the_tuned_engine_never_falls_back(tmp_path):
    with pytest.raises(Fault, match=r"--engine tuned needs .* lacks the gelu activation"):
        served(save_checkpoint(tmp_path, tiny_model(hidden_act="gelu")), engine="tuned")


@pytest.mark.parametrize(("option", "value"), [("quantize", "int8"), ("tensor_parallel", 2)])
def test_an_option_that_transformers_cannot_honour_is_refused(tiny_checkpoint, option, value):
    with pytest.raises(
        Fault, match=f"--{option.replace('_', '-')} {value} .*--engine transformers"
    ):
        served(tiny_checkpoint, engine="transformers", **{option: value})


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"hidden_act": "gelu_new"}),
        ("gemma2", {"hidden_activation": "silu"}),
        ("granite", {"logits_scaling": 8.0}),
        ("smollm3", {}),
        ("phi3", {"partial_rotary_factor": 0.75}),
        *((family, {}) for family in ("mixtral", "qwen3_5", "gemma4_text", "ministral3", "olmo2")),
    ],
)
def test_what_only_the_cpu_kernels_have_runs_in_transformers_on_a_gpu(family, options):
    def why(device):
        return why_not_tuned(config, Kind.CAUSAL, Placement(torch.device(device)), "auto", "none")

    config = transformers.AutoConfig.for_model(family, **options)

    assert not why("cpu") and why("cuda").startswith("the tuned decoder lacks GPU kernels for")


def test_quantising_needs_room_only_for_the_quantised_model(tmp_path, monkeypatch):
    model = tiny_model(dtype=torch.bfloat16, hidden_size=192, intermediate_size=1024)
    save_checkpoint(tmp_path, model)
    monkeypatch.setattr(resources, "available_memory_bytes", lambda: 1.5 * model.num_parameters())
    monkeypatch.delattr(transformers.PreTrainedModel, "from_pretrained")

    with pytest.raises(Fault, match=r"too little memory.*--quantize int8"):
        served(tmp_path)

    assert served(tmp_path, quantize="int8").info.dtype == "int8"


def test_loading_needs_room_for_the_tensor_that_is_being_read(tmp_path, monkeypatch):
    model = tiny_model(
        dtype=torch.bfloat16, hidden_size=192, intermediate_size=4096, num_hidden_layers=1
    )
    save_checkpoint(tmp_path, model)
    monkeypatch.setattr(resources, "available_memory_bytes", lambda: 1.5 * model.num_parameters())

    with pytest.raises(Fault, match="too little memory"):
        served(tmp_path, quantize="int8")


def test_weights_that_a_training_wrapper_saved(tmp_path, tiny_checkpoint):
    def wrap(weights):
        weights.update({f"model.{name}": weights.pop(name) for name in list(weights)})

    edit_weights(shutil.copytree(tiny_checkpoint, tmp_path / "wrapped"), wrap)

    wrapped = served(tmp_path / "wrapped", engine="tuned")

    assert (logits_after(wrapped, IDS) == logits_after(served(tiny_checkpoint), IDS)).all()


@pytest.mark.parametrize("family", ["qwen2", "smollm3"])
def test_an_adapter_may_repeat_layers_that_have_types(tmp_path, family):
    adapter, _ = save_adapter(tmp_path, layer_replication=[(0, 2), (1, 2)])
    save_checkpoint(tmp_path / "base", tiny_model(family, pad_token_id=None))

    tuned, plain = (served(adapter, engine=engine) for engine in ("tuned", "transformers"))

    assert sum(group.layers for group in tuned.backend.network.cache.spec.groups) == 3
    np.testing.assert_allclose(logits_after(plain, IDS), logits_after(tuned, IDS), atol=1e-4)
