"""Sizes the KV cache, and with it the context."""

import logging

from tokenloom._process import ServiceError
from tokenloom_worker.batch import BLOCK_TOKENS, blocks_for
from tokenloom_worker.settings import WorkerSettings

log = logging.getLogger(__name__)

GIB = 2**30


def context_length(trained: int, settings: WorkerSettings) -> int:
    if settings.max_model_len and settings.max_model_len > trained:
        raise ServiceError(
            f"--max-model-len {settings.max_model_len} is more than the model's {trained} positions"
        )
    return settings.max_model_len or trained


def size_cache(
    context: int, block_bytes: int, available_bytes: int, settings: WorkerSettings
) -> tuple[int, int]:
    """The number of blocks, and a context length that fits in them."""
    needed = blocks_for(context)
    if settings.kv_cache_gb is None:
        usual = int(available_bytes / max(4, 2 * settings.neighbours) / block_bytes)
        utmost = int(available_bytes * 0.8 / settings.neighbours / block_bytes)
        blocks = min(max(usual, needed), utmost, needed * settings.max_running)
    elif settings.kv_cache_gb * GIB <= available_bytes:
        blocks = int(settings.kv_cache_gb * GIB / block_bytes)
    else:
        raise ServiceError(
            f"--kv-cache-gb {settings.kv_cache_gb:g} is more than the "
            f"{available_bytes / GIB:.1f} GiB of memory that is available"
        )
    if blocks >= needed:
        return blocks, context
    shortfall = (
        f"a context of {context} tokens needs a KV cache of {needed * block_bytes / GIB:.3g} GiB, "
        f"and there is room for {blocks * BLOCK_TOKENS} tokens"
    )
    if settings.max_model_len or not blocks:
        raise ServiceError(f"{shortfall}. Lower --max-model-len, or raise --kv-cache-gb.")
    log.warning("%s, so that is the context length", shortfall)
    return blocks, blocks * BLOCK_TOKENS
