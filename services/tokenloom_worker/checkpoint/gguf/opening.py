"""Imports the gguf library only for a GGUF model, and skips its slow optional import."""

import sys
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tokenloom_worker.checkpoint.gguf.model import GgufModel

_FOR_CONVERTING = "mistral_common"  # takes a second to import, and gguf does without it


def open_gguf(path: Path) -> "GgufModel":
    if _FOR_CONVERTING not in sys.modules:
        sys.modules[_FOR_CONVERTING] = None  # type: ignore[assignment]
        try:
            import_module("gguf")
        finally:
            del sys.modules[_FOR_CONVERTING]
    from tokenloom_worker.checkpoint.gguf.model import GgufModel

    return GgufModel(path)
