"""The tuned decoder against unmodified transformers."""

import numpy as np
import psutil
import pytest
import torch
import transformers

from harness.models.checkpoints import (
    in_float32,
    logits_after,
    save_checkpoint,
    served,
    tiny_model,
    tuned,
)
from tokenloom_worker.batch import Chunk
from tokenloom_worker.models.families import decoder_spec
from tokenloom_worker.models.spec import UnsupportedError


def rope(rope_type, **values):
    return {"rope_parameters": {"rope_type": rope_type, "rope_theta": 10000.0, **values}}


STRETCHED = {"factor": 4.0, "original_max_position_embeddings": 64}
SOME_LAYERS_SLIDE = {"use_sliding_window": True, "sliding_window": 21, "max_window_layers": 1}
ALTERNATING = {"sliding_window": 21, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA = ALTERNATING | {"query_pre_attn_scalar": 7}
LOW_CAPS = {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 4.0}
TWO_ROPES = {
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        "full_attention": {"rope_type": "linear", "rope_theta": 1e6, "factor": 8.0},
    }
}
MULTIPLIERS = {"embedding_multiplier": 12.0, "residual_multiplier": 0.22}
MULTIPLIERS |= {"attention_multiplier": 0.125, "logits_scaling": 8.0}
EVERY_OTHER_ROPE = {"no_rope_layer_interval": 2, "pad_token_id": 0}
VARIANTS = {
    "llama": ("llama", {}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "tied head": ("llama", {"tie_word_embeddings": True}),
    "ungrouped heads": ("llama", {"num_key_value_heads": 6}),
    "one kv head": ("llama", {"num_attention_heads": 30, "num_key_value_heads": 1}),
    "wide heads": ("llama", {"head_dim": 80}),
    "whole tiles": ("llama", {"hidden_size": 192, "head_dim": 32, "intermediate_size": 256}),
    "linear rope": ("llama", rope("linear", factor=4.0)),
    "llama3 rope": ("llama", rope("llama3", low_freq_factor=1, high_freq_factor=4, **STRETCHED)),
    "yarn rope": ("qwen2", rope("yarn", **STRETCHED)),
    "mistral": ("mistral", {"sliding_window": None}),
    "mistral window": ("mistral", {"sliding_window": 21}),
    "window within a block": ("mistral", {"sliding_window": 3}),
    "qwen2": ("qwen2", {}),
    "qwen2 window": ("qwen2", SOME_LAYERS_SLIDE),
    "qwen3": ("qwen3", {"head_dim": 24}),
    "qwen3 window and bias": ("qwen3", SOME_LAYERS_SLIDE | {"attention_bias": True}),
    "gemma2": ("gemma2", GEMMA),
    "gemma2 with low caps": ("gemma2", GEMMA | LOW_CAPS | {"attention_bias": True}),
    "gemma2 without caps": ("gemma2", GEMMA | dict.fromkeys(LOW_CAPS)),
    "gemma3": ("gemma3_text", GEMMA | TWO_ROPES | {"head_dim": 32, "num_key_value_heads": 1}),
    "gemma3 in bfloat16, capped": ("gemma3_text", GEMMA | LOW_CAPS | {"dtype": torch.bfloat16}),
    "granite": ("granite", MULTIPLIERS | {"mlp_bias": True, "tie_word_embeddings": True}),
    "smollm3": ("smollm3", EVERY_OTHER_ROPE),
    "smollm3 window": ("smollm3", EVERY_OTHER_ROPE | ALTERNATING | {"use_sliding_window": True}),
    "bfloat16": ("qwen3", {"dtype": torch.bfloat16, "tie_word_embeddings": True}),
    "float16": ("qwen2", {"dtype": torch.float16, "tie_word_embeddings": True}),
}


@pytest.mark.parametrize(("family", "options"), VARIANTS.values(), ids=VARIANTS)
def test_logits_match_transformers_in_float32(family, options):
    model = tiny_model(family, **options)
    ids = np.random.default_rng(0).integers(model.config.vocab_size, size=130).tolist()
    expected = in_float32(model)(torch.tensor([ids])).logits[0].numpy()
    graph, blocks = tuned(model), [9, 3, 40, 7, 1, 22, 0, 63, 5]

    for start, end in [(0, 1), (1, 110), *((n, n + 1) for n in range(110, 130))]:
        logits = graph.forward([Chunk(ids[start:end], start, blocks, wants_logits=True)])
        np.testing.assert_allclose(logits[0], expected[end - 1], atol=5e-4)


@pytest.mark.parametrize(
    ("family", "options", "named"),
    [
        ("gpt2", {}, "gpt2"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "bidirectional"),
        ("llama", {"hidden_act": "gelu"}, "gelu"),
        ("llama", rope("dynamic", factor=2.0), "dynamic"),
        ("llama", {"quantization_config": {"quant_method": "gptq"}}, "quantised"),
    ],
)
def test_what_the_decoder_lacks_is_named(family, options, named):
    with pytest.raises(UnsupportedError, match=named):
        decoder_spec(transformers.AutoConfig.for_model(family, **options))


@pytest.mark.parametrize("as_on_the_hub", [True, False])
def test_the_text_half_of_gemma3_with_vision(tmp_path, as_on_the_hub):
    text = tiny_model("gemma3_text", **GEMMA, **TWO_ROPES).config
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 1, "image_size": 28, "patch_size": 14}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=4
    )
    model, ids = transformers.Gemma3ForConditionalGeneration(config).eval(), list(range(5, 60))
    for weight in model.requires_grad_(False).parameters():
        weight.normal_(0, 0.2)
    model.save_pretrained(save_checkpoint(tmp_path), save_original_format=as_on_the_hub)

    loaded = served(tmp_path, engine="tuned")

    expected = model(torch.tensor([ids])).logits[0, -1]
    np.testing.assert_allclose(logits_after(loaded, ids), expected, atol=5e-4)
    plain = served(tmp_path, engine="transformers").info
    assert (plain.model_fingerprint, plain.architecture) == (
        loaded.info.model_fingerprint,
        "gemma3",
    )


def test_cache_pages_cost_memory_only_once_used():
    graph = tuned(tiny_model())
    graph.forward([Chunk([1], 0, [0], wants_logits=True)])
    before = psutil.Process().memory_info().rss

    graph.allocate_cache(2**30 // graph.cache.spec.block_bytes)
    graph.forward([Chunk([1] * 32, 0, [0, 1], wants_logits=True)])

    assert psutil.Process().memory_info().rss - before < 32 * 2**20
