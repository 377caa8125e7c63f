"""What a checkpoint's configs say about sampling and about ending an answer."""

from collections.abc import Callable, Iterator
from typing import Any

from tokenloom import TokenloomError
from tokenloom.internal.parameters import TABLE, check_bounds, neutral_parameters
from tokenloom.v1.generate_pb2 import Parameters
from tokenloom_service.findings import Fault, Finding
from tokenloom_worker.checkpoint.config import Kind
from tokenloom_worker.checkpoint.faults import read_json
from tokenloom_worker.checkpoint.resolve import Source

_PARAMETER_BY_KEY = {row.config_key: name for name, row in TABLE.items() if row.config_key}
# Keys that would change an answer in transformers, each with its neutral value.
_NOT_APPLIED = {
    "bad_words_ids": [],
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "stop_strings": [],
    "suppress_tokens": [],
}


def read(
    source: Source, kind: Kind, from_gguf: Callable[[], dict[str, Any]] | None
) -> dict[str, Any]:
    """The generation config. An adapter's comes before its base's."""
    path = source.first_with("generation_config.json") / "generation_config.json"
    if path.exists() or kind == Kind.ENCODER:
        return dict(read_json(path))
    if from_gguf:
        return from_gguf()
    # Older checkpoints keep these settings in config.json, often with every default spelt out.
    stored = read_json(source.folder / "config.json")
    return {k: v for k, v in stored.items() if (k, v) not in (("do_sample", False), ("top_k", 50))}


def default_parameters(generation_config: dict[str, Any]) -> Parameters:
    defaults = neutral_parameters()
    for key, name in _PARAMETER_BY_KEY.items():
        if (value := generation_config.get(key)) is not None and (value or name != "max_tokens"):
            if type(value) not in (int, float):
                raise _bad(f"{key} must be a number, not {value!r}")
            try:
                setattr(defaults, name, int(value) if value == int(value) else value)
                check_bounds(defaults)
            except (TypeError, ValueError, OverflowError, TokenloomError) as error:
                raise _bad(f"{key} cannot be {value!r}: {error}") from error
    if (do_sample := generation_config.get("do_sample")) not in (None, True, False):
        raise _bad(f"do_sample must be true or false, not {do_sample!r}")
    if do_sample is not None and not do_sample:
        defaults.temperature = 0
    return defaults


def end_token_ids(vocab_size: int, *declared: int | list[int] | None) -> list[int]:
    """The union of the ids in tokenizer, config and generation config, which often disagree."""
    ids = [id_ for entry in declared for id_ in (entry if isinstance(entry, list) else [entry])]
    if bad := [id_ for id_ in ids if not isinstance(id_, int | None)]:
        raise _bad(f"eos_token_id must be a token id or a list of them, not {bad[0]!r}")
    return sorted({id_ for id_ in ids if id_ is not None and 0 <= id_ < vocab_size})


def review(generation_config: dict[str, Any], end_ids: list[int]) -> Iterator[Finding]:
    for key, neutral in _NOT_APPLIED.items():
        if generation_config.get(key) not in (None, neutral):
            message = f"{key} in generation_config.json is not supported, and is not applied"
            yield Finding("config", message, "Expect other answers than transformers gives.")
    if not end_ids:
        message = "the checkpoint names no end token: answers run to max_tokens or a stop string"
        yield Finding("end tokens", message, "Set eos_token_id in generation_config.json.")


def _bad(problem: str) -> Fault:
    return Fault("config", f"generation_config.json: {problem}", "Mend or remove that value.")
