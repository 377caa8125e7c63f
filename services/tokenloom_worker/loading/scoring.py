"""Reads how a reranker or a classifier takes its input, and what its logits mean."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from tokenloom_service.findings import SETUP, Fault
from tokenloom_worker.batch import Floats
from tokenloom_worker.checkpoint.config import Kind, is_classifier, modules_in
from tokenloom_worker.checkpoint.faults import blaming, read_json
from tokenloom_worker.loading.backends.pooling import longest_input
from tokenloom_worker.loading.checkpoint import Checkpoint
from tokenloom_worker.loading.loaded import Scoring
from tokenloom_worker.text.scoring.inputs import PairFormat
from tokenloom_worker.text.scoring.template_pairs import PairTemplate, TemplatePairs
from tokenloom_worker.text.scoring.token_pairs import TokenPairs
from tokenloom_worker.text.tokenizer import Tokenizer

# Qwen3-Reranker's first revisions, and copies of them, hold a plain chat model's files. The prompt
# is only in the model's card.
_QWEN3_NAME = re.compile(r"qwen3.?reranker", re.IGNORECASE)
_QWEN3_TEMPLATE = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: {{ messages[0].content if messages[2] else "
    "'Given a web search query, retrieve relevant passages that answer the query' }}\n"
    "<Query>: {{ messages[-2].content }}\n<Document>: {{ messages[-1].content }}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>{{ '\\n\\n' }}"
)


def _sigmoid(logits: Floats) -> Floats:
    return np.exp(-np.logaddexp(0, -logits))


def _softmax(logits: Floats) -> Floats:
    return np.exp(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))


_ACTIVATIONS: dict[str, Callable[[Floats], Floats]] = {
    "Identity": np.asarray,
    "ReLU": lambda logits: np.maximum(logits, 0),
    "Sigmoid": _sigmoid,
    "Tanh": np.tanh,
}


def scoring_of(checkpoint: Checkpoint, name: str) -> Scoring | None:
    """None for a model that gives no scores. `name` is the model's, as the user gave it."""
    folder = checkpoint.source.first_with("modules.json")
    config, text, modules = checkpoint.config, checkpoint.text, dict(modules_in(folder))
    general = read_json(folder / "config_sentence_transformers.json")
    is_cross_encoder = general.get("model_type") == "CrossEncoder"
    is_causal = checkpoint.kind == Kind.CAUSAL
    is_qwen3 = is_causal and config.model_type == "qwen3" and bool(_QWEN3_NAME.search(name))
    answers = is_causal and ("LogitScore" in modules or text.only_reranks or is_qwen3)
    has_head = is_classifier(config) or _last_dense(modules).get("module_output_name") == "scores"
    if not (answers or has_head):
        return None
    with blaming("scoring", f"the tokenizer and the settings in {folder}", we_parse=True):
        settings = read_json(folder / "sentence_bert_config.json")
        plain = TokenPairs(text.pretrained, text.tokenizer, bool(settings.get("do_lower_case")))
        pairs = _in_template(checkpoint, settings, is_qwen3) or plain
        labels = [] if answers else _labels(config, modules)
        stated = general.get("activation_fn") or _activation_in(config)
        reranks = len(labels) <= 1
        text.tokenizer.warm_up()
        return Scoring(
            pairs=pairs if reranks else None,
            texts=plain,
            # A reranker's one logit says nothing about a text that has no query.
            labels=[] if reranks and (is_cross_encoder or stated) else labels,
            pair_activation=_activation(stated),
            label_activation=_label_activation(config, len(labels)),
            instruction=general.get("prompts", {}).get(general.get("default_prompt_name")) or "",
            max_tokens=longest_input(checkpoint),
            answer_ids=_answer_ids(checkpoint, modules) if answers else (),
        )


def _in_template(
    checkpoint: Checkpoint, settings: dict[str, Any], is_qwen3: bool
) -> PairFormat | None:
    pretrained, tokenizer = checkpoint.text.pretrained, checkpoint.text.tokenizer
    sources = [_QWEN3_TEMPLATE] * is_qwen3
    if pretrained.chat_template and "message" in settings.get("modality_config", ["message"]):
        source = pretrained.get_chat_template()
        # A general template prints any role, and is not what Qwen3-Reranker was trained on.
        sources.insert(0 if checkpoint.text.only_reranks else len(sources), source)
    variables = (settings.get("processing_kwargs") or {}).get("chat_template", {})
    for source in sources:
        if not (template := PairTemplate(pretrained, source, variables)).prints_pairs:
            continue
        # A document must not write the template's tags either, such as </think>.
        example, added = template.example, pretrained.added_tokens_decoder.values()
        tags = [t.content for t in added if t.content.strip() and t.content in example]
        if not set(tags) <= {*tokenizer.control_tokens.values()}:
            tokenizer = Tokenizer(pretrained, [*tags, *tokenizer.control_tokens.values()])
            tokenizer.warm_up()
        return TemplatePairs(template, tokenizer)
    return None


def _labels(config: Any, modules: dict[str, Any]) -> list[str]:
    if is_classifier(config):
        return [str(config.id2label[index]) for index in range(config.num_labels)]
    return [f"LABEL_{index}" for index in range(_last_dense(modules)["out_features"])]


def _last_dense(modules: dict[str, Any]) -> dict[str, Any]:
    """The settings of what is the head, in a cross-encoder that is made of modules."""
    return dict(read_json(modules["Dense"] / "config.json")) if "Dense" in modules else {}


def _answer_ids(checkpoint: Checkpoint, modules: dict[str, Any]) -> tuple[int, ...]:
    if "LogitScore" in modules:
        stated = read_json(modules["LogitScore"] / "config.json")
        ids = [stated["true_token_id"], stated.get("false_token_id")]
        ids = [id_ for id_ in ids if id_ is not None]
    else:
        ids = [*map(checkpoint.text.pretrained.get_vocab().get, ("yes", "no"))]
    if not all(isinstance(id_, int) and 0 <= id_ < checkpoint.vocab_size for id_ in ids):
        message = "the tokens that this reranker answers with are not in its vocabulary"
        remedy = "Save it with sentence-transformers' CrossEncoder and a LogitScore module."
        raise Fault("scoring", message, remedy, SETUP)
    return tuple(ids)


def _activation_in(config: Any) -> str | None:
    stated = getattr(config, "sentence_transformers", None) or {}
    older = getattr(config, "sbert_ce_default_activation_function", None)
    return stated.get("activation_fn") or older


def _activation(stated: str | None) -> Callable[[Floats], Floats]:
    """sentence-transformers passes over a function that is not torch's."""
    if not (stated and stated.startswith("torch.")):
        return _sigmoid
    if not (activation := _ACTIVATIONS.get(stated.rpartition(".")[2])):
        remedy = f"Set its activation_fn to one of torch.nn's {', '.join(_ACTIVATIONS)}."
        raise Fault("scoring", f"the activation {stated} is not supported", remedy, SETUP)
    return activation


def _label_activation(config: Any, labels: int) -> Callable[[Floats], Floats]:
    """As transformers' text-classification pipeline chooses it."""
    if (problem := getattr(config, "problem_type", None)) == "regression":
        return np.asarray
    return _sigmoid if problem == "multi_label_classification" or labels == 1 else _softmax
