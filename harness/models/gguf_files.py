"""Tiny GGUF files, written by the gguf library."""

import gguf
import torch
from gguf import GGMLQuantizationType, TokenType

from harness.models import vocabulary
from harness.models.checkpoints import tiny_model

TOKENIZER = {
    "tokenizer.ggml.model": "llama",
    "tokenizer.ggml.tokens": vocabulary.TOKENS,
    "tokenizer.ggml.token_type": [
        int(kind)
        for kind, count in (
            (TokenType.CONTROL, len(vocabulary.CONTROL)),
            (TokenType.BYTE, 256),
            (TokenType.NORMAL, len(vocabulary.WORDS)),
        )
        for _ in range(count)
    ],
    "tokenizer.ggml.bos_token_id": vocabulary.BOS,
    "tokenizer.ggml.eos_token_id": vocabulary.EOS,
    "tokenizer.chat_template": vocabulary.CHATML,
}


def write_gguf(path, metadata, tensors=None, architecture="llama", **options):
    """`tensors` has bytes and a type for each name. A value of None leaves its key out."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, value in metadata.items():
        if type(value) is int:
            writer.add_uint32(key, value)
        elif value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, (data, kind) in (tensors or {}).items():
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def blocky_model(family="llama", **overrides):
    """Its rows are whole blocks of 32 weights."""
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "head_dim": 16}
    return tiny_model(family, **sizes | overrides)


def mixed_types(name):
    """Neither attention's three matrices nor the MLP's two are of one type."""
    return "F16" if "attn_k" in name else "Q8_0" if "attn_v" in name or "up" in name else "Q4_0"


def save_gguf(path, model=None, types="F32", metadata=None, **options):
    """Of a Llama or a Qwen3, whose weights are left rounded as the file has them.

    `types` is the matrices' type, or a function from a GGUF name to it.
    """
    model = model or blocky_model()
    config, tensors = model.config, {}
    family = config.model_type
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[family.upper()], config.num_hidden_layers)
    for name, weight in model.named_parameters():
        own = names.get_name(name, [".weight"])
        label = "F32" if weight.dim() == 1 else types(own) if callable(types) else types
        kind = GGMLQuantizationType[label]
        data = gguf.quantize(weight.numpy().copy(), kind)
        weight.copy_(torch.from_numpy(gguf.dequantize(data, kind)))
        if family == "llama" and name.endswith(("q_proj.weight", "k_proj.weight")):
            # RoPE pairs a head's two halves in transformers, and neighbours in llama.cpp.
            halves = data.reshape(-1, 2, config.head_dim // 2, data.shape[1])
            data = halves.swapaxes(1, 2).reshape(data.shape)
        tensors[own] = data, kind
    shape = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": config.head_dim,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "rope.freq_base": float(config.rope_parameters["rope_theta"]),
    }
    values = {f"{family}.{key}": value for key, value in shape.items()}
    return write_gguf(path, values | TOKENIZER | (metadata or {}), tensors, family, **options)
