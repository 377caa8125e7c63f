"""Builds the tokenizer that a GGUF file describes, with its chat templates.

transformers has a converter too. But that converter uses a wrong pattern for a pre-tokenizer that
it does not know, reads the file again, and differs between releases.
"""

import re
from collections.abc import Mapping
from typing import Any

import transformers
from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from tokenloom_service.findings import SETUP, Fault, Finding
from tokenloom_worker.checkpoint.gguf.architectures.header import SERVE_THE_ORIGINAL
from tokenloom_worker.checkpoint.gguf.pre_tokenizers import (
    BY_TOKEN,
    DEFAULT,
    PRE_TOKENIZERS,
    PreTokenizer,
)
from tokenloom_worker.checkpoint.gguf.vocabulary import Vocabulary

_SPACE = "▁"
_TEMPLATE = "tokenizer.chat_template"
_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_CONVERT_AGAIN = "Answers may be worse. Use a file that a current llama.cpp has converted."

Merges = list[tuple[str, str]]


class _Pretrained(transformers.TokenizersBackend):  # type: ignore[misc]
    """Passed as `tokenizer_object`, `core` would be copied, which is slower than building it."""

    def __init__(self, core: Any, **options: Any) -> None:
        self._tokenizer = core
        super().__init__(**options)


def build_tokenizer(
    vocabulary: Vocabulary, metadata: Mapping[str, Any]
) -> tuple[Any, list[Finding]]:
    """As a transformers tokenizer."""
    findings: list[Finding] = []
    is_phi3 = vocabulary.kind == "llama" and metadata.get("general.architecture") == "phi3"
    if vocabulary.kind == "gpt2":
        splitting = _pre_tokenizer(vocabulary, findings)
        core = _byte_level(vocabulary, _stored_merges(vocabulary, findings), splitting)
        adds_bos = vocabulary.value("add_bos_token", bool, splitting.adds_bos)
    elif vocabulary.kind == "llama":
        spaced = vocabulary.value("add_space_prefix", bool, True)
        core = _sentencepiece(vocabulary, _merges_by_score(vocabulary), spaced, is_phi3)
        adds_bos = vocabulary.value("add_bos_token", bool, True)
    elif vocabulary.kind == "gemma4":
        core = _sentencepiece(vocabulary, _stored_merges(vocabulary, findings), False, False)
        adds_bos = True  # early Gemma 4 files say otherwise, by mistake
    else:
        message = f"the file's tokenizer is of the kind {vocabulary.kind!r:.80}, which is not read"
        raise Fault("tokenizer", message, SERVE_THE_ORIGINAL, SETUP)
    _add_whole_tokens(core, vocabulary, is_phi3)
    roles = {name: vocabulary.special(role) for name, role in _ROLES.items()}
    pretrained = _Pretrained(
        core,
        name_or_path="" if vocabulary.kind == "gemma4" else _name(metadata),  # no built-in fits it
        chat_template=_templates(metadata),
        add_bos_token=adds_bos and bool(roles["bos_token"]),
        **roles,
    )
    return pretrained, findings


def _pre_tokenizer(vocabulary: Vocabulary, findings: list[Finding]) -> PreTokenizer:
    if (name := vocabulary.value("pre", str, "")) in ("", "default"):
        for (token, id_), known in BY_TOKEN.items():
            if vocabulary.ids.get(token) == id_:
                return PRE_TOKENIZERS[known]
        message = "the file does not say how its tokenizer splits words, so that is guessed"
        findings.append(Finding("tokenizer", message, _CONVERT_AGAIN))
        return DEFAULT
    if name not in PRE_TOKENIZERS:
        message = f"the file's tokenizer splits words as {name!r:.80}, which is unknown here"
        raise Fault("tokenizer", message, SERVE_THE_ORIGINAL, SETUP)
    return PRE_TOKENIZERS[name]


def _byte_level(vocabulary: Vocabulary, merges: Merges, splitting: PreTokenizer) -> Any:
    core = Tokenizer(models.BPE(vocabulary.ids, merges, ignore_merges=splitting.whole_words))
    if splitting.composes:
        core.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    core.decoder = decoders.ByteLevel()
    return core


