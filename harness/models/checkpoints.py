"""Tiny random checkpoints, and the tuned decoder on its own."""

import copy
import io
import itertools
import json
import random

import numpy as np
import sentencepiece
import torch
import transformers
from safetensors.torch import load_file, save_file

from harness.models import vocabulary
from tokenloom_worker.batch import Chunk, blocks_for
from tokenloom_worker.checkpoint.tensors import ModelTensors
from tokenloom_worker.engine.sequence import SamplingParams, Sequence
from tokenloom_worker.kernels.formats import WeightFormat
from tokenloom_worker.loading.backends.tuned import Limits, record
from tokenloom_worker.loading.load import load
from tokenloom_worker.loading.placement import Placement
from tokenloom_worker.models.families import decoder_spec
from tokenloom_worker.models.trial import run_alone
from tokenloom_worker.models.weights import DecoderWeights
from tokenloom_worker.ranks.group import Ranks
from tokenloom_worker.settings import WorkerSettings

ADAPTER_IDS = [1, 40, 41, 42]

# transformers groups its products only if the rows of an expert are multiples of 16 bytes.
_EXPERTS = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 36}
_SHARED_EXPERT = {"shared_expert_intermediate_size": 45}
# If threads share a process's first cosine, torch now and then gets some of it wrong by 1e-4.
torch.ones(1).cos()

_HYBRID = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 24,  # a quarter of it is rotated
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 10,
}
# With so many heads in the indexer, no two groups tie at a score of zero.
_STREAMS = {"hc_count": 3, "hc_lowrank": 9, "indexer_n_heads": 18, "indexer_head_dim": 26}
_STREAMS |= {"indexer_budget": 20}
_ALTERNATING = {"sliding_window": 21, "layer_types": ["sliding_attention", "full_attention"]}
_GEMMA4 = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 21,
    "global_head_dim": 24,
    "final_logit_softcapping": 30.0,
}
# What a family needs, beyond the sizes that all have, to be tiny and to use its structures.
_TINY = {
    "gemma4_text": _GEMMA4
    | {
        "num_kv_shared_layers": 2,
        "hidden_size_per_layer_input": 14,
        "vocab_size_per_layer_input": len(vocabulary.TOKENS),
    },
    "gemma4_unified_text": _GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "glm4_moe": {
        "num_hidden_layers": 3,
        "head_dim": 12,
        "n_routed_experts": 7,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 36,
        "routed_scaling_factor": 2.5,
    },
    "gpt_oss": {
        "num_local_experts": 7,
        "num_experts_per_tok": 3,
        "sliding_window": 21,
        "swiglu_limit": 2.0,
        "intermediate_size": 44,
        "rope_parameters": {"rope_type": "default", "rope_theta": 150000.0},
    },
    "ministral": _ALTERNATING,
    "ministral3": {
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1e6,
            "factor": 8.0,
            "original_max_position_embeddings": 32,
            "llama_4_scaling_beta": 0.1,
        }
    },
    "olmo3": _ALTERNATING,
    "phi3": {"pad_token_id": 0},
    "mixtral": {"num_local_experts": 5, "intermediate_size": 44},
    "qwen3_5_moe_text": _HYBRID | _EXPERTS | _SHARED_EXPERT,
    "qwen3_5_text": _HYBRID,
    "qwen3_moe": _EXPERTS | {"norm_topk_prob": True},
    "qwen4_moe_text": _HYBRID | _STREAMS | _EXPERTS | _SHARED_EXPERT,
    "qwen4_text": _HYBRID | _STREAMS | {"output_gate_type": "sigmoid"},
    "qwen3_next": _HYBRID | _EXPERTS | _SHARED_EXPERT,
}


def tiny_model(family="llama", dtype=torch.float32, seed=0, **overrides):
    """No size is a multiple of a tile, and no weight is left at 0 or 1.

    Of a family that also sees images, such as "qwen3_5", it is the text model.
    """
    family = f"{family}_text" if f"{family}_text" in _TINY else family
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
    values = copy.deepcopy(sizes | _TINY.get(family, {}) | overrides)
    config = transformers.AutoConfig.for_model(family, **values)
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(
        config, dtype=dtype, experts_implementation="eager"
    )
    return randomise(model)


def randomise(model, spread=0.2):
    for name, weight in model.requires_grad_(False).named_parameters():
        mean = 1.0 if "norm" in name or name.endswith("scale") else 0.0
        # Slow decays, so that a recurrence remembers far back.
        weight.normal_(-3.0 if name.endswith("A_log") else mean, spread)
    for name, buffer in model.named_buffers():
        if name.endswith(("layer_scalar", "e_score_correction_bias")):
            buffer.normal_(1.0 if name.endswith("scalar") else 0.0, 0.2)
    return model.eval()


def in_float32(model):
    """Built anew, since `.float()` would keep a constant that was rounded to 16 bits."""
    config = copy.deepcopy(model.config)
    # Other kinds of attention skip caps, and other kinds of experts refuse odd sizes.
    options = {"attn_implementation": "eager", "experts_implementation": "eager"}
    wide = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32, **options)
    wide.load_state_dict(model.state_dict())
    return wide.requires_grad_(False).eval()


