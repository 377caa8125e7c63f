"""Checkpoints of random weights, with a generated tokenizer, so that nothing is downloaded."""

import gc
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers

from benchmarks.gpu.sizes import Sizes
from tokenloom_cli.bench.workloads import WORDS


def random_model(config: Any, sizes: Sizes) -> Any:
    torch.manual_seed(0)
    with sizes.device:  # a card draws them in no time
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=sizes.dtype)
    return model.requires_grad_(False).eval()


def save_unless_there(folder: Path, config: Any, sizes: Sizes) -> None:
    if not (folder / "tokenizer.json").exists():  # which is written last
        random_model(config, sizes).save_pretrained(folder, max_shard_size="4GB")
        _save_tokenizer(folder, config.vocab_size)
        gc.collect()
        torch.cuda.empty_cache()  # the workers need the room


def _save_tokenizer(folder: Path, size: int) -> None:
    """Each word of `tokenloom bench` is one token, and every other token has text of its own."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    words = [space + word for word in WORDS.split() for space in ("", "Ġ")]
    tokens = [*dict.fromkeys(["<s>", "</s>", *alphabet, *words])][:size]
    tokens += [f"Ġw{n}" for n in range(size - len(tokens))]
    vocabulary = {token: id_ for id_, token in enumerate(tokens)}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], ignore_merges=True))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    special = {"bos_token": "<s>", "eos_token": "</s>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, **special).save_pretrained(folder)
