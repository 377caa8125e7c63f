"""Whether the text files that a trainer saved beside an adapter say what the base's do.

A batched adapter shares its base's tokenizer, template and defaults. Saving a tokenizer again
changes its bytes, so the files are compared by what they hold.
"""

import hashlib
import json
from pathlib import Path
from typing import Any

from tokenloom_worker.checkpoint.faults import blaming, read_json
from tokenloom_worker.text.chat.templating import built_in_templates

_OTHER_VOCABULARIES = ("tokenizer.model", "vocab.json", "vocab.txt", "spiece.model", "tekken.json")
_INCIDENTAL_DEFAULTS = ("_from_model_config", "pad_token_id", "transformers_version", "use_cache")


class BaseText:
    """`folder` is None for a GGUF model, whose tokenizer takes the model stack to read."""

    def __init__(self, folder: Path | None, name: str, template_is_given: bool) -> None:
        self._folder, self._name, self._template_is_given = folder, name, template_is_given
        self._vocabularies: dict[bytes, str] = {}  # by a file's hash: a fleet has many copies

    def difference(self, adapter: Path, name: str) -> str:
        """Empty if the adapter can do with the base's."""
        with blaming("tokenizer", f"the text files in {adapter}", we_parse=True):
            if not self._folder and (file := _any_text_file(adapter)):
                return f"its {file} cannot be compared with what a GGUF file holds"
            if not self._same_tokenizer(adapter):
                return "it has a tokenizer of its own"
            if not (self._template_is_given or self._same_template(adapter, name)):
                return "it has a chat template of its own"
            if self._folder and _defaults(adapter) not in ({}, _defaults(self._folder)):
                return "it has a generation_config.json of its own"
        return ""

    def _same_tokenizer(self, adapter: Path) -> bool:
        names = [n for n in ("tokenizer.json", *_OTHER_VOCABULARIES) if (adapter / n).exists()]
        if not (names and (base := self._folder)):
            return not names
        if not (shared := next((name for name in names if (base / name).exists()), None)):
            return False
        if self._vocabulary(adapter / shared) != self._vocabulary(base / shared):
            return False
        added = [read_json(folder / "added_tokens.json") for folder in (adapter, base)]
        if shared != "tokenizer.json" and added[0] != added[1]:  # that file holds them itself
            return False
        own, theirs = (read_json(folder / "tokenizer_config.json") for folder in (adapter, base))
        keys = [k for k in ("bos_token", "eos_token", "add_bos_token") if k in own and k in theirs]
        return all(_content(own[key]) == _content(theirs[key]) for key in keys)

    def _vocabulary(self, path: Path) -> str:
        key = hashlib.sha256(path.read_bytes()).digest()
        if path.name != "tokenizer.json":
            return key.hex()
        if key not in self._vocabularies:
            stored = read_json(path)
            model = stored["model"]
            merges = [m if isinstance(m, str) else " ".join(m) for m in model.get("merges", ())]
            added = {token["content"]: token["id"] for token in stored.get("added_tokens", ())}
            vocabulary = model["vocab"]
            tokens = vocabulary | added if isinstance(vocabulary, dict) else vocabulary
            text = json.dumps([tokens, merges, added], sort_keys=True)
            self._vocabularies[key] = hashlib.sha256(text.encode()).hexdigest()
        return self._vocabularies[key]

    def _same_template(self, adapter: Path, name: str) -> bool:
        theirs = self._folder and _template(self._folder)
        if own := _template(adapter):
            return bool(own == theirs)
        if theirs or not self._folder:
            return True
        # With no template at all, a name chooses a built-in one.
        guess = built_in_templates.guess(Path(name).name)
        return guess in (None, built_in_templates.guess(self._name))


def _any_text_file(folder: Path) -> str:
    names = (
        "tokenizer.json",
        *_OTHER_VOCABULARIES,
        "chat_template.jinja",
        "generation_config.json",
    )
    return next((name for name in names if (folder / name).exists()), "")


def _template(folder: Path) -> Any:
    if (path := folder / "chat_template.jinja").exists():
        return path.read_text(encoding="utf-8-sig")
    configs = (read_json(folder / n) for n in ("tokenizer_config.json", "chat_template.json"))
    return next(filter(None, (config.get("chat_template") for config in configs)), None)


def _defaults(folder: Path) -> dict[str, Any]:
    stored = read_json(folder / "generation_config.json")
    return {key: value for key, value in stored.items() if key not in _INCIDENTAL_DEFAULTS}


def _content(token: Any) -> Any:
    return token.get("content", token) if isinstance(token, dict) else token
