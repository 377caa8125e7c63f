"""What config.json says about the kind of a model and about its context."""

import re
from enum import Enum
from pathlib import Path
from typing import Any

import transformers

from tokenloom_service.findings import SETUP, Fault, Finding
from tokenloom_worker.checkpoint.faults import blaming, read_json

_POSITION_KEYS = (
    "max_position_embeddings",
    "max_seq_len",
    "max_target_positions",
    "max_encoder_position_embeddings",
    "max_decoder_position_embeddings",
)
_SKIP_TWO_POSITIONS = "roberta|camembert|mpnet|longformer|data2vec-text|xmod"
_OTHER_TASKS = ("Classification", "QuestionAnswering", "MultipleChoice", "RewardModel")


class Kind(Enum):
    CAUSAL = "causal"
    ENCODER_DECODER = "encoder-decoder"
    ENCODER = "embedding"  # or any other model that reads a whole input for one row of numbers


def read_config(folder: Path, trust_remote_code: bool) -> Any:
    path = folder / "config.json"
    raw = read_json(path)
    name = raw.get("model_type")
    if isinstance(name, str) and name not in transformers.CONFIG_MAPPING and "auto_map" not in raw:
        message = f"transformers {transformers.__version__} does not know the architecture {name!r}"
        raise Fault("config", message, "Run `pip install --upgrade transformers`.", SETUP)
    with blaming("config", path, "Mend it, or copy it from the base model."):
        config = transformers.AutoConfig.from_pretrained(
            folder, trust_remote_code=trust_remote_code
        )
    # Mistral Small 3 is untied and does not say so, and transformers 5 assumes that it is tied.
    if name == "mistral3" and "tie_word_embeddings" not in raw:
        config.tie_word_embeddings = getattr(config.text_config, "tie_word_embeddings", True)
    return config


def ignore_untrusted_code(config: Any, trust_remote_code: bool) -> list[Finding]:
    """Takes it out of the config, so that the tuned decoder can be chosen."""
    if trust_remote_code or not hasattr(config, "auto_map"):
        return []
    del config.auto_map
    message = (
        f"the checkpoint brings its own code, but transformers' {config.model_type} runs instead"
    )
    return [Finding("config", message, "If it needs that code, pass --trust-remote-code.")]


def modules_in(folder: Path) -> list[tuple[str, Path]]:
    """The class and the folder of each of a sentence-transformers checkpoint's modules."""
    modules = read_json(folder / "modules.json", list)
    with blaming("pooling", folder / "modules.json", we_parse=True):
        return [(module["type"].rpartition(".")[2], folder / module["path"]) for module in modules]


def is_classifier(config: Any) -> bool:
    return any(name.endswith("ForSequenceClassification") for name in config.architectures or ())


def kind_of(config: Any, folder: Path) -> Kind:
    modules = [name for name, _ in modules_in(folder)]
    if is_classifier(config) and not modules[1:]:
        return Kind.ENCODER
    for name in config.architectures or ():
        if name.endswith(_OTHER_TASKS):
            remedy = "Serve a language model, an embedding model or a sequence classifier."
            raise Fault("config", f"a {name} gives scores that no route returns", remedy, SETUP)
    if modules == ["Transformer", "LogitScore"] and not config.is_encoder_decoder:
        return Kind.CAUSAL
    only_encodes = any(name.endswith("EncoderModel") for name in config.architectures or ())
    if only_encodes or (folder / "modules.json").is_file():
        return Kind.ENCODER
    if config.is_encoder_decoder:
        return Kind.ENCODER_DECODER
    # BERT and its kin have causal classes too, which would load their weights and write junk.
    causal = any(getattr(config, key, False) for key in ("is_decoder", "causal"))
    causal |= any(name.endswith("ForCausalLM") for name in config.architectures or ())
    if type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not causal:
        return Kind.ENCODER
    return Kind.CAUSAL


def auto_class(config: Any, kind: Kind) -> Any:
    if kind == Kind.ENCODER and is_classifier(config):
        return transformers.AutoModelForSequenceClassification
    if kind == Kind.ENCODER:
        text_only = type(config) in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING
        return transformers.AutoModelForTextEncoding if text_only else transformers.AutoModel
    names = ["AutoModelForSeq2SeqLM"]
    if kind == Kind.CAUSAL:  # a vision model's text half is served as any other
        names = ["AutoModelForCausalLM", "AutoModelForImageTextToText"]
    for name in names:
        auto = getattr(transformers, name)
        if type(config) in auto._model_mapping or name in getattr(config, "auto_map", ()):
            return auto
    remedy = "Serve a language model or an embedding model."
    raise Fault("config", f"a {config.model_type} model does not continue text", remedy, SETUP)


def trained_positions(config: Any) -> int | None:
    """None for a model without a table of positions, such as T5, BLOOM or Mamba."""
    text = config.get_text_config(decoder=True)
    halves = [config, getattr(config, "encoder", None)] if config.is_encoder_decoder else []
    limits = [getattr(part, key, None) for part in (text, *halves) for key in _POSITION_KEYS]
    if not (positions := min((n for n in limits if isinstance(n, int) and n > 0), default=0)):
        return None
    if any(re.search(_SKIP_TWO_POSITIONS, getattr(p, "model_type", "")) for p in (text, *halves)):
        return positions - 2
    # Checkpoints that are stretched afterwards often keep their first max_position_embeddings.
    rope = getattr(text, "rope_parameters", None) or {}
    if rope.get("rope_type") == "yarn" and rope.get("factor"):
        original = rope.get("original_max_position_embeddings", positions)
        return max(int(positions), int(original * rope["factor"]))
    if rope.get("rope_type") in ("linear", "dynamic"):
        return int(positions * rope["factor"])
    return int(positions)
