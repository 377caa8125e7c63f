"""The parts of a Llama-like decoder, under transformers' names. A family says how it differs."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tokenloom_worker.kernels.interface import Activation
from tokenloom_worker.models.rope import long_after, rope_of
from tokenloom_worker.models.spec import (
    AttentionSpec,
    BranchesSpec,
    DecoderSpec,
    DeltaNetSpec,
    FusedRows,
    LayerSpec,
    LinearSpec,
    MlpSpec,
    MoeSpec,
    NormSpec,
    RopeSpec,
    UnsupportedError,
)

_ACTIVATIONS = {
    "silu": Activation.SILU,
    "gelu_new": Activation.GELU_TANH,
    "gelu_pytorch_tanh": Activation.GELU_TANH,
}


@dataclass
class Parts:
    """In each method, further keywords set those fields of the spec that it returns."""

    config: Any
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    activation_key: str = "hidden_act"
    norm_offset: float = 0.0
    partial_rope: bool = False  # whether the family honours a partial_rotary_factor

    @property
    def width(self) -> int:
        return int(self.config.hidden_size)

    @property
    def activation(self) -> Activation:
        if (name := getattr(self.config, self.activation_key)) not in _ACTIVATIONS:
            raise UnsupportedError(f"the {name} activation")
        return _ACTIVATIONS[name]

    @cached_property
    def head_dim(self) -> int:
        whole = self.config.hidden_size // self.config.num_attention_heads
        return int(getattr(self.config, "head_dim", None) or whole)

    @cached_property
    def rope(self) -> RopeSpec:
        return rope_of(self.config, self.head_dim, partial=self.partial_rope)

    def window(self, index: int) -> int | None:
        """For a config with `layer_types`."""
        if (kind := self.config.layer_types[index]) not in ("full_attention", "sliding_attention"):
            raise UnsupportedError(f"{kind} layers")
        return self.config.sliding_window if kind == "sliding_attention" else None

    def norm(self, index: int, name: str, width: int | None = None) -> NormSpec:
        return self._norm(f"model.layers.{index}.{name}", width or self.width)

    def fused(self, name: str, rows: FusedRows, bias: bool = False) -> LinearSpec:
        """A projection of the residual stream that is stored in one matrix with others."""
        return LinearSpec(name, rows.count, self.width, bias, rows)

    def qk_norms(self, index: int) -> dict[str, NormSpec]:
        stem = f"model.layers.{index}.self_attn"
        return {
            "query_norm": self._norm(f"{stem}.q_norm", self.head_dim),
            "key_norm": self._norm(f"{stem}.k_norm", self.head_dim),
        }

    def attention(self, index: int, **fields: Any) -> AttentionSpec:
        config, stem = self.config, f"model.layers.{index}.self_attn"
        if config.num_attention_heads % config.num_key_value_heads or self.head_dim % 2:
            raise UnsupportedError("heads of that shape")
        width = config.hidden_size
        queries = config.num_attention_heads * self.head_dim
        keys = config.num_key_value_heads * self.head_dim
        usual: dict[str, Any] = {
            "norm": self.norm(index, "input_layernorm"),
            "head_dim": self.head_dim,
            "query": LinearSpec(f"{stem}.q_proj", queries, width, self.qkv_bias),
            "key": LinearSpec(f"{stem}.k_proj", keys, width, self.qkv_bias),
            "value": LinearSpec(f"{stem}.v_proj", keys, width, self.qkv_bias),
            "output": LinearSpec(f"{stem}.o_proj", width, queries, self.output_bias),
            "scale": 1 / math.sqrt(self.head_dim),
        }
        if "rope" not in fields:  # a config with several has no single one to read
            usual["rope"] = self.rope
        return AttentionSpec(**usual | fields)

    def mlp(
        self, index: int, *, name: str = "mlp", inner: int | None = None, **fields: Any
    ) -> MlpSpec:
        stem, width = f"model.layers.{index}.{name}", self.width
        inner = self.config.intermediate_size if inner is None else inner
        usual: dict[str, Any] = {
            "norm": self.norm(index, "post_attention_layernorm"),
            "gate": LinearSpec(f"{stem}.gate_proj", inner, width, self.mlp_bias),
            "up": LinearSpec(f"{stem}.up_proj", inner, width, self.mlp_bias),
            "down": LinearSpec(f"{stem}.down_proj", width, inner, self.mlp_bias),
            "activation": self.activation,
        }
        return MlpSpec(**usual | fields)

    def decoder(
        self,
        attention: Callable[[int], AttentionSpec | DeltaNetSpec] | None = None,
        mlp: Callable[[int], MlpSpec | MoeSpec | BranchesSpec] | None = None,
        **fields: Any,
    ) -> DecoderSpec:
        """`attention` and `mlp` make each layer's, from its index."""
        config, attention, mlp = self.config, attention or self.attention, mlp or self.mlp
        causal = getattr(config, "is_causal", True)
        both_ways = getattr(config, "use_bidirectional_attention", False)
        if not causal or (both_ways and both_ways != "vision"):  # that is, only within an image
            raise UnsupportedError("bidirectional attention")
        if "layers" not in fields:
            indices = range(config.num_hidden_layers)
            fields["layers"] = tuple(LayerSpec(attention(index), mlp(index)) for index in indices)
        usual: dict[str, Any] = {
            "embedding": LinearSpec("model.embed_tokens", config.vocab_size, config.hidden_size),
            "final_norm": self._norm("model.norm", config.hidden_size),
            "head": LinearSpec("lm_head", config.vocab_size, config.hidden_size),
            "tied": bool(getattr(config, "tie_word_embeddings", False)),
            "long_after": long_after(config),
        }
        return DecoderSpec(**usual | fields)

    def _norm(self, name: str, width: int) -> NormSpec:
        return NormSpec(name, width, self.config.rms_norm_eps, self.norm_offset)
