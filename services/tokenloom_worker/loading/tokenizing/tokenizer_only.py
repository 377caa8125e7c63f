"""Loads the text side of a model whose weights an outside engine has. It needs no torch."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers

from tokenloom.v1.generate_pb2 import Parameters
from tokenloom_service.findings import SETUP, Fault
from tokenloom_worker.checkpoint import defaults
from tokenloom_worker.checkpoint.config import Kind, read_config, trained_positions
from tokenloom_worker.checkpoint.download import download_text_files
from tokenloom_worker.checkpoint.faults import explaining, read_json
from tokenloom_worker.checkpoint.resolve import Source
from tokenloom_worker.loading.tokenizing.text import Text, end_ids_of, load_text
from tokenloom_worker.loading.tokenizing.tokenizer_files import TOKENIZER_FILES


@dataclass(frozen=True)
class TextFiles:
    text: Text
    vocab_size: int  # tokens that both the tokenizer and the config have
    end_ids: list[int]
    defaults: Parameters
    positions: int | None


@explaining("tokenizer", "loading the tokenizer")
def load_text_files(
    model: str, revision: str | None, chat_template: str | None, trust: bool
) -> TextFiles:
    folder = _locate(model, revision, trust)
    config = _config(folder, trust)
    if (folder / "modules.json").exists() or config.is_encoder_decoder:
        raise Fault("tokenizer", f"{model} does not continue text", "Pass --tokenizer none.", SETUP)
    text = load_text(Source(folder), config, Kind.CAUSAL, model, chat_template, trust)
    decoder = config.get_text_config(decoder=True)
    size = min(text.tokenizer.size, getattr(decoder, "vocab_size", 0) or text.tokenizer.size)
    generation_config = read_json(folder / "generation_config.json")
    end_ids = end_ids_of(config, generation_config, text, size)
    parameters = defaults.default_parameters(generation_config)
    return TextFiles(text, size, end_ids, parameters, trained_positions(config))


def _locate(model: str, revision: str | None, with_code: bool) -> Path:
    folder, remedy = Path(model).expanduser(), "Give the folder or hub id of the original model."
    if not folder.is_dir():
        if folder.exists() or model.startswith((".", "/", "~")):
            raise Fault("tokenizer", f"{model} is not a folder", remedy, SETUP)
        folder = download_text_files(model, revision, with_code)
    if not any((folder / name).exists() for name in TOKENIZER_FILES):
        raise Fault("tokenizer", f"{model} has no tokenizer's files", remedy, SETUP)
    return folder


def _config(folder: Path, trust: bool) -> Any:
    """The engine may know an architecture that transformers does not. Few of its values matter."""
    stored = read_json(folder / "config.json")
    if stored.get("model_type") in transformers.CONFIG_MAPPING:
        return read_config(folder, trust)
    stored |= stored.get("text_config") or {}
    keys = ("eos_token_id", "is_encoder_decoder", "max_position_embeddings", "vocab_size")
    return transformers.PreTrainedConfig(**{key: stored[key] for key in keys if key in stored})
