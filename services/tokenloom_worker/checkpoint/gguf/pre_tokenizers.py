"""How each byte-level vocabulary splits a text into words. A GGUF file holds only a name for that.

The patterns are those of the models' own tokenizer.json.
"""

from typing import NamedTuple

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_GPT4 = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"
_QWEN2 = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"
_QWEN3_5 = (
    rf"{_CONTRACTION}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}"
    rf"| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}"
)
_TEKKEN = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
    rf"|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"
)
_GPT4O = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}?|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}?"
    rf"|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"
)


class PreTokenizer(NamedTuple):
    patterns: tuple[str, ...]  # each splits the pieces that the one before has left
    whole_words: bool = False  # a word that is in the vocabulary needs no merges
    adds_bos: bool = False  # unless the file says otherwise
    composes: bool = False  # the text is normalised to NFC first


# llama.cpp's guess, for an unknown vocabulary whose file names no pre-tokenizer.
DEFAULT = PreTokenizer((r"[\p{P}\$\+<=>\^~\|]+", _GPT2, r"\p{N}+", "[0-9][0-9][0-9]"))

# Early files and some of Ollama's name no pre-tokenizer. A token's id identifies these ones.
BY_TOKEN = {
    ("<|start_header_id|>", 128006): "llama-bpe",
    ("<|im_start|>", 151644): "qwen2",
    ("[INST]", 3): "tekken",
}

_NAMES = {
    PreTokenizer((_GPT2,)): "gpt-2 phi-2 exaone4 granite-docling mellum trillion",
    PreTokenizer((_GPT2,), composes=True): "mpt olmo",
    PreTokenizer((r"\p{N}", _GPT2)): "smollm starcoder refact codeshell minerva-7b",
    PreTokenizer((_GPT4,)): "dbrx smaug-bpe chatglm-bpe",
    PreTokenizer((_GPT4,), whole_words=True): "glm4 glm5",
    PreTokenizer((_GPT4,), whole_words=True, adds_bos=True): (
        "llama-bpe llama3 llama-v3 falcon3 midm-2.0 pixtral"
    ),
    PreTokenizer((_QWEN2,)): "stablelm2 megrez kormo",
    PreTokenizer((_QWEN2,), composes=True): "qwen2 deepseek-r1-qwen",
    PreTokenizer((_QWEN3_5,), composes=True): "qwen35",
    PreTokenizer((_TEKKEN,), whole_words=True, adds_bos=True): "tekken",
    PreTokenizer((_GPT4O,), whole_words=True): "gpt-4o",
    PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[一-龥ࠀ-一가-퟿]+", r"\p{N}")): (
        "deepseek-coder"
    ),
}
PRE_TOKENIZERS = {name: kind for kind, names in _NAMES.items() for name in names.split()}
