"""Reads a tokenizer through transformers, and mends what that gets wrong about Mistral's."""

from functools import partial
from pathlib import Path
from typing import Any

import transformers

from tokenloom_service.findings import SETUP, Fault, Finding
from tokenloom_worker.checkpoint.faults import blaming, read_json, refuse_pointers
from tokenloom_worker.text.chat.templating.tekken_template import TekkenTemplate

TEKKEN = "tekken.json"
_OWN_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "spiece.model")
TOKENIZER_FILES = (*_OWN_FILES, TEKKEN)
COPY_TOKENIZER = "Copy the tokenizer's files from the model that it was trained from."

# tekken.json does not say which control token has which role.
_TEKKEN_ROLES = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
# Tekken has 1,000 control tokens and then the bytes in order, which no other vocabulary has.
_TEKKEN_IDS = {"A": 1000 + ord("A"), "z": 1000 + ord("z")}


def own_files(folder: Path) -> list[Path]:
    """The tokenizer's files that are in transformers' own formats."""
    return [folder / name for name in _OWN_FILES if (folder / name).exists()]


def read_tokenizer(folder: Path, config: Any, trust: bool) -> tuple[Any, list[Finding]]:
    own = own_files(folder)
    refuse_pointers(*own or [folder / TEKKEN])
    with blaming("tokenizer", f"the tokenizer in {folder}", COPY_TOKENIZER):
        if not own and (folder / TEKKEN).exists():
            backend = transformers.TokenizersBackend
            # Its pattern comes from the file, so it needs no fix.
            options = {"add_bos_token": True, "fix_mistral_regex": False, **_TEKKEN_ROLES}
            found = Finding("tokenizer", f"the tokenizer is converted from {TEKKEN}")
            return backend.from_pretrained(folder, **options), [found]
        read = partial(
            transformers.AutoTokenizer.from_pretrained,
            folder,
            config=config,
            trust_remote_code=trust,
            mistral_format=False,  # or a tekken.json would bring a class that has no Rust form
        )
        if not _needs_regex_fix(pretrained := read()):
            return pretrained, []
        before, fixed = _pre_tokenizer(pretrained), read(fix_mistral_regex=True)
    message = "tokenizer.json splits words as Mistral's models were not trained: that is corrected"
    return fixed, [Finding("tokenizer", message)] if _pre_tokenizer(fixed) != before else []


def template_for_tekken(pretrained: Any, path: Path) -> TekkenTemplate:
    """Sets `pretrained.chat_template` too."""
    # Importing these takes half a second, and few checkpoints need them.
    from mistral_common.integrations.chat_templates import chat_templates
    from mistral_common.tokens.tokenizers.base import TokenizerVersion

    refuse_pointers(path)
    with blaming("template", path, we_parse=True):
        if (version := read_json(path)["config"]["version"]) not in TokenizerVersion.__members__:
            message = f"mistral-common does not know the version of {path}, {version!r}"
            remedy = "Run `pip install --upgrade mistral-common`, or pass --chat-template."
            raise Fault("template", message, remedy, SETUP)
        pretrained.chat_template = chat_templates.convert_tokenizer_to_chat_template(
            path, plain_thinking_support=False
        )
    return TekkenTemplate(pretrained, int(version.removeprefix("v")))


def _needs_regex_fix(pretrained: Any) -> bool:
    """transformers suspects any Mistral model's large vocabulary. The fix suits only Tekken's."""
    core = getattr(pretrained, "backend_tokenizer", None)
    suspected = getattr(core, "fix_mistral_regex", None) is False  # set where it would warn
    declined = pretrained.init_kwargs.get("fix_mistral_regex") is False
    ids = pretrained.convert_tokens_to_ids(list(_TEKKEN_IDS)) if suspected else []
    return not declined and ids == list(_TEKKEN_IDS.values())


def _pre_tokenizer(pretrained: Any) -> bytes:
    return bytes(pretrained.backend_tokenizer.pre_tokenizer.__getstate__())
