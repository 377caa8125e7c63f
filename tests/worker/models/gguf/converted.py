"""Tiny models, and what llama.cpp's converter makes of them, which converted.tar.xz keeps.

After a change to CASES, make the archive again with a checkout of llama.cpp (last: 0c1e57098):

    PYTHONPATH=.:$LLAMA:$LLAMA/gguf-py python tests/worker/models/gguf/converted.py
"""

import json
import tarfile
import tempfile
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from harness.models.checkpoints import tiny_model

ARCHIVE = Path(__file__).with_suffix(".tar.xz")
VOCABULARY = 48
_PERIOD = 509  # of every tensor's values, so that the archive is small


class Case(NamedTuple):
    family: str
    values: dict
    fused: bool = False  # by --fuse-qkv and --fuse-gate-up-exps


def rope(kind, theta=500.0, **others):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": theta, **others}}


def llama3(original):
    limits = {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    values = rope("llama3", 5e4, factor=32.0, original_max_position_embeddings=original, **limits)
    return values | {"max_position_embeddings": 4 * original}


def by_layer_type(full, theta):
    ropes = {"full_attention": full, "sliding_attention": rope("default", theta)}
    return {"rope_parameters": {kind: one["rope_parameters"] for kind, one in ropes.items()}}


# Every matrix has a multiple of 32 inputs, so that it can be quantised.
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_attention_heads": 4,
    "head_dim": 16,
    "pad_token_id": 0,
    "rms_norm_eps": 1e-3,
}
YARN = {"factor": 8.0, "original_max_position_embeddings": 32}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
QWEN_EXPERTS = EXPERTS | {"num_experts": 3, "norm_topk_prob": True}
HYBRID = {"head_dim": 24, "linear_key_head_dim": 8, "linear_value_head_dim": 16}
HYBRID_MOE = HYBRID | QWEN_EXPERTS | {"shared_expert_intermediate_size": 64}
GEMMA = {"sliding_window": 9, "query_pre_attn_scalar": 16}
GEMMA4 = {"global_head_dim": 32, "vocab_size_per_layer_input": VOCABULARY}
LONG = {"short_factor": [1.0, 1.5, 2.0], "long_factor": [2.0, 5.0, 9.0]}

