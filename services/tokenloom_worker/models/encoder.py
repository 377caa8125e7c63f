"""The tuned encoder: BERT and its kin on our CPU kernels, from a model that transformers loaded."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tokenloom_worker.kernels.cpu.encoder.attention import HEAD_MULTIPLE
from tokenloom_worker.kernels.cpu.encoder.graph import EncoderGraph
from tokenloom_worker.kernels.cpu.encoder.weights import EncoderWeights, Layer
from tokenloom_worker.models.spec import UnsupportedError

Batch = Sequence[Sequence[int]]  # a number for each token of each input

_MIN_ROWS = 2048  # that a pass has room for. Rows cost no memory until they are used


@dataclass(frozen=True)
class _Family:
    stack: str  # the module that holds the layers
    parts: Callable[[Any], tuple[Any, ...]]  # a layer's modules, in the order of Layer's fields
    activation: str = "hidden_act"  # in the config


_MLP = ("intermediate.dense", "output.dense", "output.LayerNorm")
_BERT = _Family(
    "encoder",
    attrgetter(
        *("attention.self.query", "attention.self.key", "attention.self.value"),
        *("attention.output.dense", "attention.output.LayerNorm", *_MLP),
    ),
)
_DISTILBERT = _Family(
    "transformer",
    attrgetter(
        *("attention.q_lin", "attention.k_lin", "attention.v_lin", "attention.out_lin"),
        *("sa_layer_norm", "ffn.lin1", "ffn.lin2", "output_layer_norm"),
    ),
    "activation",
)
_MPNET = _Family(
    "encoder",
    attrgetter(*(f"attention.attn.{part}" for part in "qkvo"), "attention.LayerNorm", *_MLP),
)
FAMILIES = {
    "bert": _BERT,
    "camembert": _BERT,
    "distilbert": _DISTILBERT,
    "mpnet": _MPNET,
    "roberta": _BERT,
    "xlm-roberta": _BERT,
}


class TunedEncoder:
    """An input's states have the same bits in any batch, and on any number of threads."""

    def __init__(self, body: Any, threads: int) -> None:
        """`body` is a model without its head. Raises UnsupportedError with what is lacking."""
        weights = _weights_of(body)
        # RoBERTa and MPNet count positions from after the pad token's id, and skip that token.
        self._pad_id: int | None = getattr(body.embeddings, "padding_idx", None)
        self._has_types = len(weights.tables) == 3
        self._graph = EncoderGraph(weights, max(_MIN_ROWS, len(weights.tables[-1])), threads)

    def states(
        self, inputs: Batch, token_types: Batch | None = None, first_only: bool = False
    ) -> list[torch.Tensor]:
        """Each input's last hidden states: [tokens, width], or with `first_only` [1, width]."""
        lengths = [len(ids) for ids in inputs]
        if sum(lengths) > self._graph.capacity and (half := len(inputs) // 2):
            left, right = (
                self.states(inputs[part], token_types and token_types[part], first_only)
                for part in (slice(half), slice(half, None))
            )
            return left + right
        ids = _flat(inputs)
        indices = [ids, self._positions(ids, lengths)]
        if self._has_types:
            indices.insert(1, _flat(token_types) if token_types else np.zeros_like(ids))
        rows = torch.from_numpy(self._graph.forward(indices, lengths, first_only))
        return list(rows.split_with_sizes([1] * len(lengths) if first_only else lengths))

    def _positions(self, ids: NDArray[np.int64], lengths: list[int]) -> NDArray[np.int64]:
        counts: NDArray[Any] = np.ones_like(ids) if self._pad_id is None else ids != self._pad_id
        earlier: NDArray[np.int64] = counts.cumsum() - counts
        earlier -= earlier[np.cumsum(lengths) - lengths].repeat(lengths)
        return earlier if self._pad_id is None else (earlier + 1) * counts + self._pad_id


def free_layers(body: Any) -> None:
    """A TunedEncoder has its own copy of them. `body` cannot run afterwards."""
    del getattr(body, FAMILIES[body.config.model_type].stack).layer


def _flat(batch: Batch) -> NDArray[np.int64]:
    return np.fromiter(chain.from_iterable(batch), np.int64)


def _weights_of(body: Any) -> EncoderWeights:
    config = body.config
    family = _family_of(body)
    stack, embeddings = getattr(body, family.stack), body.embeddings
    names = "word_embeddings", "token_type_embeddings", "position_embeddings"
    tables = [getattr(embeddings, name).weight for name in names if hasattr(embeddings, name)]
    return EncoderWeights(
        tables=tables,
        norm=embeddings.LayerNorm,
        layers=[Layer(*family.parts(layer)) for layer in stack.layer],
        heads=config.num_attention_heads,
        distance_bias=_distance_bias(stack, len(tables[-1])) if family is _MPNET else None,
    )


def _family_of(body: Any) -> _Family:
    config = body.config
    family = FAMILIES.get(config.model_type)
    # A checkpoint's own code may call itself "bert", and be nothing like it.
    if not family or not type(body).__module__.startswith("transformers.models."):
        raise UnsupportedError(f"the {type(body).__name__} architecture")
    head_dim = config.hidden_size // config.num_attention_heads
    activation = getattr(config, family.activation)
    dtypes = {weight.dtype for weight in body.parameters()}
    lacks = {
        "kernels for a GPU": body.device.type != "cpu",
        "kernels for quantised weights": getattr(config, "quantization_config", None),
        "kernels for 16-bit weights, which --dtype float32 would widen": dtypes != {torch.float32},
        "causal attention": getattr(config, "is_decoder", False),
        f"the activation {activation}": activation != "gelu",
        f"heads of {head_dim} dimensions": head_dim % HEAD_MULTIPLE,
    }
    if lack := next((lack for lack, needed in lacks.items() if needed), None):
        raise UnsupportedError(lack)
    return family


def _distance_bias(stack: Any, reach: int) -> torch.Tensor:
    """MPNet's buckets go by the key's position less the query's."""
    buckets = stack.relative_position_bucket(reach - torch.arange(2 * reach))
    bias: torch.Tensor = stack.relative_attention_bias.weight.detach()[buckets].T
    return bias