def _sentencepiece(vocabulary: Vocabulary, merges: Merges, spaced: bool, is_phi3: bool) -> Any:
    """If `spaced`, a text starts with a space, and so does what follows a special token."""
    unknown = vocabulary.with_role("unknown")
    options = {"unk_token": unknown, "fuse_unk": True} if unknown else {}
    core = Tokenizer(models.BPE(vocabulary.ids, merges, byte_fallback=True, **options))
    if spaced and not is_phi3:
        # Metaspace adds its character only to a text that does not start with it. So the start
        # always gets a space, and a special token gets one only if none follows. Mistral's
        # templates write their own.
        at_the_start = pre_tokenizers.Metaspace(" ", "first", split=False)
        after_special = pre_tokenizers.Metaspace(_SPACE, "always", split=False)
        core.pre_tokenizer = pre_tokenizers.Sequence([at_the_start, after_special])
    prefix = [normalizers.Prepend(_SPACE)] if spaced and is_phi3 else []
    core.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", _SPACE)])
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    core.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)] if spaced else steps)
    return core


def _stored_merges(vocabulary: Vocabulary, findings: list[Finding]) -> Merges:
    if not (stored := vocabulary.array("merges", str)):
        raise ValueError("it has no tokenizer.ggml.merges")
    ids, merges = vocabulary.ids, []
    for merge in stored:
        left, _, right = merge.partition(" ")
        if left in ids and right in ids and left + right in ids:
            merges.append((left, right))
    if lost := len(stored) - len(merges):
        message = f"{lost} of the tokenizer's merges are left out, as their tokens are missing"
        findings.append(Finding("tokenizer", message, _CONVERT_AGAIN))
    return merges


def _merges_by_score(vocabulary: Vocabulary) -> Merges:
    """SentencePiece joins whichever two neighbours make the token of the highest score."""
    ids = vocabulary.ids

    def rank(token: str) -> tuple[float, bool, int]:
        # A file that was made from tokenizer.json has one score for all. The tokens are then in
        # the order of their merges, except for the runs of spaces, which are joined last.
        return -vocabulary.scores[ids[token]], not token.strip(_SPACE), ids[token]

    return [
        (token[:cut], token[cut:])
        for token in sorted(vocabulary.of_type(TokenType.NORMAL), key=rank)
        for cut in range(len(token) - 1, 0, -1)
        if token[:cut] in ids and token[cut:] in ids
    ]


def _add_whole_tokens(core: Any, vocabulary: Vocabulary, is_phi3: bool) -> None:
    """Adds the tokens that are matched in a text before it is split into words."""

    def whole(token: str, special: bool) -> Any:
        # Phi-3's turn markers swallow the white space after them, and a file cannot say so.
        strips = is_phi3 and token not in ("<unk>", "<s>", "<|endoftext|>")
        return AddedToken(token, special=special, normalized=False, rstrip=strips)

    special = vocabulary.of_type(TokenType.CONTROL, TokenType.UNKNOWN)
    core.add_special_tokens([whole(token, True) for token in special])
    core.add_tokens([whole(token, False) for token in vocabulary.of_type(TokenType.USER_DEFINED)])


def _name(metadata: Mapping[str, Any]) -> str:
    """Selects a built-in template if the file has none. An Ollama blob's name is only a hash."""
    keys = ["general.name", "general.architecture", *([_TEMPLATE] if _is_named(metadata) else [])]
    return "-".join(word for key in keys for word in str(metadata.get(key, "")).split())


def _is_named(metadata: Mapping[str, Any]) -> bool:
    """For Mistral's own checkpoints, the converter may store only a template's name."""
    return bool(re.fullmatch(r"mistral-v[\w-]+", str(metadata.get(_TEMPLATE))))


def _templates(metadata: Mapping[str, Any]) -> str | dict[str, str] | None:
    """transformers uses the template named tool_use for a chat with tools."""
    keys = {"default": _TEMPLATE, "tool_use": f"{_TEMPLATE}.tool_use"}
    found = {name: metadata[key] for name, key in keys.items() if metadata.get(key)}
    if not all(isinstance(template, str) for template in found.values()):
        raise ValueError(f"{_TEMPLATE} is not a text")
    if _is_named(metadata):
        return None
    return found if len(found) > 1 else found.get("default")
