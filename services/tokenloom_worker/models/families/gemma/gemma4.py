"""Gemma 4: heads whose size depends on the layer, and layers that read an earlier one's cache.

The small models have a further input for each layer, and one model has experts beside its MLP.
"""

from dataclasses import replace
from typing import Any

from tokenloom_worker.models.families.parts.dense import Parts
from tokenloom_worker.models.families.parts.experts import experts, moe, router
from tokenloom_worker.models.rope import rope_of
from tokenloom_worker.models.spec import (
    AttentionSpec,
    BranchesSpec,
    DecoderSpec,
    LayerInputSpec,
    LayerInputsSpec,
    LayerSpec,
    LinearSpec,
    MlpSpec,
    NormSpec,
    TensorSpec,
    UnsupportedError,
)


def spec(config: Any) -> DecoderSpec:
    layers = range(config.num_hidden_layers)
    by_layer = [_parts_of(config.per_layer_config[index]) for index in layers]
    first_shared = len(layers) - config.num_kv_shared_layers
    has_inputs = bool(getattr(config, "hidden_size_per_layer_input", 0))

    def layer(index: int, parts: Parts) -> LayerSpec:
        return LayerSpec(
            _attention(parts, index, first_shared),
            _mlp(parts, index, index >= first_shared and config.use_double_wide_mlp),
            _layer_input(parts, index) if has_inputs else None,
            TensorSpec(f"model.layers.{index}.layer_scalar", (1,)),
        )

    # Published checkpoints keep keys and values for the layers that compute none.
    unused = (f"model.layers.{n}.self_attn.{x}_" for n in layers[first_shared:] for x in "kv")
    return by_layer[0].decoder(
        layers=tuple(layer(index, parts) for index, parts in enumerate(by_layer)),
        embedding_scale=config.hidden_size**0.5,
        logit_softcap=config.final_logit_softcapping,
        layer_inputs=_layer_inputs(config) if has_inputs else None,
        ignored=tuple(unused),
    )


def _parts_of(config: Any) -> Parts:
    bias = config.attention_bias
    return Parts(config, qkv_bias=bias, output_bias=bias, activation_key="hidden_activation")


def _attention(parts: Parts, index: int, first_shared: int) -> AttentionSpec:
    config, kind = parts.config, parts.config.layer_types[index]
    own = parts.attention(
        index,
        rope=rope_of(config, parts.head_dim, kind),
        window=parts.window(index),
        scale=1.0,
        value_norm=NormSpec(None, parts.head_dim, config.rms_norm_eps),
        output_norm=parts.norm(index, "post_attention_layernorm"),
        **parts.qk_norms(index),
    )
    if index < first_shared:
        key_is_value = config.attention_k_eq_v and kind == "full_attention"
        return replace(own, value=own.key) if key_is_value else own
    if not (sources := [n for n in range(first_shared) if config.layer_types[n] == kind]):
        raise UnsupportedError("layers that read another model's cache")
    return replace(own, key=None, value=None, key_norm=None, value_norm=None, cache_of=sources[-1])


def _mlp(parts: Parts, index: int, doubled: bool) -> MlpSpec | BranchesSpec:
    config, stem = parts.config, f"model.layers.{index}"
    last_norm = parts.norm(index, "post_feedforward_layernorm")
    dense = parts.mlp(
        index,
        inner=config.intermediate_size * (2 if doubled else 1),
        norm=parts.norm(index, "pre_feedforward_layernorm"),
        output_norm=last_norm,
    )
    if not getattr(config, "enable_moe_block", False):
        return dense
    count = config.num_experts
    choice = router(
        parts,
        f"{stem}.router.proj",
        count,
        chosen=config.top_k_experts,
        expert_scales=TensorSpec(f"{stem}.router.per_expert_scale", (count,)),
        norm=replace(parts.norm(index, "router"), suffix="scale"),
        input_scale=parts.width**-0.5,
    )
    routed = moe(
        parts,
        index,
        choice,
        experts(parts, f"{stem}.experts", count, config.moe_intermediate_size),
        norm=parts.norm(index, "pre_feedforward_layernorm_2"),
        output_norm=parts.norm(index, "post_feedforward_layernorm_2"),
    )
    dense = replace(dense, output_norm=parts.norm(index, "post_feedforward_layernorm_1"))
    return BranchesSpec((dense, routed), last_norm)


def _layer_input(parts: Parts, index: int) -> LayerInputSpec:
    stem, inner = f"model.layers.{index}", parts.config.hidden_size_per_layer_input
    return LayerInputSpec(
        gate=LinearSpec(f"{stem}.per_layer_input_gate", inner, parts.width),
        activation=parts.activation,
        output=LinearSpec(f"{stem}.per_layer_projection", parts.width, inner),
        output_norm=parts.norm(index, "post_per_layer_input_norm"),
    )


def _layer_inputs(config: Any) -> LayerInputsSpec:
    if (rows := config.vocab_size_per_layer_input) < config.vocab_size:
        raise UnsupportedError("tokens that have no per-layer input")
    one = config.hidden_size_per_layer_input
    every = config.num_hidden_layers * one
    return LayerInputsSpec(
        embedding=LinearSpec("model.embed_tokens_per_layer", rows, every),
        embedding_scale=one**0.5,
        projection=LinearSpec("model.per_layer_model_projection", every, config.hidden_size),
        projection_scale=config.hidden_size**-0.5,
        norm=NormSpec("model.per_layer_projection_norm", one, config.rms_norm_eps),
        scale=2**-0.5,
    )
