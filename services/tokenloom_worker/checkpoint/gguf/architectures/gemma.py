"""Gemma 2, 3 and 4. A default here is llama.cpp's, for a value that the converter may not store."""

from tokenloom_worker.checkpoint.gguf.architectures.header import (
    Config,
    Header,
    common,
    unsupported,
)
from tokenloom_worker.checkpoint.gguf.architectures.layers import (
    Architecture,
    Layer,
    fuse_experts,
    split_qkv,
)
from tokenloom_worker.checkpoint.gguf.architectures.rope import (
    factors,
    fraction,
    plain,
    rope_parameters,
)

_PATTERN = "attention.sliding_window_pattern"
_UNROTATED = 1e20  # a frequency that is divided by more than this stands for 0
_NAMES = {"ffn_norm": "pre_feedforward_layernorm"}
_GEMMA4_NAMES = _NAMES | {
    "layer_output_scale.weight": "layer_scalar",
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "ffn_gate_inp": "router.proj",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    "ffn_gate_inp.per_expert_scale": "router.per_expert_scale",  # Ollama's name
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
}


def _gemma2(header: Header) -> Config:
    return common(header, "gemma2") | {
        "rope_parameters": rope_parameters(header),
        "query_pre_attn_scalar": _query_scalar(header, layers_of_27b=46),
        "sliding_window": header.count("attention.sliding_window", 4096),
        "layer_types": header.layer_types("sliding_attention", _PATTERN, 2),
        "attn_logit_softcapping": header.number("attn_logit_softcapping", 50.0),
        "final_logit_softcapping": header.number("final_logit_softcapping", 30.0),
    }


def _gemma3(header: Header) -> Config:
    window = header.count("attention.sliding_window", 0)
    return common(header, "gemma3_text") | {
        "rope_parameters": _ropes(header, rope_parameters(header)),
        "query_pre_attn_scalar": _query_scalar(header, layers_of_27b=62),
        "sliding_window": window or header.count("context_length"),
        "layer_types": header.layer_types("sliding_attention", _PATTERN, 6 if window else 1),
        "final_logit_softcapping": header.number("final_logit_softcapping", 0) or None,
    }


def _gemma4(header: Header) -> Config:
    kinds = header.layer_types("sliding_attention", _PATTERN, 6)
    if kinds[-1] != "full_attention":  # transformers would change it
        raise unsupported("a Gemma 4 whose last layer has a sliding window")
    widths, heads = header.counts("feed_forward_length"), header.counts("attention.head_count_kv")
    heads_by_kind = dict(zip(kinds, heads, strict=True))
    first_full = f"blk.{kinds.index('full_attention')}"
    values = {f"{first_full}.attn_v.weight", f"{first_full}.attn_qkv.weight"}
    config = common(
        header,
        "gemma4_text",
        intermediate_size=widths[0],
        use_double_wide_mlp=widths[-1] != widths[0],
        head_dim=header.head_dim("attention.key_length_swa"),
        global_head_dim=header.head_dim(),
        num_key_value_heads=heads_by_kind.get("sliding_attention", heads[-1]),
        num_global_key_value_heads=heads[-1],
        attention_k_eq_v=values.isdisjoint(header.file.tensors),
        num_kv_shared_layers=header.count("attention.shared_kv_layers", 0, most=header.layers - 1),
        layer_types=kinds,
        sliding_window=header.count("attention.sliding_window"),
        rope_parameters=_ropes(header, _proportional(header)),
        final_logit_softcapping=header.number("final_logit_softcapping", 0) or None,
        hidden_size_per_layer_input=header.count("embedding_length_per_layer_input", 0),
    )
    if config["hidden_size_per_layer_input"]:
        config["vocab_size_per_layer_input"] = header.rows("per_layer_token_embd.weight")
    if header.has("ffn_gate_inp.weight"):
        config["num_experts"], config["top_k_experts"] = header.experts()
        config["moe_intermediate_size"] = header.count("expert_feed_forward_length")
        config["enable_moe_block"] = True
    return config


def _query_scalar(header: Header, layers_of_27b: int) -> int:
    """No file stores query_pre_attn_scalar. It is the head size, except in the 27B models."""
    if header.layers == layers_of_27b:
        return header.count("embedding_length") // header.count("attention.head_count")
    return header.head_dim()


def _ropes(header: Header, full: Config) -> Config:
    sliding = plain(header.number("rope.freq_base_swa", 10000.0))
    return {"full_attention": full, "sliding_attention": sliding}


def _proportional(header: Header) -> Config:
    head_dim = header.head_dim()
    divisors = factors(header, "rope_freqs.weight", head_dim) or [1.0] * (head_dim // 2)
    pairs = divisors.count(1.0)
    if any(divisor < _UNROTATED for divisor in divisors[pairs:]):
        raise unsupported("a Gemma 4 whose RoPE is not proportional")
    return {
        "rope_type": "proportional",
        "rope_theta": header.number("rope.freq_base"),
        "partial_rotary_factor": fraction(2 * pairs, head_dim),
    }


def _restore_gemma4(layer: Layer, config: Config) -> None:
    split_qkv(layer)
    fuse_experts(layer, "experts")


GEMMA2 = Architecture(_gemma2, names=_NAMES, norms_plus_one=True)
GEMMA3 = Architecture(_gemma3, names=_NAMES, norms_plus_one=True)
GEMMA4 = Architecture(_gemma4, _restore_gemma4, _GEMMA4_NAMES)
