"""OLMo 2 and 3, which share an architecture in GGUF. Only OLMo 3 has a window."""

from tokenloom_worker.checkpoint.gguf.architectures.header import Config, Header, common
from tokenloom_worker.checkpoint.gguf.architectures.layers import Architecture
from tokenloom_worker.checkpoint.gguf.architectures.rope import plain, rope_parameters


def _config(header: Header) -> Config:
    rope = rope_parameters(header)
    if not (window := header.count("attention.sliding_window", 0)):
        return common(header, "olmo2", rope_parameters=rope)
    sliding = plain(header.number("rope.freq_base_swa", rope["rope_theta"]))
    return common(header, "olmo3") | {
        "rope_parameters": {"full_attention": rope, "sliding_attention": sliding},
        "sliding_window": window,
        "layer_types": header.layer_types(
            "sliding_attention", "attention.sliding_window_pattern", 4
        ),
    }


OLMO = Architecture(_config)
