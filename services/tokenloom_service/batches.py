"""What the gateway, the store and the command agree on about files and batches."""

import secrets
import time

EMBEDDINGS = "/v1/embeddings"
RESPONSES = "/v1/responses"
ENDPOINTS = ("/v1/chat/completions", "/v1/completions", EMBEDDINGS, RESPONSES)

MAX_FILE_BYTES = 200 * 2**20
MAX_LINES = 50_000  # that are not blank
CHUNK_BYTES = 256 * 1024  # of a file, in one call and one row

# A gateway and a store give each other up after so long without a message.
SILENCE_SECONDS = 6


def new_id(prefix: str) -> str:
    """Ids sort by age, so a list can go on after an id whose row has been deleted."""
    return f"{prefix}{time.time_ns() // 1000:014x}{secrets.token_hex(9)}"


def line_id(batch_id: str, number: int) -> str:
    return f"batch_req_{batch_id.removeprefix('batch_')}_{number}"
