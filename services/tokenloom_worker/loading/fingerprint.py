"""Identifies a model by its content, so that replicas are known whatever their names or paths."""

import hashlib
import json
from pathlib import Path
from typing import Any

from tokenloom_worker.checkpoint.faults import read_json
from tokenloom_worker.loading.checkpoint import Checkpoint

# Configs are taken as they are stored: transformers' view of them differs between its releases,
# and a rolling upgrade must break no stream. These keys say only where and how one was saved.
_INCIDENTAL_KEYS = frozenset(
    """
    _name_or_path base_model_name_or_path dtype peft_version revision torch_dtype
    transformers_version use_cache
    """.split()  # noqa: SIM905
)


def fingerprint(checkpoint: Checkpoint) -> str:
    source, text = checkpoint.source, checkpoint.text
    configs = [checkpoint.stored.files[0].stored_config()]
    configs += [read_json(source.adapter / "adapter_config.json")] if source.adapter else []
    parts: list[Any] = [
        {key: value for key, value in config.items() if key not in _INCIDENTAL_KEYS}
        for config in configs
    ]
    parts += [_pooling_files(source.first_with("modules.json"))]
    template = text.chat_format and text.chat_format.template.source
    parts += [checkpoint.digests, text.pretrained.get_vocab(), template, checkpoint.end_ids]
    return short_digest(json.dumps(parts, sort_keys=True))


def _pooling_files(folder: Path) -> dict[str, str]:
    """sentence-transformers' settings and extra weights."""
    modules = read_json(folder / "modules.json", list)
    paths = [*folder.glob("*sentence_*.json")]
    paths += [p for m in modules if m.get("path") for p in (folder / m["path"]).glob("*.*")]
    digests = {
        str(p.relative_to(folder)): hashlib.sha256(p.read_bytes()).hexdigest() for p in paths
    }
    return digests | {"modules": str(modules)}


def short_digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
