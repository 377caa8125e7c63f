"""Qwen3.5, dense and MoE: Gated DeltaNet in most layers, and gated attention in the others."""

from typing import Any

from tokenloom_worker.kernels.interface import Activation
from tokenloom_worker.models.families.parts.dense import Parts
from tokenloom_worker.models.families.qwen.qwen3_moe import routed
from tokenloom_worker.models.spec import (
    AttentionSpec,
    BranchesSpec,
    DecoderSpec,
    DeltaNetSpec,
    FusedRows,
    LinearSpec,
    NormSpec,
    Precision,
    TensorSpec,
    UnsupportedError,
)


class HybridParts(Parts):
    def __init__(self, config: Any) -> None:
        bias = config.attention_bias
        super().__init__(config, bias, bias, norm_offset=1.0, partial_rope=True)

    def mixer(self, index: int) -> AttentionSpec | DeltaNetSpec:
        if (kind := self.config.layer_types[index]) not in ("linear_attention", "full_attention"):
            raise UnsupportedError(f"{kind} layers")
        return self.gated_attention(index) if kind == "full_attention" else self.delta_net(index)

    def gated_attention(self, index: int, **fields: Any) -> AttentionSpec:
        """q_proj holds each head's query, then that head's gate."""
        name, heads = f"model.layers.{index}.self_attn.q_proj", self.config.num_attention_heads
        query, gate = (
            self.fused(name, rows, self.qkv_bias)
            for rows in FusedRows.split(self.head_dim, self.head_dim, groups=heads)
        )
        usual: dict[str, Any] = {"query": query, "gate": gate, **self.qk_norms(index)}
        return self.attention(index, **usual | fields)

    def delta_net(self, index: int, **fields: Any) -> DeltaNetSpec:
        config, stem = self.config, f"model.layers.{index}.linear_attn"
        key_heads, heads = config.linear_num_key_heads, config.linear_num_value_heads
        if self.activation != Activation.SILU:
            raise UnsupportedError(f"the {config.hidden_act} activation after a convolution")
        if heads % key_heads:
            raise UnsupportedError("recurrent heads of that shape")
        values = heads * config.linear_value_head_dim
        channels = 2 * key_heads * config.linear_key_head_dim + values
        taps = config.linear_conv_kernel_dim
        usual: dict[str, Any] = {
            "norm": self.norm(index, "input_layernorm"),
            "key_heads": key_heads,
            "value_heads": heads,
            "key_dim": config.linear_key_head_dim,
            "value_dim": config.linear_value_head_dim,
            "qkv": LinearSpec(f"{stem}.in_proj_qkv", channels, self.width),
            "gate": LinearSpec(f"{stem}.in_proj_z", values, self.width),
            "beta": LinearSpec(f"{stem}.in_proj_b", heads, self.width),
            "decay": LinearSpec(f"{stem}.in_proj_a", heads, self.width),
            "convolution": TensorSpec(f"{stem}.conv1d.weight", (channels, 1, taps)),
            "decay_log": TensorSpec(f"{stem}.A_log", (heads,)),
            "decay_bias": TensorSpec(f"{stem}.dt_bias", (heads,)),
            # The one norm whose stored weight has no offset.
            "head_norm": NormSpec(f"{stem}.norm", values // heads, config.rms_norm_eps),
            "output": LinearSpec(f"{stem}.out_proj", self.width, values),
        }
        return DeltaNetSpec(**usual | fields)

    def routed_and_shared(self, index: int, normalize: bool = True) -> BranchesSpec:
        name = f"model.layers.{index}.mlp.shared_expert_gate"
        gate = LinearSpec(name, 1, self.width, precision=Precision.FLOATS)
        inner = self.config.shared_expert_intermediate_size
        shared = self.mlp(index, name="mlp.shared_expert", inner=inner, output_gate=gate)
        return BranchesSpec((routed(self, index, normalize), shared))


def spec(config: Any) -> DecoderSpec:
    if not getattr(config, "attn_output_gate", True):
        raise UnsupportedError("this family's attention without a gate")
    if (gate := getattr(config, "output_gate_type", "silu")) not in ("silu", "swish"):
        raise UnsupportedError(f"an output_gate_type of {gate}")
    parts, dense = HybridParts(config), config.model_type == "qwen3_5_text"
    # A text model that is cut out of a vision checkpoint is saved under that checkpoint's names.
    aliases = (*DecoderSpec.aliases, ("model.", "model.language_model."))
    mlp = parts.mlp if dense else parts.routed_and_shared
    return parts.decoder(parts.mixer, mlp, aliases=aliases)
