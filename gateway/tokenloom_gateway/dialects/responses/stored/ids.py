"""Ids. An item's id holds its response's key, so the store needs no table of items."""

import re

from tokenloom import TokenloomError
from tokenloom.internal.reasons import Reason
from tokenloom.internal.rpc.failures import quoted

_KEY = "[0-9a-f]{32}"


def response_id(key: str) -> str:
    return f"resp_{key}"


def key_of(response: str) -> str:
    """Raises NOT_STORED for an id that no gateway made."""
    if not (match := re.fullmatch(f"resp_({_KEY})", response)):
        raise Reason.NOT_STORED.error(f"there is no response {quoted(response)}")
    return match[1]


def output_item_id(prefix: str, key: str, index: int) -> str:
    return f"{prefix}_{key}{index}"


def input_item_id(prefix: str, key: str, index: int) -> str:
    return f"{prefix}_{key}in{index}"


def home_of(item: str) -> tuple[str, bool] | None:
    """The id of the response that has the item, and whether the item is among its inputs."""
    match = re.fullmatch(rf"[a-z]+_({_KEY})(in)?\d+", item)
    return (response_id(match[1]), bool(match[2])) if match else None


def no_such_item(item: str, field: str) -> TokenloomError:
    message = (
        f"{field} refers to the item {quoted(item)}, which is not stored: its response was not "
        "stored, has expired or been deleted, or belongs to another API key. Send the item itself"
    )
    return Reason.NOT_STORED.error(message, field)
