"""A generation's priority and cache salt, as its key decides them."""

import hmac

from tokenloom.internal.rpc import failures
from tokenloom.internal.rpc.callers import DERIVED_SALT, KEY_ONLY_SALT
from tokenloom.v1.generate_pb2 import GenerationSpec
from tokenloom_gateway.keys.key import Key


def apply_priority(spec: GenerationSpec, key: Key) -> None:
    """On the wire, a priority of 0 means that none was set."""
    if not spec.priority:
        spec.priority = max(0, key.min_priority)
    elif spec.priority < key.min_priority:
        problem = f"must be at least {key.min_priority} for this key, not {spec.priority}"
        raise failures.invalid("priority", problem)


def apply_salt(spec: GenerationSpec, name: str, mesh_token: str) -> None:
    """Gives each name its own prefix cache. `name` is "" for a caller that has none.

    A caller cannot send another's salt: whatever looks derived is derived again. The mesh token
    keeps out those who come through an older gateway, which would pass such a salt on.
    """
    own = spec.cache_salt
    if name or own.startswith(DERIVED_SALT):
        digest = hmac.digest(mesh_token.encode(), f"cache salt\0{name}\0{own}".encode(), "sha256")
        spec.cache_salt = (DERIVED_SALT if own else KEY_ONLY_SALT) + digest.hex()
