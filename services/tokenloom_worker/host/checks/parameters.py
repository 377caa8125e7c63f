"""Checks a request's parameters and fills in the rest."""

import copy
import secrets
from collections.abc import Collection

from google.protobuf.message import Message

from tokenloom.internal.parameters import ADDED_LATER, COLLECTIONS, TABLE, check_bounds, value_of
from tokenloom.internal.reasons import Reason
from tokenloom.internal.rpc.failures import invalid, quoted
from tokenloom.internal.rpc.transport import MAX_LISTED_TOKENS, MAX_STOPS
from tokenloom.v1 import generate_pb2 as pb
from tokenloom.v1.model_pb2 import Model

MAX_STOP_CHARS = 1024
_MAX_SALT_CHARS = 1024
_MAX_TOP_LOGPROBS = 20


def check(parameters: pb.Parameters, vocab_size: int) -> None:
    """Raises INVALID_ARGUMENT for the first field that is out of bounds."""
    check_known_fields(parameters, "parameters")
    check_bounds(parameters)
    if len(parameters.stop) > MAX_STOPS:
        raise invalid("stop", f"may have {MAX_STOPS} entries, not {len(parameters.stop)}")
    if any(len(stop) > MAX_STOP_CHARS for stop in parameters.stop):
        raise invalid("stop", f"strings may have {MAX_STOP_CHARS} characters each")
    for name in ("logit_bias", "stop_token_ids"):
        if len(ids := getattr(parameters, name)) > MAX_LISTED_TOKENS:
            raise invalid(name, f"may have {MAX_LISTED_TOKENS} entries, not {len(ids)}")
        check_token_ids(ids, vocab_size, name)
    if not all(-100 <= bias <= 100 for bias in parameters.logit_bias.values()):
        raise invalid("logit_bias", "values must be between -100 and 100")


def check_spec(spec: pb.GenerationSpec) -> None:
    """Checks the fields that stand beside the input and the parameters."""
    check_known_fields(spec, "spec")
    if len(spec.cache_salt) > _MAX_SALT_CHARS:
        raise invalid("cache_salt", f"may have {_MAX_SALT_CHARS} characters")
    if spec.HasField("truncate_prompt_tokens") and spec.truncate_prompt_tokens < 1:
        raise invalid("truncate_prompt_tokens", "must be at least 1")
    if not 0 <= spec.logprobs.top <= _MAX_TOP_LOGPROBS:
        problem = f"must be between 0 and {_MAX_TOP_LOGPROBS}, not {spec.logprobs.top}"
        raise invalid("logprobs", problem)


def check_beside_grammar(given: pb.Parameters, grammar_field: str) -> None:
    """Refuses what would end an enforced answer before it is valid, or go on after its end."""
    names = ["stop_token_ids", "ignore_eos", "min_tokens"] if grammar_field else []
    if grammar_field not in ("", "tools") and any(given.stop):  # calls are never searched for stops
        names.append("stop")
    for name in names:
        if getattr(given, name):
            what = "tools" if grammar_field == "tools" else "structured output"
            problem = f"cannot be combined with {what}, since the answer could then be invalid"
            raise invalid(name, problem, Reason.UNSUPPORTED_PARAMETER)


def check_token_ids(ids: Collection[int], vocab_size: int, field: str) -> None:
    if ids and not 0 <= min(ids) <= max(ids) < vocab_size:
        bad = min(ids) if min(ids) < 0 else max(ids)
        raise invalid(field, f"has the token id {bad}; this model's are 0 to {vocab_size - 1}")


def check_known_fields(message: Message, field: str) -> None:
    known = copy.deepcopy(message)
    known.DiscardUnknownFields()
    if known.ByteSize() != message.ByteSize():
        problem = "has a field that is newer than this worker"
        raise invalid(field, problem, Reason.UNSUPPORTED_PARAMETER)


def resolve(given: pb.Parameters, model: Model, prompt_tokens: int) -> pb.Parameters:
    """Every field as it applies. Resolving the result again changes nothing."""
    check(given, model.vocab_size)
    # A seed below 2 ** 53 survives a JavaScript client.
    resolved = pb.Parameters(seed=secrets.randbits(53), max_tokens=model.context_length)
    resolved.MergeFrom(model.defaults)
    resolved.MergeFrom(given)
    resolved.max_tokens = min(resolved.max_tokens, model.context_length - prompt_tokens)
    resolved.min_tokens = min(resolved.min_tokens, resolved.max_tokens)
    resolved.stop[:] = [stop for stop in dict.fromkeys(given.stop) if stop]
    for name in ADDED_LATER:
        # A neutral value that overrides the checkpoint stays set. Otherwise a resume or an update
        # would bring the checkpoint's default back.
        if value_of(resolved, name) == value_of(model.defaults, name) == TABLE[name].neutral:
            resolved.ClearField(name)  # type: ignore[arg-type]
    return resolved


def apply_update(
    current: pb.Parameters, update: pb.Update, model: Model, prompt_tokens: int
) -> pb.Parameters:
    check_known_fields(update, "update")
    check(update.parameters, model.vocab_size)
    if not current.max_tokens or (
        update.parameters.HasField("max_tokens") and not update.parameters.max_tokens
    ):
        raise invalid("max_tokens", "must be at least 1, before an update and after it")
    for name in update.clear:
        if name not in COLLECTIONS:
            raise invalid("clear", f"takes {', '.join(COLLECTIONS)}, not {quoted(name)}")
    merged = pb.Parameters()
    merged.CopyFrom(current)
    for name in COLLECTIONS:
        if name in update.clear or getattr(update.parameters, name):
            merged.ClearField(name)  # type: ignore[arg-type]
    merged.MergeFrom(update.parameters)
    if not update.parameters.HasField("min_tokens"):  # a lower budget wins over an earlier minimum
        merged.min_tokens = min(merged.min_tokens, merged.max_tokens)
    return resolve(merged, model, prompt_tokens)
