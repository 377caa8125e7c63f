"""SmolLM2 as a GGUF file, for llama-server. It is written once, and kept beside the hub's files."""

import json
import os
from pathlib import Path

import huggingface_hub

from harness.cluster import SMOLLM


def smollm_gguf():
    path = huggingface_hub.cached_assets_path("tokenloom", "tests") / "smollm2-135m-q8_0.gguf"
    if not path.exists():
        unfinished = path.with_suffix(f".{os.getpid()}")
        _write(unfinished)
        unfinished.rename(path)
    return path


def _download(name):
    return Path(huggingface_hub.hf_hub_download(SMOLLM, name))


def _write(path):
    import gguf
    from safetensors.torch import load_file

    config = json.loads(_download("config.json").read_text())
    layers, heads = config["num_hidden_layers"], config["num_attention_heads"]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(layers)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    _add_tokenizer(writer, config, gguf.TokenType)

    names, q8 = (
        gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers),
        gguf.GGMLQuantizationType.Q8_0,
    )
    for name, tensor in load_file(_download("model.safetensors")).items():
        values, own_name = tensor.float().numpy(), names.get_name(name, [".weight"])
        if "q_proj" in name or "k_proj" in name:
            # RoPE pairs a head's two halves in transformers, and neighbours in llama.cpp.
            halves = values.reshape(-1, 2, config["hidden_size"] // heads // 2, values.shape[1])
            values = halves.swapaxes(1, 2).reshape(values.shape)
        if values.ndim == 1:
            writer.add_tensor(own_name, values)
        else:
            writer.add_tensor(own_name, gguf.quantize(values, q8), raw_dtype=q8)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_tokenizer(writer, config, kinds):
    tokenizer = json.loads(_download("tokenizer.json").read_text())
    ids, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    control = {token["content"] for token in tokenizer["added_tokens"]}
    tokens = sorted(ids, key=ids.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([kinds.CONTROL if t in control else kinds.NORMAL for t in tokens])
    writer.add_token_merges(merges)
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(
        json.loads(_download("tokenizer_config.json").read_text())["chat_template"]
    )
