"""A decoder's shape and its tensors' names. Recording, sharding and sizing read only this."""

from collections.abc import Iterator
from dataclasses import dataclass, is_dataclass
from enum import Enum
from itertools import accumulate, pairwise

from tokenloom_worker.kernels.interface import Activation


class UnsupportedError(Exception):
    """The message is what the tuned decoder lacks, such as "the gelu activation"."""


@dataclass(frozen=True)
class FusedRows:
    """Which rows of a fused matrix are one projection's.

    The `total` rows form equal groups. The projection is the first span of every group, then the
    second span of every group, and so on.
    """

    total: int
    groups: int
    spans: tuple[tuple[int, int], ...]  # (start, end) within a group

    @classmethod
    def split(cls, *sizes: int, groups: int = 1) -> list["FusedRows"]:
        """One for each of `sizes`, which follow each other in every group."""
        spans = pairwise(accumulate(sizes, initial=0))
        return [cls(groups * sum(sizes), groups, (span,)) for span in spans]

    @property
    def count(self) -> int:
        return self.groups * sum(end - start for start, end in self.spans)


@dataclass(frozen=True)
class Stack:
    """One tensor with a matrix for each expert: [count, outputs, inputs]."""

    name: str  # the biases are NAME_bias
    count: int
    rows: FusedRows | None = None
    transposed: bool | None = False  # [count, inputs, outputs]. With None, the stored shape tells


class Precision(Enum):
    """A router's rounding changes which experts run, so it keeps more bits than the rest."""

    ANY = "any"
    FLOATS = "floats"  # is never quantised
    FLOAT32 = "float32"  # is not rounded to the model's dtype either


@dataclass(frozen=True, slots=True)
class LinearSpec:
    name: str  # its tensors are NAME.weight and NAME.bias
    outputs: int
    inputs: int
    bias: bool = False
    rows: FusedRows | None = None  # if those tensors hold other projections too
    stacked: tuple[Stack, int] | None = None  # where else a checkpoint may keep an expert's matrix
    precision: Precision = Precision.ANY


@dataclass(frozen=True)
class NormSpec:
    """An RMS norm."""

    name: str | None  # its tensor is NAME.SUFFIX. With None, every weight is 1
    width: int
    epsilon: float
    offset: float = 0.0  # is added to the stored weight
    suffix: str = "weight"


@dataclass(frozen=True)
class TensorSpec:
    """A small tensor that is neither a matrix nor a norm's weight. It is read in float32."""

    name: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class RopeSpec:
    # Radians for each position, for each pair of values. A head's later values are not rotated.
    frequencies: tuple[float, ...]
    scale: float = 1.0  # of the cosines and sines
    long: "RopeSpec | None" = None  # for sequences of more than `DecoderSpec.long_after` tokens


@dataclass(frozen=True, kw_only=True)
class IndexerSpec:
    """A token attends only to its best-scoring groups of tokens, and to the incomplete group."""

    projection: LinearSpec  # every head's query, then one key for all
    query_norm: NormSpec
    key_norm: NormSpec  # of the mean of a group's keys
    group: int  # tokens
    chosen: int  # groups


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    norm: NormSpec | None
    head_dim: int
    query: LinearSpec
    key: LinearSpec | None  # None, as is `value`, if the layer reads another's cache
    value: LinearSpec | None
    output: LinearSpec
    rope: RopeSpec | None
    scale: float  # of the scores
    softcap: float | None = None
    window: int | None = None  # counts the token itself
    cache_of: int | None = None  # the earlier layer whose keys and values this one attends to
    # Before RoPE. Each is over one head or, if it is as wide as its projection, over all heads.
    query_norm: NormSpec | None = None
    key_norm: NormSpec | None = None
    value_norm: NormSpec | None = None
    # (beta, period): queries are multiplied by 1 + beta * ln(1 + position // period).
    query_growth: tuple[float, int] | None = None
    sinks: TensorSpec | None = None  # [heads]: one more score in each softmax, with no value
    gate: LinearSpec | None = None  # its sigmoid multiplies the heads' outputs
    indexer: IndexerSpec | None = None
    output_norm: NormSpec | None = None


@dataclass(frozen=True, kw_only=True)
class DeltaNetSpec:
    """Gated DeltaNet: a short convolution, then a recurrence over a matrix for each value head."""

    norm: NormSpec | None
    key_heads: int
    value_heads: int
    key_dim: int  # of one head
    value_dim: int
    qkv: LinearSpec  # every head's query, then every key, then every value
    gate: LinearSpec  # [value_heads * value_dim]
    beta: LinearSpec  # [value_heads]
    decay: LinearSpec  # [value_heads]
    convolution: TensorSpec  # [qkv.outputs, 1, taps]
    decay_log: TensorSpec  # [value_heads]: A_log
    decay_bias: TensorSpec  # [value_heads]: dt_bias
    head_norm: NormSpec
    gate_activation: Activation = Activation.SILU
    output: LinearSpec
    output_norm: NormSpec | None = None


@dataclass(frozen=True, kw_only=True)
class MlpSpec:
    norm: NormSpec | None
    gate: LinearSpec
    up: LinearSpec
    down: LinearSpec
    activation: Activation
    output_gate: LinearSpec | None = None  # [1]: its sigmoid multiplies a shared expert's output
    output_norm: NormSpec | None = None