CASES = {
    "llama": Case("llama", {"attention_bias": True, "mlp_bias": True} | rope("linear", factor=2.0)),
    "llama-fused": Case("llama", {"attention_bias": True, "tie_word_embeddings": True}, fused=True),
    "llama-3": Case("llama", llama3(8192)),
    "llama-3-other-scaling": Case("llama", llama3(64)),
    "mistral": Case("mistral", {"sliding_window": None, "num_attention_heads": 6}),
    "mixtral": Case("mixtral", {"num_local_experts": 3, "intermediate_size": 32}),
    "ministral3": Case(
        "ministral3", rope("yarn", **YARN, llama_4_scaling_beta=0.3, mscale=1.0, mscale_all_dim=1.0)
    ),
    "granite": Case(
        "granite",
        {"head_dim": 8, "attention_multiplier": 0.2, "embedding_multiplier": 3.0}
        | {"residual_multiplier": 0.4, "logits_scaling": 2.0},
    ),
    "smollm3": Case("smollm3", {"num_hidden_layers": 4}),
    "qwen2": Case("qwen2", rope("yarn", **YARN, beta_fast=4.0, beta_slow=0.5)),
    "qwen3": Case("qwen3", {}),
    "qwen3-moe": Case("qwen3_moe", QWEN_EXPERTS),
    "qwen3-next": Case("qwen3_next", HYBRID_MOE),
    "qwen3.5": Case("qwen3_5", HYBRID),
    "qwen3.5-moe-fused": Case("qwen3_5_moe", HYBRID_MOE, fused=True),
    "qwen4": Case(
        "qwen4_exp_text",
        HYBRID_MOE
        | {"layer_types": ["linear_attention", "full_attention"], "output_gate_type": "sigmoid"}
        | {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "hc_count": 2, "hc_lowrank": 32}
        | {"indexer_n_heads": 18, "indexer_kv_heads": 1, "indexer_head_dim": 24}
        | {"indexer_budget": 20, "indexer_compress_ratio": 4}
        | rope("default", partial_rotary_factor=0.25),
    ),
    "glm-4.5": Case(
        "glm4_moe",
        EXPERTS
        | {"n_routed_experts": 6, "n_group": 2, "use_qk_norm": True, "attention_bias": True},
    ),
    "gpt-oss": Case(
        "gpt_oss",
        {"num_local_experts": 3, "num_experts_per_tok": 2, "swiglu_limit": 7.0}
        | rope("yarn", **YARN, truncate=False),
    ),
    "gemma2": Case("gemma2", GEMMA | {"attn_logit_softcapping": 2.0}),
    "gemma3": Case(
        "gemma3_text",
        GEMMA | {"num_hidden_layers": 6} | by_layer_type(rope("linear", factor=8.0), 100.0),
    ),
    "gemma4-small": Case(
        "gemma4", GEMMA4 | {"hidden_size_per_layer_input": 32, "use_double_wide_mlp": True}
    ),
    "gemma4-moe": Case(
        "gemma4",
        GEMMA4
        | {"hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0, "enable_moe_block": True}
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
        | {"num_experts": 3, "top_k_experts": 2, "moe_intermediate_size": 32},
    ),
    "phi3": Case(
        "phi3",
        {"head_dim": 8, "sliding_window": 30, "original_max_position_embeddings": 32}
        | rope("longrope", partial_rotary_factor=0.75, **LONG),
    ),
    "olmo2": Case("olmo2", {}),
    "olmo3": Case("olmo3", by_layer_type(rope("yarn", **YARN), 500.0)),
}


def original(name):
    """Its weights depend on no library's random numbers."""
    model = tiny_model(CASES[name].family, **SIZES | CASES[name].values)
    noise = np.array([zlib.crc32(b"%d" % n**3) % 101 - 50 for n in range(_PERIOD)]) / 128
    for key, weight in model.state_dict().items():
        mean = 1 if "norm" in key or key.endswith(("scale", "scalar")) else 0
        mean = -3 if key.endswith("A_log") else mean
        places = (zlib.crc32(key.encode()) + np.arange(weight.numel())) % _PERIOD
        weight.copy_(torch.from_numpy(mean + noise[places]).view(weight.shape))
    model.set_attn_implementation("eager")  # the others skip a cap on the scores
    return model


def convert(folder, path, fused=False):
    """Leaves the tokenizer out."""
    import conversion
    import gguf

    config = conversion.ModelBase.load_hparams(folder, False)
    text = config.get("text_config", config)
    # Gemma 3's converter counts the tokens.
    tokens = {"model": {"vocab": [""] * text["vocab_size"]}, "added_tokens": []}
    (folder / "tokenizer.json").write_text(json.dumps(tokens))
    kind = conversion.get_model_class(
        conversion.get_model_architecture(config, conversion.ModelType.TEXT)
    )
    kind.no_mtp = True
    options = {"fuse_qkv": fused, "fuse_gate_up_exps": fused, "eager": True}
    converter = kind(folder, gguf.LlamaFileType.ALL_F32, path, **options)
    converter = getattr(converter, "impl", converter)
    converter.set_vocab = lambda: None
    if kinds := converter.hparams.get("layer_types"):  # as published, which the converter expects
        converter.hparams["layer_types"] = [k.replace("indexed", "full") for k in kinds]
    converter.write()


def main():
    with tempfile.TemporaryDirectory() as scratch, tarfile.open(ARCHIVE, "w:xz") as archive:
        for name, case in CASES.items():
            folder, path = Path(scratch, name), Path(scratch, f"{name}.gguf")
            original(name).save_pretrained(folder)
            convert(folder, path, case.fused)
            entry = tarfile.TarInfo(path.name)
            entry.size = path.stat().st_size
            with path.open("rb") as file:
                archive.addfile(entry, file)


if __name__ == "__main__":
    main()
