"""Checkpoints with random weights, to time a family without its real ones.

They have SmolLM2's tokenizer, so llama.cpp's converter takes them too.
"""

from pathlib import Path

import torch
import transformers

from harness.cluster import SMOLLM

# A model type, then (width, layers, heads, KV heads, head size), then what else it needs.
SHAPES = {
    "gemma3": (
        "gemma3_text",
        (640, 18, 4, 1, 256),
        {"intermediate_size": 2048, "sliding_window": 512},
    ),
    "moe": (
        "qwen3_moe",
        (768, 12, 12, 4, 64),
        {
            "moe_intermediate_size": 512,
            "num_experts": 32,
            "num_experts_per_tok": 4,
            "norm_topk_prob": True,
        },
    ),
    "hybrid": (
        "qwen3_5_text",
        (1024, 12, 8, 2, 256),
        {"intermediate_size": 3584, "linear_num_value_heads": 16},
    ),
}
TITLES = {"gemma3": "Gemma 3", "moe": "Qwen3-MoE", "hybrid": "Qwen3.5"}
SIZES = (
    "hidden_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
)


def save_shape(name: str, folder: Path) -> None:
    model_type, sizes, options = SHAPES[name]
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM)
    config = transformers.AutoConfig.for_model(
        model_type,
        vocab_size=len(tokenizer),
        max_position_embeddings=8192,
        tie_word_embeddings=True,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
        **dict(zip(SIZES, sizes, strict=True)) | options,
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
