"""Each switch in the newer families' configs, on tiny odd-sized models, against transformers."""

import numpy as np
import pytest
import torch
import transformers

from harness.models.checkpoints import in_float32, logits_in_steps, on_the_grid, tiny_model, tuned
from tokenloom_worker.kernels.formats import WeightFormat
from tokenloom_worker.models.families import decoder_spec
from tokenloom_worker.models.spec import UnsupportedError

IDS = np.random.default_rng(0).integers(260, size=90).tolist()
BIAS = {"attention_bias": True}
BFLOAT16 = {"dtype": torch.bfloat16, "tie_word_embeddings": True}
GROUPS = {"n_routed_experts": 12, "n_group": 4, "topk_group": 2, "n_shared_experts": 2}
GEMMA_EXPERTS = {"enable_moe_block": True, "num_experts": 7, "top_k_experts": 3}
GEMMA_EXPERTS |= {"moe_intermediate_size": 36}
KEY_IS_VALUE = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1}
PHI_TOWERS = {
    "vision_config": TOWER | {"num_hidden_layers": 2},
    "audio_config": TOWER | {"num_blocks": 1, "nemo_conv_channels": 16, "ext_pw_out_channel": 16},
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}


def long_rope(after):
    factors = {"short_factor": [1.0, 1.1, 1.3], "long_factor": [1.0, 3.0, 9.0]}
    rope = {"rope_type": "longrope", "partial_rotary_factor": 0.6, **factors}
    return {"rope_parameters": rope, "original_max_position_embeddings": after}


VARIANTS = {
    "qwen3_moe": ("qwen3_moe", {}),
    "qwen3_moe, unnormalised": ("qwen3_moe", {"norm_topk_prob": False, "mlp_only_layers": [0]}),
    "qwen3_moe, every other layer": ("qwen3_moe", BIAS | {"decoder_sparse_step": 2}),
    "qwen3_moe, window": ("qwen3_moe", {"use_sliding_window": True, "sliding_window": 21}),
    "qwen3_moe, all experts": ("qwen3_moe", BFLOAT16 | {"num_experts_per_tok": 7}),
    "mixtral": ("mixtral", {}),
    "mixtral, one expert": ("mixtral", {"sliding_window": 21, "num_experts_per_tok": 1}),
    "glm4_moe": ("glm4_moe", {}),
    "glm4_moe, groups": ("glm4_moe", GROUPS | BIAS | {"use_qk_norm": True}),
    "glm4_moe, unnormalised": ("glm4_moe", BFLOAT16 | {"norm_topk_prob": False}),
    "glm4_moe, none shared": ("glm4_moe", {"n_shared_experts": 0, "first_k_dense_replace": 0}),
    "gpt_oss": ("gpt_oss", {}),
    "gpt_oss, yarn": ("gpt_oss", {"rope_parameters": YARN, "attention_bias": False}),
    "qwen3_5": ("qwen3_5", {}),
    "qwen3_5, ungrouped": ("qwen3_5", BIAS | {"linear_num_key_heads": 6}),
    "qwen3_5, short convolution": ("qwen3_5", BFLOAT16 | {"linear_conv_kernel_dim": 2}),
    "qwen3_5, yarn": ("qwen3_5", {"rope_parameters": YARN}),
    "qwen3_5_moe": ("qwen3_5_moe", {}),
    "qwen3_next": ("qwen3_next", {}),
    "qwen3_next, unnormalised": ("qwen3_next", {"norm_topk_prob": False, "mlp_only_layers": [1]}),
    "gemma4": ("gemma4", {}),
    "gemma4, wide": ("gemma4", BIAS | {"use_double_wide_mlp": True}),
    "gemma4, shared key as value": ("gemma4", BFLOAT16 | KEY_IS_VALUE),
    "gemma4, experts": ("gemma4", GEMMA_EXPERTS | {"hidden_size_per_layer_input": 0}),
    "gemma4_unified": ("gemma4_unified", {}),
    "gemma4_unified, shared": ("gemma4_unified", {"num_kv_shared_layers": 1}),
    "ministral": ("ministral", {}),
    "ministral3": ("ministral3", {}),
    "ministral3, window": ("ministral3", {"sliding_window": 21}),
    "phi3": ("phi3", {}),
    "phi3, partial": ("phi3", {"partial_rotary_factor": 0.6, "sliding_window": 21}),
    "phi3, short of LongRoPE": ("phi3", long_rope(len(IDS))),
    "phi3, LongRoPE": ("phi3", long_rope(len(IDS) - 1)),
    "phi4_multimodal": ("phi4_multimodal", PHI_TOWERS | {"pad_token_id": 0}),
    "olmo2": ("olmo2", {}),
    "olmo2, one kv head": ("olmo2", BIAS | {"num_key_value_heads": 1}),
    "olmo3": ("olmo3", {"rope_scaling": YARN}),
}


def expected_logits(model):
    return in_float32(model)(torch.tensor([IDS]), use_cache=False).logits[0]


@pytest.mark.parametrize(("family", "options"), VARIANTS.values(), ids=VARIANTS)
def test_logits_match_transformers_in_float32(family, options):
    model = tiny_model(family, **options)

    logits = logits_in_steps(tuned(model), IDS)

    np.testing.assert_allclose(logits, expected_logits(model), atol=1e-3)


@pytest.mark.parametrize(
    "variant",
    ["glm4_moe", "gpt_oss", "qwen3_next", "gemma4", "gemma4, experts", "phi3", "olmo3"],
)
def test_int8_holds_every_matrix_but_the_routers(variant):
    family, options = VARIANTS[variant]
    model = on_the_grid(tiny_model(family, **options))
    for name, weight in model.named_parameters():
        if name.endswith((".gate.weight", "router.weight", "router.proj.weight")):
            weight.normal_(0, 0.2)  # off the grid

    logits = logits_in_steps(tuned(model, format_of=WeightFormat.INT8), IDS)

    np.testing.assert_allclose(logits, expected_logits(model), atol=2e-3)


@pytest.mark.parametrize(
    ("family", "options", "named"),
    [
        ("gpt_oss", {"swiglu_alpha": 1.0}, "swiglu_alpha"),
        ("mixtral", {"num_experts_per_tok": 9}, "9 of 8 experts"),
        ("olmo2", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("qwen3_5_text", {"hidden_act": "gelu_new"}, "gelu_new activation after a convolution"),
        ("qwen3_5_text", {"attn_output_gate": False}, "attention without a gate"),
        ("qwen3_5_text", {"output_gate_type": "sigmoid"}, "sigmoid"),
        ("qwen3_5_text", {"linear_num_value_heads": 24}, "recurrent heads"),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, "bidirectional"),
        ("gemma4_text", {"num_kv_shared_layers": 30}, "another model's cache"),
        ("gemma4_text", {"vocab_size_per_layer_input": 9}, "per-layer input"),
        ("mistral3", {"text_config": {"model_type": "gpt2"}}, "gpt2"),
    ],
)
def test_what_the_decoder_lacks_is_named(family, options, named):
    with pytest.raises(UnsupportedError, match=named):
        decoder_spec(transformers.AutoConfig.for_model(family, **options))
