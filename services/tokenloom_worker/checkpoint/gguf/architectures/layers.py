"""The tensors' names, and the steps that give a layer's tensors the form that transformers has.

A step passes over tensors that are missing, since the check of the weights then names them all.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

from tokenloom_worker.checkpoint.gguf.architectures.header import Config, Header
from tokenloom_worker.checkpoint.gguf.architectures.origin import Origin, joined

Layer = dict[str, Origin]  # by transformers' names, without "model.layers.N."

# From GGUF's names to transformers', whole or before ".weight" and ".bias". The gguf library's map
# cannot be reversed: it has many names for each tensor, and does not say which family uses which.
NAMES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_qkv": "self_attn.qkv_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "ffn_gate_inp": "mlp.gate",
    # The stacks of experts get their final names from `unstack_experts` or `fuse_experts`.
    "ffn_gate_exps": "gates",
    "ffn_up_exps": "ups",
    "ffn_gate_up_exps": "gates_ups",
    "ffn_down_exps": "downs",
}
STACKS = ("gates", "ups", "gates_ups", "downs")
KINDS = ("weight", "bias")


def split_qkv(layer: Layer, gated: bool = False) -> None:
    """Splits the q, k and v that a converter may fuse. If `gated`, each query has a gate too."""
    if not (output := layer.get("self_attn.o_proj.weight")):
        return
    queries = output.shape[-1] * (2 if gated else 1)
    for kind in KINDS:
        if fused := layer.pop(f"self_attn.qkv_proj.{kind}", None):
            keys = max((fused.shape[0] - queries) // 2, 1)
            for letter, part in zip("qkv", fused.split(queries, keys, keys), strict=True):
                layer[f"self_attn.{letter}_proj.{kind}"] = part


def join(layer: Layer, name: str, *parts: str) -> None:
    if name not in layer and all(part in layer for part in parts):
        layer[name] = joined([layer.pop(part) for part in parts])


def rename(layer: Layer, old: str, new: str) -> None:
    if old in layer:
        layer[new] = layer.pop(old)


def change(layer: Layer, name: str, step: Callable[[Origin], Origin]) -> None:
    if name in layer:
        layer[name] = step(layer[name])


def unstack_experts(
    layer: Layer,
    stem: str = "mlp.experts",
    names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
) -> None:
    """As separate matrices, gates and ups keep their encodings even if those differ."""
    if fused := layer.pop("gates_ups.weight", None):
        half = fused.shape[0] // 2
        layer["gates.weight"], layer["ups.weight"] = fused.split(half, half)
    for stored, name in zip(("gates", "ups", "downs"), names, strict=True):
        if stack := layer.pop(f"{stored}.weight", None):
            for index in range(stack.entries or 0):
                layer[f"{stem}.{index}.{name}.weight"] = replace(stack, entries=None, entry=index)


def fuse_experts(layer: Layer, stem: str) -> None:
    """For the families whose experts transformers loads only as stacks."""
    for kind, ending in zip(KINDS, ("", "_bias"), strict=True):
        join(layer, f"gates_ups.{kind}", f"gates.{kind}", f"ups.{kind}")
        rename(layer, f"gates_ups.{kind}", f"{stem}.gate_up_proj{ending}")
        rename(layer, f"downs.{kind}", f"{stem}.down_proj{ending}")


def restore_usual(layer: Layer, config: Config) -> None:
    split_qkv(layer)
    unstack_experts(layer)


class Architecture(NamedTuple):
    config: Callable[[Header], Config]
    restore: Callable[[Layer, Config], None] = restore_usual
    names: Mapping[str, str] = {}  # where they differ from NAMES
    norms_plus_one: bool = False  # the stored norms include the 1 that transformers adds
