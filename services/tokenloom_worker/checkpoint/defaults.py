"""What a checkpoint's configs say about sampling and about ending an answer."""

import json
import logging
from pathlib import Path
from typing import Any

from tokenloom._process import ServiceError
from tokenloom.errors import TokenloomError
from tokenloom.v1.generate_pb2 import Parameters
from tokenloom_worker.serving import parameters

log = logging.getLogger(__name__)

_PARAMETER_BY_KEY = {
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "presence_penalty": "presence_penalty",
    "frequency_penalty": "frequency_penalty",
}
# Keys that would change an answer in transformers, with the value that does not.
_NOT_APPLIED = {
    "bad_words_ids": [],
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "stop_strings": [],
    "suppress_tokens": [],
    "typical_p": 1,
}


def read_generation_config(folder: Path) -> dict[str, Any]:
    path = folder / "generation_config.json"
    try:
        config = json.loads(path.read_bytes()) if path.exists() else {}
    except ValueError as error:
        raise ServiceError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(config, dict):
        raise ServiceError(f"{path} must hold a JSON object")
    return config


def default_parameters(generation_config: dict[str, Any], vocab_size: int) -> Parameters:
    defaults = Parameters(**parameters.NEUTRAL)  # type: ignore[arg-type]
    for key, name in _PARAMETER_BY_KEY.items():
        if (value := generation_config.get(key)) is not None:
            if type(value) not in (int, float):
                raise ServiceError(f"generation_config.json: {key} must be a number, not {value!r}")
            try:
                setattr(defaults, name, int(value) if value == int(value) else value)
                parameters.check(defaults, vocab_size)
            except (TypeError, ValueError, OverflowError, TokenloomError) as error:
                problem = f"{key} cannot be {value!r}: {error}"
                raise ServiceError(f"generation_config.json: {problem}") from error
    if (do_sample := generation_config.get("do_sample")) not in (None, True, False):
        raise ServiceError(
            f"generation_config.json: do_sample must be true or false: {do_sample!r}"
        )
    if do_sample is not None and not do_sample:
        defaults.temperature = 0
    for key, neutral in _NOT_APPLIED.items():
        if generation_config.get(key) not in (None, neutral):
            log.warning("%s in generation_config.json is not supported, and is not applied", key)
    return defaults


def end_token_ids(vocab_size: int, *declared: int | list[int] | None) -> list[int]:
    """The union of what tokenizer, config and generation config declare, since they disagree."""
    ids = [id_ for entry in declared for id_ in (entry if isinstance(entry, list) else [entry])]
    if bad := [id_ for id_ in ids if not isinstance(id_, int | None)]:
        raise ServiceError(f"eos_token_id must be a token id or a list of them, not {bad[0]!r}")
    usable = sorted({id_ for id_ in ids if id_ is not None and 0 <= id_ < vocab_size})
    if not usable:
        log.warning("the checkpoint names no end token: answers run to max_tokens or a stop string")
    return usable
