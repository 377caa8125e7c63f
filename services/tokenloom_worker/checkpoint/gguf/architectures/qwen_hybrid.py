"""Qwen3-Next, Qwen3.5 and Qwen4: Gated DeltaNet in most layers.

Qwen3-Next is read as the equivalent Qwen3.5-MoE. transformers' Qwen3-Next fuses two projections
that a GGUF file keeps apart, often in different encodings.
"""

from dataclasses import replace
from typing import Any

import torch

from tokenloom_worker.checkpoint.gguf.architectures import qwen
from tokenloom_worker.checkpoint.gguf.architectures.header import (
    Config,
    Header,
    common,
    unsupported,
)
from tokenloom_worker.checkpoint.gguf.architectures.layers import (
    Architecture,
    Layer,
    change,
    join,
    rename,
    split_qkv,
    unstack_experts,
)
from tokenloom_worker.checkpoint.gguf.architectures.rope import rope_parameters

_QKV, _Z, _B, _A = (f"linear_attn.in_proj_{part}.weight" for part in ("qkv", "z", "b", "a"))
_CONVOLUTION, _DECAY_LOG = "linear_attn.conv1d.weight", "linear_attn.A_log"
_NAMES = {
    "attn_gate.weight": _Z,
    "ssm_beta.weight": _B,
    "ssm_alpha.weight": _A,
    "ssm_conv1d.weight": _CONVOLUTION,
    "ssm_a": _DECAY_LOG,
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_dt": "linear_attn.dt_bias",  # Ollama's name
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    **{f"ffn_{part}_shexp": f"mlp.shared_expert.{part}_proj" for part in ("gate", "up", "down")},
}
_MIXES = {
    "hc_attn": "attn_hyper_connection",
    "hc_ffn": "mlp_hyper_connection",
    "output_hc": "model.hyper_connection_mixer",
}
_MIX_PARTS = {
    "norm": "hc_norm",
    "down": "input_mix_weight_down",
    "up": "input_mix_weight_up",
    "inject": "block_inject_weight",
}
_QWEN4_NAMES = _NAMES | {
    "indexer.q_norm": "self_attn.indexer.q_layernorm",
    "indexer.k_norm": "self_attn.indexer.k_layernorm",
    **{f"{m}_{p}": f"{mix}.{part}" for m, mix in _MIXES.items() for p, part in _MIX_PARTS.items()},
}


def _dense(header: Header, model_type: str = "qwen3_5_text", **given: Any) -> Config:
    heads, marks = header.count("ssm.time_step_rank"), "attention.recurrent_layers"
    key = marks if isinstance(header.get(marks), list) else "full_attention_interval"
    kv_heads = max(header.counts("attention.head_count_kv"))  # Ollama gives linear layers 0
    return common(header, model_type, num_key_value_heads=kv_heads, **given) | {
        "rope_parameters": {"partial_rotary_factor": 1.0} | rope_parameters(header),
        "layer_types": header.layer_types("linear_attention", key, 4),
        "linear_conv_kernel_dim": header.count("ssm.conv_kernel"),
        "linear_num_key_heads": header.count("ssm.group_count", most=heads),
        "linear_key_head_dim": header.count("ssm.state_size"),
        "linear_num_value_heads": heads,
        "linear_value_head_dim": header.count("ssm.inner_size") // heads,
    }


def _moe(header: Header, model_type: str = "qwen3_5_moe_text") -> Config:
    shared = header.count("expert_shared_feed_forward_length")
    experts = qwen.experts(header) | {"shared_expert_intermediate_size": shared}
    return _dense(header, model_type, **experts)


def _qwen4(header: Header) -> Config:
    if header.get("ple.layers"):
        raise unsupported("n-gram embeddings")
    if len(ratios := set(header.counts("attention.compress_ratios")) - {0}) != 1:
        raise header.bad("attention.compress_ratios", "one ratio for all layers with attention")
    return _moe(header, "qwen4_exp_text") | {
        "hc_count": header.count("hyper_connection.count"),
        "hc_lowrank": header.count("hyper_connection.low_rank"),
        "indexer_n_heads": header.count("attention.indexer.head_count"),
        "indexer_kv_heads": 1,
        "indexer_head_dim": header.count("attention.indexer.key_length"),
        "indexer_budget": header.count("attention.indexer.top_k"),
        "indexer_compress_ratio": ratios.pop(),
        "output_gate_type": "sigmoid",  # not stored in GGUF
    }


def _restore_shared(layer: Layer) -> None:
    if _DECAY_LOG in layer:
        rename(layer, "self_attn.qkv_proj.weight", _QKV)
    split_qkv(layer, gated=True)
    unstack_experts(layer)
    change(layer, _DECAY_LOG, lambda rates: replace(rates, undo=_log_of_negated))
    change(layer, _CONVOLUTION, lambda taps: taps.reshape(taps.shape[0], 1, taps.shape[-1]))
    change(layer, "mlp.shared_expert_gate.weight", lambda gate: gate.reshape(1, gate.shape[-1]))


def _restore_next(layer: Layer, config: Config) -> None:
    """A fused matrix holds all the rows of one key head, then all those of the next."""
    _restore_shared(layer)
    groups, key = config["linear_num_key_heads"], config["linear_key_head_dim"]
    heads = config["linear_num_value_heads"] // groups
    values = heads * config["linear_value_head_dim"]
    if fused := layer.pop("ssm_ba.weight", None):
        layer[_B], layer[_A] = fused.split(heads, heads, groups=groups)
    if fused := layer.pop("ssm_in.weight", None):  # from an earlier converter
        *qkv, layer[_Z] = fused.split(key, key, values, values, groups=groups)
        layer[_QKV] = fused.of_rows(torch.cat([p.rows for p in qkv if p.rows is not None]))


def _restore(layer: Layer, config: Config) -> None:
    """The file has each key head's first value head, then each one's second, and so on."""
    _restore_shared(layer)
    groups, dim = config["linear_num_key_heads"], config["linear_value_head_dim"]
    heads = config["linear_num_value_heads"] // groups
    if heads == 1:
        return
    keys = 2 * groups * config["linear_key_head_dim"]
    moved = {_QKV: (dim, keys), _CONVOLUTION: (dim, keys), _Z: (dim, 0)}
    moved |= dict.fromkeys((_B, _A, _DECAY_LOG, "linear_attn.dt_bias"), (1, 0))
    for name in moved.keys() & layer.keys():
        layer[name] = layer[name].swap_rows(1, heads, groups, *moved[name])
    change(layer, "linear_attn.out_proj.weight", lambda out: out.swap_columns(heads, groups, dim))


def _restore_qwen4(layer: Layer, config: Config) -> None:
    _restore(layer, config)
    parts = "indexer.q_proj.weight", "indexer.k_proj.weight"
    join(layer, "self_attn.indexer.index_qk_proj.weight", *parts)


def _log_of_negated(rates: torch.Tensor) -> torch.Tensor:
    return rates.double().neg().log().float()


QWEN3_NEXT = Architecture(_moe, _restore_next, _NAMES, norms_plus_one=True)
QWEN3_5 = Architecture(_dense, _restore, _NAMES, norms_plus_one=True)
QWEN3_5_MOE = Architecture(_moe, _restore, _NAMES, norms_plus_one=True)
QWEN4 = Architecture(_qwen4, _restore_qwen4, _QWEN4_NAMES, norms_plus_one=True)
