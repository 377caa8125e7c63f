"""What a model needs that only the CPU's kernels have, or only an unsplit model."""

from collections.abc import Mapping

from tokenloom_worker.kernels.interface import Activation
from tokenloom_worker.models.spec import AttentionSpec, DecoderSpec, MlpSpec


def missing_when_split(spec: DecoderSpec) -> str:
    """The first such feature, or "". `missing_on_gpus` names these too."""
    attentions = list(spec.attentions())
    needed = {
        "experts": not all(isinstance(layer.mlp, MlpSpec) for layer in spec.layers),
        "recurrent layers": len(attentions) < len(spec.layers),
        "hyper-connections": spec.final_mix,
        "per-layer inputs": spec.layer_inputs,
        "shared keys and values": not all(a.key for a in attentions),
        "heads of several shapes": len(set(map(_heads, attentions))) > 1,
        "gated attention": any(a.gate for a in attentions),
        "norms across heads": any(map(_norms_across_heads, attentions)),
    }
    return _first(needed)


def missing_on_gpus(spec: DecoderSpec) -> str:
    attentions, layers = list(spec.attentions()), spec.layers
    mlps = [layer.mlp for layer in layers if isinstance(layer.mlp, MlpSpec)]
    parts: list[AttentionSpec | MlpSpec] = [*attentions, *mlps]
    scales = {spec.embedding_scale, spec.residual_scale, spec.logit_scale}
    needed = {
        "GELU": any(mlp.activation != Activation.SILU for mlp in mlps),
        "output norms": any(part.output_norm or not part.norm for part in parts),
        "soft caps": spec.logit_softcap or any(a.softcap for a in attentions),
        "multipliers": scales != {1} or any(layer.scale for layer in layers),
        "layers without RoPE": not all(a.rope for a in attentions),
        "partial RoPE": any(
            a.rope and 2 * len(a.rope.frequencies) < a.head_dim for a in attentions
        ),
        "LongRoPE": spec.long_after,
        "queries scaled by position": any(a.query_growth for a in attentions),
        "attention sinks": any(a.sinks for a in attentions),
        "value norms": any(a.value_norm for a in attentions),
    }
    return missing_when_split(spec) or _first(needed)


def _heads(attention: AttentionSpec) -> tuple[int, int, int]:
    return (
        attention.head_dim,
        attention.query.outputs,
        attention.key.outputs if attention.key else 0,
    )


def _norms_across_heads(attention: AttentionSpec) -> bool:
    norms = attention.query_norm, attention.key_norm, attention.value_norm
    return any(norm and norm.width != attention.head_dim for norm in norms)


def _first(needed: Mapping[str, object]) -> str:
    return next((feature for feature, is_needed in needed.items() if is_needed), "")
