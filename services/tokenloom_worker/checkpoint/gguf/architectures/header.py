"""A file's metadata as checked values, and the part of a config that every architecture has."""

import reprlib
from typing import Any

import numpy as np

from tokenloom_service.findings import SETUP, Fault
from tokenloom_worker.checkpoint.gguf.file import GgufFile

Config = dict[str, Any]

CONVERT_AGAIN = "Download the file again, or convert the model with a recent llama.cpp."
SERVE_THE_ORIGINAL = (
    "Serve the checkpoint that it was converted from, or put llama.cpp behind --upstream."
)

# Far above any real model's. Tables of these lengths are allocated before a weight is read.
_MAX_LAYERS = 1024
_MAX_EXPERTS = 2048
_MAX_HEAD_DIM = 4096


class Header:
    """Keys are given without the architecture's prefix. A key with no default must be there."""

    def __init__(self, file: GgufFile, architecture: str) -> None:
        self.file, self.architecture = file, architecture
        self.blocks = self.count("block_count", most=_MAX_LAYERS)
        # Multi-token prediction layers come last, and are not used.
        self.layers = self.blocks - self.count("nextn_predict_layers", 0, most=self.blocks - 1)

    def get(self, key: str, default: Any = None) -> Any:
        return self.file.metadata.get(f"{self.architecture}.{key}", default)

    def count(self, key: str, default: int | None = None, most: int = 2**31) -> int:
        """Zero is allowed only where it is the default."""
        value, least = self.get(key, default), int(default != 0)
        if type(value) is not int or not least <= value <= most:
            raise self.bad(key, f"a whole number from {least} to {most}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        """Zero is allowed only where it is the default."""
        value = self.get(key, default)
        if type(value) not in (int, float) or not (0 < value < 1e38 or value == default == 0):
            raise self.bad(key, "a positive number")
        # The shortest decimal that rounds to the stored float32 is what config.json had.
        return float(str(np.float32(value)))

    def counts(self, key: str) -> list[int]:
        """A count for each layer. The file may give a single count for all layers."""
        if not isinstance(values := self.get(key), list):
            return [self.count(key)] * self.layers
        if len(values) < self.layers or not all(isinstance(n, int) and n >= 0 for n in values):
            raise self.bad(key, f"a whole number for each of {self.layers} layers")
        return values[: self.layers]

    def head_dim(self, key: str = "attention.key_length") -> int:
        whole = self.count("embedding_length") // self.count("attention.head_count")
        return self.count(key, whole or None, most=_MAX_HEAD_DIM)

    def experts(self) -> tuple[int, int]:
        """The number of experts, and the number that each token is routed to."""
        count = self.count("expert_count", most=_MAX_EXPERTS)
        return count, self.count("expert_used_count", most=count)

    def layer_types(self, kind: str, key: str, period: int) -> list[str]:
        """`key` holds a flag for each layer of that kind, or the period of full attention."""
        if isinstance(self.get(key), list):
            marks = self.counts(key)
        else:
            period = self.count(key, period)
            marks = [(index + 1) % period for index in range(self.layers)]
        return [kind if mark else "full_attention" for mark in marks]

    def has(self, name: str) -> bool:
        """Whether the first layer has that tensor."""
        return f"blk.0.{name}" in self.file.tensors

    def rows(self, name: str) -> int:
        if name not in self.file.tensors:
            raise Fault("weights", f"the GGUF file has no tensor {name}", CONVERT_AGAIN)
        return self.file.tensors[name].shape[0]

    def bad(self, key: str, wanted: str) -> Fault:
        value = self.get(key)
        found = "is missing" if value is None else f"is {reprlib.repr(value)}"
        message = f"{self.architecture}.{key} in the GGUF file {found}, and must be {wanted}"
        return Fault("config", message, CONVERT_AGAIN)


def unsupported(what: str) -> Fault:
    return Fault("config", f"a GGUF file with {what} cannot be served", SERVE_THE_ORIGINAL, SETUP)


def common(header: Header, model_type: str, **given: Any) -> Config:
    """`given` values are not read from the header, which may hold them in another form."""
    heads, vocabulary = header.count("attention.head_count"), header.rows("token_embd.weight")
    config = {
        "model_type": model_type,
        "vocab_size": vocabulary,
        "hidden_size": header.count("embedding_length"),
        "num_hidden_layers": header.layers,
        "num_attention_heads": heads,
        "head_dim": header.head_dim(),
        "max_position_embeddings": header.count("context_length"),
        "rms_norm_eps": header.number("attention.layer_norm_rms_epsilon"),
        "attention_bias": header.has("attn_q.bias") or header.has("attn_qkv.bias"),
        "tie_word_embeddings": "output.weight" not in header.file.tensors,
        "pad_token_id": None,  # or else the config's class would supply another model's ids
    }
    for name in ("bos_token_id", "eos_token_id"):
        id_ = header.file.metadata.get(f"tokenizer.ggml.{name}")
        config[name] = id_ if type(id_) is int and 0 <= id_ < vocabulary else None
    if "num_key_value_heads" not in given:
        config["num_key_value_heads"] = header.count("attention.head_count_kv", heads, most=heads)
    if "intermediate_size" not in given:
        config["intermediate_size"] = header.count("feed_forward_length")
    return config | given