def on_the_grid(model):
    """Weights that int8 holds exactly: in each block of 64, whole steps up to 127."""
    for name, weight in model.named_parameters():
        if weight.dim() < 2 or name.endswith(("bias", "conv1d.weight")):
            continue
        rows = weight.mT if weight.dim() == 3 and model.config.model_type == "gpt_oss" else weight
        rows.mul_(200).round_().clamp_(-127, 127)
        rows[..., ::64] = 127
        rows.mul_(2.0 ** torch.randint(-11, -8, (*rows.shape[:-1], 1)))
    return model


def save_checkpoint(folder, model=None, tokenizer=None):
    (model or tiny_model()).save_pretrained(folder)
    (tokenizer or vocabulary.pretrained()).save_pretrained(folder)
    return folder


def save_vicuna(folder):
    """Vicuna-7B's files: float16 .bin shards, tokenizer.model alone, no pad token, no template."""
    folder.mkdir()
    words = ["A", "chat", "between", "a", "curious", "user", "and", "the", "USER:", "ASSISTANT:"]
    lines = (" ".join(random.Random(line).choices(words, k=9)) for line in range(200))
    spm = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=lines,
        model_writer=spm,
        model_type="bpe",
        vocab_size=320,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(spm.getvalue())
    tokens = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": None}
    options = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "add_eos_token": False}
    (folder / "tokenizer_config.json").write_text(json.dumps(tokens | options))
    model = tiny_model(dtype=torch.float16, vocab_size=320, max_position_embeddings=512)
    model.config.save_pretrained(folder)
    weights = model.state_dict() | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(5)}
    shards = {name: f"pytorch_model-0000{1 + i % 2}-of-00002.bin" for i, name in enumerate(weights)}
    for shard in set(shards.values()):
        torch.save({n: w for n, w in weights.items() if shards[n] == shard}, folder / shard)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": shards}))
    return model


def save_adapter(folder, added_tokens=0, tied=False, **lora):
    """Saves a base and an adapter. Returns the adapter's folder, and peft's own logits."""
    import peft  # slow, and few need it

    base = tiny_model(tie_word_embeddings=tied)
    save_checkpoint(folder / "base", base)
    base.name_or_path = str(folder / "base")
    if added_tokens:
        tokenizer = vocabulary.pretrained()
        tokenizer.add_tokens([f"<new{n}>" for n in range(added_tokens)])
        tokenizer.save_pretrained(folder / "adapter")
        base.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    lora = {"target_modules": ["q_proj", "down_proj"]} | lora
    model = peft.get_peft_model(base, peft.LoraConfig(r=4, **lora)).eval()
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += torch.randn_like(weight) * 0.1
    model.save_pretrained(folder / "adapter")
    return folder / "adapter", model(
        torch.tensor([[*ADAPTER_IDS, 270 + added_tokens]]), use_cache=False
    ).logits[0, -1].detach()


def edit_json(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def edit_weights(folder, edit, name="model.safetensors"):
    weights = {k: v.clone() for k, v in load_file(folder / name).items()}
    edit(weights)
    save_file(weights, folder / name, {"format": "pt"})


def served(folder, **settings):
    return load(WorkerSettings(model=str(folder), **({"device": "cpu"} | settings)))


def logits_after(model, ids):
    """Of a served model, with no engine."""
    return next(
        run_alone(model.backend.network, Sequence(ids, SamplingParams(max_tokens=1), credit=1))
    )


def logits_in_steps(network, ids):
    """After each token: the first alone, most in chunks, and the last ten one at a time."""
    blocks, long_after = range(blocks_for(len(ids))), network.cache.spec.long_after
    network.allocate_cache(len(blocks))
    fields = {"wants_all_logits": True, "is_long": len(ids) > (long_after or len(ids))}
    ends = [0, *range(1, len(ids) - 10, 70), *range(len(ids) - 10, len(ids) + 1)]
    chunks = (Chunk(ids[a:b], a, blocks, True, **fields) for a, b in itertools.pairwise(ends))
    return np.concatenate([network.forward([chunk]).copy() for chunk in chunks])


def weights_of(model, format_of=None):
    """For the tuned decoder. `format_of` is a WeightFormat, or gives each matrix's."""
    chosen = format_of or WeightFormat.of(model.dtype)
    format_of = chosen if callable(chosen) else lambda matrix: chosen
    return DecoderWeights(decoder_spec(model.config), ModelTensors(model), model.dtype, format_of)


def tuned(
    model,
    threads=2,
    blocks=64,
    step_tokens=256,
    context=256,
    format_of=None,
    targets=None,
    **limits,
):
    placement = Placement(torch.device("cpu"), threads)
    limits = Limits(context, step_tokens, **limits)
    graph = record(weights_of(model, format_of), placement, limits, Ranks(), targets=targets)
    graph.allocate_cache(blocks)
    return graph
