"""For whom, and how, a gateway is calling the mesh. A plain client leaves both unset."""

from contextvars import ContextVar

from tokenloom.v1.generate_pb2 import Start

CALLER_METADATA = "tokenloom-caller-bin"  # Start.caller, for unary calls

# Prefixes of a `cache_salt` that a gateway derived from a key's name. The second one marks a
# request whose caller gave no salt.
DERIVED_SALT = "tokenloom-key-"
KEY_ONLY_SALT = f"{DERIVED_SALT}only-"

current_caller: ContextVar[str] = ContextVar("caller", default="")  # becomes Start.caller
reply_is_streamed: ContextVar[bool] = ContextVar("streamed", default=False)  # sets Start.streamed
# The gateway sends nothing of the answer before its end, and begins it again if it breaks off.
reply_is_whole: ContextVar[bool] = ContextVar("whole", default=False)


def is_resumed(start: Start) -> bool:
    """Whether its caller has a part of the answer already. Limits give such a Start more room."""
    return start.HasField("resume") or start.recall.reconnected
