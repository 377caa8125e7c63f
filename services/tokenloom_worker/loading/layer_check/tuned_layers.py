"""Some of a model's layers on the tuned decoder, between its embedding and its head."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from tokenloom_worker.batch import Floats, blocks_for
from tokenloom_worker.engine import sequence
from tokenloom_worker.kernels.formats import WeightFormat
from tokenloom_worker.kernels.interface import Linear
from tokenloom_worker.loading.backends import tuned
from tokenloom_worker.loading.layer_check.excerpt import ExcerptTensors
from tokenloom_worker.loading.placement import Placement
from tokenloom_worker.models.spec import AttentionSpec, DecoderSpec, LayerSpec, LinearSpec, RopeSpec
from tokenloom_worker.models.trial import run_alone
from tokenloom_worker.models.weights import DecoderWeights
from tokenloom_worker.ranks.group import Ranks

DECODED_TOKENS = 8  # the last tokens go in one at a time


def tuned_logits(
    spec: DecoderSpec,
    tensors: ExcerptTensors,
    placement: Placement,
    layers: Sequence[int],
    token_ids: Sequence[int],
    stride: int,
) -> Floats:
    """The logits after each token, as if the tokens' positions were `stride` apart."""
    count = len(token_ids)
    if spec.long_after:
        spec = replace(spec, long_after=1 if (count - 1) * stride >= spec.long_after else count)
    spec = replace(spec, layers=tuple(_with_stride(layer, stride) for layer in spec.layers))
    weights = _SomeLayers(spec, tensors, layers)
    network = tuned.record(weights, placement, tuned.Limits(count, count), Ranks())
    network.allocate_cache(blocks_for(count))

    params = sequence.SamplingParams(max_tokens=DECODED_TOKENS)
    history, rows = sequence.Sequence(list(token_ids[:-DECODED_TOKENS]), params, credit=1), []
    for row in run_alone(network, history, after_every_token=True):
        rows.append(row.copy())
        if len(history.token_ids) == len(rows) < count:
            history.token_ids.append(token_ids[len(rows)])
    return np.stack(rows)


class _SomeLayers(DecoderWeights):
    """Stored tensors are found for the whole model, as a worker finds them."""

    def __init__(self, spec: DecoderSpec, tensors: ExcerptTensors, layers: Sequence[int]) -> None:
        super().__init__(spec, tensors, tensors.dtype, lambda _: WeightFormat.of(tensors.dtype))
        self._whole, self._layers = spec, list(layers)
        self.spec = replace(spec, layers=tuple(self._renumbered(spec.layers[i]) for i in layers))
        if inputs := spec.layer_inputs:
            width = inputs.norm.width * len(layers)
            embedding = replace(inputs.embedding, inputs=width)
            projection = replace(inputs.projection, outputs=width)
            inputs = replace(inputs, embedding=embedding, projection=projection)
            self.spec = replace(self.spec, layer_inputs=inputs)

    def linear(self, spec: LinearSpec) -> Linear:
        """The per-layer embedding and its projection are cut down to the chosen layers."""
        inputs = self._whole.layer_inputs
        if inputs and spec.name == inputs.embedding.name:
            return Linear(self._own_parts(super().linear(inputs.embedding).weight, 1), None)
        if inputs and spec.name == inputs.projection.name:
            return Linear(self._own_parts(super().linear(inputs.projection).weight, 0), None)
        return super().linear(spec)

    def _own_parts(self, weight: torch.Tensor, axis: int) -> torch.Tensor:
        parts = weight.chunk(len(self._whole.layers), axis)
        return torch.cat([parts[index] for index in self._layers], axis)

    def _renumbered(self, layer: LayerSpec) -> LayerSpec:
        if (
            not isinstance(attention := layer.attention, AttentionSpec)
            or attention.cache_of is None
        ):
            return layer
        source = self._layers.index(attention.cache_of)
        return replace(layer, attention=replace(attention, cache_of=source))


def _with_stride(layer: LayerSpec, stride: int) -> LayerSpec:
    if not isinstance(attention := layer.attention, AttentionSpec):
        return layer
    growth = attention.query_growth and (
        attention.query_growth[0],
        attention.query_growth[1] // stride,
    )
    rope = _scaled_rope(attention.rope, stride)
    return replace(layer, attention=replace(attention, rope=rope, query_growth=growth))


def _scaled_rope(rope: RopeSpec | None, stride: int) -> RopeSpec | None:
    """Scaling the frequencies by a power of two gives exactly the angles of the far positions."""
    if rope is None:
        return None
    frequencies = tuple(frequency * stride for frequency in rope.frequencies)
    return replace(rope, frequencies=frequencies, long=_scaled_rope(rope.long, stride))
