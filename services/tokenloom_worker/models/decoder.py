"""The tuned decoder: Llama, Mistral, Qwen2 and Qwen3, written once against the kernel interface."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenloom_worker.kernels.interface import AttentionSpec, Graph, Linear, Matrix, Norm, Rows

_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
# The others change with the sequence's length, so cached keys would go stale.
_ROPE_TYPES = ("default", "linear", "llama3", "yarn")


def missing_feature(config: Any) -> str | None:
    """What this transformers config needs that the decoder lacks, if anything."""
    if config.model_type not in _FAMILIES:
        return f"the {config.model_type} architecture"
    if hasattr(config, "auto_map"):
        return "the checkpoint's own code"
    if getattr(config, "quantization_config", None):
        return "quantised weights"
    if config.hidden_act != "silu":
        return f"the {config.hidden_act} activation"
    if config.rope_parameters["rope_type"] not in _ROPE_TYPES:
        return f"{config.rope_parameters['rope_type']} RoPE scaling"
    if config.rope_parameters.get("partial_rotary_factor", 1) != 1:
        return "a partial_rotary_factor"
    if not getattr(config, "is_causal", True):
        return "bidirectional attention"
    return None


def attention_spec(model: Any, context_length: int, ranks: int = 1) -> AttentionSpec:
    """Of one rank's heads."""
    config = model.config
    return AttentionSpec(
        layers=config.num_hidden_layers,
        query_heads=config.num_attention_heads // ranks,
        kv_heads=config.num_key_value_heads // ranks,
        head_dim=model.model.layers[0].self_attn.head_dim,
        rotations=_rotations(model.model.rotary_emb, context_length),
    )


def record(model: Any, spec: AttentionSpec, graph: Graph[Matrix, Rows]) -> None:
    """Describes the forward pass of a transformers model to `graph`.

    It empties `model` layer by layer, so that the weights are never held twice. If the model is
    one rank's shard, each buffer has that rank's columns, and every product reads them all joined.
    """
    config, body = model.config, model.model
    width, heads_width = config.hidden_size, config.num_attention_heads * spec.head_dim
    hidden, normed = graph.rows(body.embed_tokens.weight.shape[1]), graph.rows(width)
    qkv = graph.rows((spec.query_heads + 2 * spec.kv_heads) * spec.head_dim)
    attended = graph.rows(spec.query_heads * spec.head_dim)
    gated = graph.rows(len(body.layers[0].mlp.up_proj.weight))

    embedding = graph.pack(Linear(body.embed_tokens.weight))
    graph.embed(embedding, hidden)
    tied, head = model.lm_head.weight is body.embed_tokens.weight, embedding
    body.embed_tokens = None
    if not tied:
        head = graph.pack(_linear(model.lm_head))
    model.lm_head = None
    for index in range(spec.layers):
        layer = body.layers.pop(0)
        attention, mlp = layer.self_attn, layer.mlp
        projections = map(_linear, (attention.q_proj, attention.k_proj, attention.v_proj))

        graph.rms_norm(graph.joined(hidden, width), _norm(layer.input_layernorm), normed)
        graph.linear(normed, graph.pack(*projections), qkv)
        graph.rotate_and_cache(qkv, index, _qk_norms(attention))
        graph.attend(qkv, index, _window(config, attention), attended)
        output = graph.pack(_linear(attention.o_proj))
        graph.add_linear(graph.joined(attended, heads_width), output, hidden)

        gate_and_up = graph.pack_gated(_linear(mlp.gate_proj), _linear(mlp.up_proj))
        graph.rms_norm(graph.joined(hidden, width), _norm(layer.post_attention_layernorm), normed)
        graph.gated_linear(normed, gate_and_up, gated)
        down = graph.pack(_linear(mlp.down_proj))
        graph.add_linear(graph.joined(gated, config.intermediate_size), down, hidden)

    graph.output(graph.joined(hidden, width), _norm(body.norm), head)


def _rotations(rotary: Any, context_length: int) -> NDArray[np.float32]:
    # Angles are rounded to float32, as in training. Their sines are taken in float64 and rounded,
    # which hides the differences between one machine's libm and another's.
    positions = np.arange(context_length, dtype=np.float32)
    angles = np.outer(positions, rotary.inv_freq.float().numpy()).astype(np.float64)
    table = np.stack([np.cos(angles), np.sin(angles)], axis=1).astype(np.float32)
    return table * np.float32(rotary.attention_scaling)


def _window(config: Any, attention: Any) -> int | None:
    # Mistral has one window for all layers; Qwen sets it layer by layer.
    owner = config if config.model_type == "mistral" else attention
    return getattr(owner, "sliding_window", None)


def _qk_norms(attention: Any) -> tuple[Norm, Norm] | None:
    if not hasattr(attention, "q_norm"):
        return None
    return _norm(attention.q_norm), _norm(attention.k_norm)


def _linear(module: Any) -> Linear:
    return Linear(module.weight, module.bias)


def _norm(module: Any) -> Norm:
    return Norm(module.weight, module.variance_epsilon)
