"""Validates and tokenizes an EmbedRequest. Most run on a thread, since tokenizing can be slow."""

from array import array
from collections.abc import Sequence

from tokenloom import TokenloomError
from tokenloom.internal.reasons import Reason
from tokenloom.internal.rpc.failures import invalid
from tokenloom.v1.embed_pb2 import EmbedInput, EmbedRequest
from tokenloom_worker.batch import PromptedIds
from tokenloom_worker.host.checks import parameters
from tokenloom_worker.host.checks.embed_limits import check_shape, input_field
from tokenloom_worker.loading.loaded import LoadedModel
from tokenloom_worker.text.tokenizer import TooManyTokensError
from tokenloom_worker.text.windows import UnsplittableError

Ids = Sequence[int]

# No real text has this many characters to a token. Tokenizing more would only waste seconds.
_CHARS_PER_TOKEN = 128


def tokenize_inputs(request: EmbedRequest, model: LoadedModel) -> list[Ids]:
    parameters.check_known_fields(request, "request")
    if not (width := model.info.embedding_dimensions):
        raise invalid(
            "model", f"{model.info.names[0]} gives no embeddings", Reason.UNSUPPORTED_OPERATION
        )
    check_shape(request, width)
    if request.HasField("max_tokens") and request.max_tokens < 1:
        raise invalid("max_tokens", "must be at least 1")
    prompt, tokenizer = _prompt(request, model), model.tokenizer
    inputs = (
        _tokenize(item, prompt, input_field(request, index), request, model)
        for index, item in enumerate(request.inputs)
    )
    if not prompt or model.prompts.are_pooled:
        return [array("i", ids) for ids in inputs]
    added = 0 if request.no_special_tokens else len(tokenizer.prefix)
    unpooled = added + len(tokenizer.encode(prompt))
    return [PromptedIds(ids, unpooled) for ids in inputs]


def _prompt(request: EmbedRequest, model: LoadedModel) -> str:
    prompt = model.prompts.chosen(request.prompt_name, request.input_type)
    field = "prompt_name" if request.prompt_name else "input_type" if request.input_type else ""
    if prompt and field and any(item.HasField("token_ids") for item in request.inputs):
        raise invalid(field, "needs texts: token ids are used as they are given")
    return prompt


def _tokenize(
    item: EmbedInput, prompt: str, field: str, request: EmbedRequest, model: LoadedModel
) -> list[int]:
    limit, encoder, tokenizer = model.info.context_length, model.backend.encoder, model.tokenizer
    if request.truncate and request.HasField("max_tokens"):
        limit = min(limit, request.max_tokens)

    def kept(count: int) -> slice:
        return slice(-count, None) if request.truncate and request.keep_end else slice(count)

    ids, text = item.token_ids.ids[kept(limit)], item.text
    prefix = suffix = 0  # how many tokens the tokenizer added
    most_chars = model.info.context_length * _CHARS_PER_TOKEN
    if len(text) > most_chars and not request.truncate:
        raise _too_long(field, f"{len(text)} characters", limit)
    if text := text[kept(most_chars)]:
        text = (prompt + text).lower() if encoder and encoder.lower_case else prompt + text
        try:
            ids = tokenizer.encode(text)
        except (UnsplittableError, TooManyTokensError) as error:
            raise invalid(field, str(error)) from error
        if not request.no_special_tokens:
            ids, prefix, suffix = tokenizer.wrap(ids), len(tokenizer.prefix), len(tokenizer.suffix)
    if not ids:
        raise invalid(field, "must not be empty")
    try:
        parameters.check_token_ids(ids, model.info.vocab_size, field)
    except TokenloomError as error:
        hint = (
            ". If LangChain made these ids, with another model's tokenizer, pass "
            "check_embedding_ctx_length=False to OpenAIEmbeddings"
        )
        problem = error.message.removeprefix(f"{field} ") + ("" if text else hint)
        raise invalid(field, problem) from error
    if (count := len(item.token_ids.ids) or len(ids)) <= limit:
        return ids
    if not request.truncate:
        raise _too_long(field, f"{count} tokens", limit)
    if (room := limit - prefix - suffix) < 1:
        raise invalid("max_tokens", f"must be more than the model's {prefix + suffix} own tokens")
    end = len(ids) - suffix
    return ids[:prefix] + ids[prefix:end][kept(room)] + ids[end:]


def _too_long(field: str, size: str, limit: int) -> TokenloomError:
    problem = (
        f"is too long: {size}, and the model's maximum context length is {limit} tokens. "
        "Split it, or set truncate to embed its start"
    )
    return invalid(field, problem, Reason.CONTEXT_LENGTH_EXCEEDED)
