"""Tiny random checkpoints, and the tuned decoder on its own."""

import copy

import torch
import transformers

from tests.support import vocabulary
from tokenloom_worker.kernels.cpu.graph import CpuGraph
from tokenloom_worker.models import decoder


def tiny_model(family="llama", dtype=torch.float32, seed=0, **overrides):
    """No size is a multiple of a tile, and no weight is left at 0 or 1."""
    sizes = {
        "vocab_size": len(vocabulary.TOKENS),
        "hidden_size": 60,
        "intermediate_size": 101,
        "num_hidden_layers": 2,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "head_dim": 10,
        "max_position_embeddings": 256,
        "bos_token_id": vocabulary.BOS,
        "eos_token_id": vocabulary.EOS,
    }
    config = transformers.AutoConfig.for_model(family, **(sizes | copy.deepcopy(overrides)))
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    for name, weight in model.requires_grad_(False).named_parameters():
        weight.normal_(1.0 if "norm" in name else 0.0, 0.2)
    return model.eval()


def save_checkpoint(folder, model=None, tokenizer=None):
    (model or tiny_model()).save_pretrained(folder)
    (tokenizer or vocabulary.pretrained()).save_pretrained(folder)
    return folder


def tuned(model, threads=2, blocks=64, step_tokens=256, context=256):
    spec = decoder.attention_spec(model, context)
    graph = CpuGraph(spec, model.dtype, step_tokens, threads)
    decoder.record(copy.deepcopy(model), spec, graph)
    graph.allocate_cache(blocks)
    return graph
