"""What an API key stands for. Nothing here holds the key itself."""

import hashlib
from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class Key:
    """A key from --api-keys has no name and no limits."""

    caller: str = field(repr=False)  # for the workers' fair shares, and equal on every gateway
    name: str = ""
    models: tuple[str, ...] | None = None
    max_concurrent: int | None = None
    tokens_per_minute: int | None = None
    min_priority: int = 0


def digest_of(secret: str) -> str:
    """Keys are looked up by digest, so the time that a look-up takes says nothing about a key."""
    return hashlib.sha256(b"tokenloom API key\0" + secret.encode(errors="replace")).hexdigest()