@dataclass(frozen=True, kw_only=True)
class RouterSpec:
    """Each token goes to the `chosen` experts with the highest scores."""

    scores: LinearSpec
    chosen: int
    sigmoid: bool = False  # of each score, in place of a softmax over them all
    normalize: bool = True  # the chosen experts' weights sum to 1, before any scale
    scale: float = 1.0
    choice_bias: TensorSpec | None = None  # [experts]: counts for the choice, not for the weights
    # Experts form `groups` equal runs. Only the runs with the best two-expert sums are open.
    groups: int = 1
    open_groups: int = 1
    expert_scales: TensorSpec | None = None  # [experts]: multiply the weights
    norm: NormSpec | None = None  # if the router has its own input, not the experts'
    input_scale: float = 1.0  # after that norm


@dataclass(frozen=True)
class ExpertSpec:
    gate: LinearSpec
    up: LinearSpec
    down: LinearSpec


@dataclass(frozen=True, kw_only=True)
class MoeSpec:
    norm: NormSpec | None
    router: RouterSpec
    experts: tuple[ExpertSpec, ...]
    activation: Activation
    limit: float = 0.0  # of CLAMPED_SWIGLU
    output_norm: NormSpec | None = None


@dataclass(frozen=True)
class BranchesSpec:
    """Each branch reads the same residual stream, as routed and shared experts do."""

    branches: tuple[MlpSpec | MoeSpec, ...]
    output_norm: NormSpec | None = None  # of their sum


@dataclass(frozen=True, kw_only=True)
class LayerInputsSpec:
    """A further input for each layer: (embedding + norm(projection(first input))) * scale."""

    embedding: LinearSpec  # [vocabulary, layers * width of one input]
    embedding_scale: float
    projection: LinearSpec
    projection_scale: float
    norm: NormSpec  # over one layer's part
    scale: float


@dataclass(frozen=True, kw_only=True)
class LayerInputSpec:
    """Adds output_norm(output(activation(gate(x)) * the layer's input)) to the residual stream."""

    gate: LinearSpec
    activation: Activation
    output: LinearSpec
    output_norm: NormSpec


@dataclass(frozen=True, kw_only=True)
class StreamMixSpec:
    """A hyper-connection, between n residual streams and a sublayer. x is each stream, normed.

    The sublayer's input is the mean over the streams of x * sigmoid(up(silu(down(x) / n))).
    Its output is added to each stream, times 2 * sigmoid(inject(x) / n).
    """

    norm: NormSpec  # [n * width]
    down: LinearSpec
    up: LinearSpec
    inject: LinearSpec | None


@dataclass(frozen=True)
class LayerSpec:
    attention: AttentionSpec | DeltaNetSpec
    mlp: MlpSpec | MoeSpec | BranchesSpec
    layer_input: LayerInputSpec | None = None
    scale: TensorSpec | None = None  # [1]: multiplies the residual stream at the layer's end
    mixes: tuple[StreamMixSpec, StreamMixSpec] | None = None  # for `attention`, and for `mlp`


@dataclass(frozen=True, kw_only=True)
class DecoderSpec:
    embedding: LinearSpec  # [vocabulary, width]
    layers: tuple[LayerSpec, ...]
    final_norm: NormSpec
    head: LinearSpec
    tied: bool  # the head is the embedding, so a checkpoint needs only one of them
    embedding_scale: float = 1.0
    residual_scale: float = 1.0  # of what attention and the MLP add to the residual stream
    logit_scale: float = 1.0
    logit_softcap: float | None = None
    layer_inputs: LayerInputsSpec | None = None
    final_mix: StreamMixSpec | None = None  # if there are several streams. It has the final norm
    long_after: int | None = None  # see RopeSpec.long
    # Other ways in which checkpoints begin these names: (ours, theirs). The first is a bare
    # decoder's, and the second is left by a training wrapper that holds the model as `model`.
    aliases: tuple[tuple[str, str], ...] = (("model.", ""), ("", "model."))
    renames: tuple[tuple[str, str], ...] = ()  # the same, for the middle of a name
    ignored: tuple[str, ...] = ()  # beginnings of names among the layers' that change no answer

    @property
    def width(self) -> int:
        return self.embedding.inputs

    @property
    def vocab_size(self) -> int:
        return self.embedding.outputs

    def attentions(self) -> Iterator[AttentionSpec]:
        return (a for layer in self.layers if isinstance(a := layer.attention, AttentionSpec))

    def mixtures(self) -> Iterator[MoeSpec]:
        for layer in self.layers:
            branches = layer.mlp.branches if isinstance(layer.mlp, BranchesSpec) else (layer.mlp,)
            yield from (branch for branch in branches if isinstance(branch, MoeSpec))

    def leaves(self) -> Iterator[LinearSpec | NormSpec | TensorSpec]:
        return _parts(self)

    def matrices(self) -> Iterator[LinearSpec]:
        return (part for part in _parts(self) if isinstance(part, LinearSpec))


def _parts(spec: object) -> Iterator[LinearSpec | NormSpec | TensorSpec]:
    if isinstance(spec, LinearSpec | NormSpec | TensorSpec):
        yield spec
    elif isinstance(spec, tuple) or is_dataclass(spec):
        for field in spec if isinstance(spec, tuple) else vars(spec).values():
            yield from _parts(field)
