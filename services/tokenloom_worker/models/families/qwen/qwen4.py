"""Qwen4, dense and MoE: Qwen3.5 with several residual streams, and an indexer in attention."""

from dataclasses import replace
from typing import Any

from tokenloom_worker.kernels.interface import Activation
from tokenloom_worker.kv_cache import BLOCK_TOKENS
from tokenloom_worker.models.families.qwen.qwen3_5 import HybridParts
from tokenloom_worker.models.spec import (
    AttentionSpec,
    BranchesSpec,
    DecoderSpec,
    DeltaNetSpec,
    IndexerSpec,
    LayerSpec,
    LinearSpec,
    MlpSpec,
    Precision,
    StreamMixSpec,
    UnsupportedError,
)


class StreamParts(HybridParts):
    """A sublayer has no norm of its own, since the streams are normed as they are mixed."""

    def layer(self, index: int) -> LayerSpec:
        stem = f"model.layers.{index}"
        mixes = self.mix(f"{stem}.attn_hyper_connection"), self.mix(f"{stem}.mlp_hyper_connection")
        return LayerSpec(self.mixer(index), self.feed_forward(index), mixes=mixes)

    def mixer(self, index: int) -> AttentionSpec | DeltaNetSpec:
        if self.config.layer_types[index] != "linear_attention":
            return self.gated_attention(index, norm=None, indexer=self.indexer(index))
        gate = Activation.SIGMOID if self.config.output_gate_type == "sigmoid" else Activation.SILU
        return self.delta_net(index, norm=None, gate_activation=gate)

    def feed_forward(self, index: int) -> MlpSpec | BranchesSpec:
        if self.config.model_type == "qwen4_text":
            return self.mlp(index, norm=None)
        branches = self.routed_and_shared(index, self.config.norm_topk_prob).branches
        return BranchesSpec(tuple(replace(branch, norm=None) for branch in branches))

    def indexer(self, index: int) -> IndexerSpec:
        config, stem = self.config, f"model.layers.{index}.self_attn.indexer"
        heads, dim = config.indexer_n_heads, config.indexer_head_dim
        if BLOCK_TOKENS % (group := config.indexer_compress_ratio):
            raise UnsupportedError(f"an indexer over groups of {group} tokens")
        name, outputs = f"{stem}.index_qk_proj", (heads + 1) * dim
        return IndexerSpec(
            projection=LinearSpec(name, outputs, self.width, precision=Precision.FLOATS),
            query_norm=self._norm(f"{stem}.q_layernorm", dim),
            key_norm=self._norm(f"{stem}.k_layernorm", dim),
            group=group,
            chosen=config.indexer_budget // group,
        )

    def mix(self, stem: str, injects: bool = True) -> StreamMixSpec:
        count, rank = self.config.hc_count, self.config.hc_lowrank
        width = count * self.width
        return StreamMixSpec(
            norm=self._norm(f"{stem}.hc_norm", width),
            down=LinearSpec(f"{stem}.input_mix_weight_down", rank, width),
            up=LinearSpec(f"{stem}.input_mix_weight_up", width, rank),
            inject=LinearSpec(f"{stem}.block_inject_weight", count, width) if injects else None,
        )


def spec(config: Any) -> DecoderSpec:
    if getattr(config, "ple_layer_ids", None):
        raise UnsupportedError("n-gram embeddings")
    parts = StreamParts(config)
    final_mix = parts.mix("model.hyper_connection_mixer", injects=False)
    return parts.decoder(
        layers=tuple(map(parts.layer, range(config.num_hidden_layers))),
        final_norm=final_mix.norm,
        final_mix=final_mix,
        aliases=(*DecoderSpec.aliases, ("model.", "model.language_model.")),
    )
