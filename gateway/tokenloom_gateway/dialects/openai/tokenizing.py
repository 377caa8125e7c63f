"""The tokenizer's routes, as vLLM has them, and the text that `echo` repeats."""

from collections.abc import Sequence
from functools import partial

from pydantic import BaseModel
from starlette.requests import Request
from starlette.responses import Response

from tokenloom.internal.mesh.mesh import Mesh
from tokenloom.internal.requests import detokenize_request, tokenize_request
from tokenloom.internal.rpc.failures import invalid
from tokenloom_gateway.dialects.common.choices import Choices
from tokenloom_gateway.dialects.common.generating import tokens_of
from tokenloom_gateway.dialects.common.models import describe
from tokenloom_gateway.dialects.common.requests import bodies
from tokenloom_gateway.dialects.common.requests.field_names import naming_fields
from tokenloom_gateway.dialects.common.requests.fields import Json
from tokenloom_gateway.dialects.openai import shapes
from tokenloom_gateway.dialects.openai.messages import Messages
from tokenloom_gateway.dialects.openai.requests import ChatBody, CompletionBody, Ids
from tokenloom_gateway.limits.answers import check_echo
from tokenloom_gateway.limits.json_output import LongList, LongText, json_response


class TokenizeBody(ChatBody):
    """A prompt, or what would be sent to /v1/chat/completions."""

    prompt: str | None = None
    """A raw prompt. Nothing is cut, so `truncate_prompt_tokens` is refused."""
    messages: Messages = []  # noqa: RUF012 (pydantic copies it)
    """A chat, in place of `prompt`."""

    @property
    def is_templated(self) -> bool:
        return self.prompt is None

    def text(self) -> list[Json] | str:
        return self.turns() if self.prompt is None else self.prompt


class DetokenizeBody(BaseModel):
    model: str | None = None
    """Optional while only one model is served, or with `--default-model`."""
    tokens: Ids
    """Token ids."""


async def tokenize(request: Request, mesh: Mesh, body: TokenizeBody) -> Response:
    if (body.prompt is None) == (not body.messages):
        raise invalid("prompt", "or messages is required, and not both")
    with naming_fields(body.field_names()):
        ids = (await tokens_of(request, mesh, body.text, body.options, body=body)).token_ids
    limit = (await describe(mesh, body.model)).context_length
    tokens = LongList(lambda: ids, batch=8192)
    return await json_response(shapes.Tokens(tokens=tokens, count=len(ids), max_model_len=limit))


async def detokenize(request: Request, mesh: Mesh) -> Response:
    body = await bodies.read(request, DetokenizeBody)
    with naming_fields({"token_ids": "tokens"}):
        text = await _text_of(request, mesh, body.tokens, body.model)
    return await json_response(shapes.Prompt(prompt=LongText(text)))


async def whole_echoes(request: Request, mesh: Mesh, body: CompletionBody) -> list[str]:
    echoes = []
    for prompt in body.prompt:
        with naming_fields({"token_ids": "prompt"}):
            echoes.append(
                prompt
                if isinstance(prompt, str)
                else await _text_of(request, mesh, prompt, body.model)
            )
        check_echo(sum(map(len, echoes)) * body.n)
    return echoes


async def truncated_echoes(
    request: Request, mesh: Mesh, body: CompletionBody, choices: Choices
) -> list[str]:
    """The part of each prompt that its worker kept."""
    try:
        return await _kept_texts(request, mesh, body, choices)
    except BaseException:
        choices.cancel()
        raise


async def _kept_texts(
    request: Request, mesh: Mesh, body: CompletionBody, choices: Choices
) -> list[str]:
    accepted = [generation.accepted for generation in choices.generations[:: body.n]]
    if not all(each.prompt_token_ids for each in accepted):  # an upstream server does not tell
        return await whole_echoes(request, mesh, body)
    empty = tokenize_request(
        "", {"model": body.model, "add_special_tokens": body.add_special_tokens}
    )
    added_ids = (await mesh.awaiting(mesh.tokenize, empty)).token_ids
    added = [await _text_of(request, mesh, [id_], body.model) for id_ in added_ids]
    echoes = []
    for prompt, each in zip(body.prompt, accepted, strict=True):
        text = await _text_of(request, mesh, each.prompt_token_ids, body.model)
        echoes.append(_as_typed(text, prompt, added) if isinstance(prompt, str) else text)
        check_echo(sum(map(len, echoes)) * body.n)
    return echoes


def _as_typed(decoded: str, prompt: str, added: Sequence[str]) -> str:
    """Without the tokens that the tokenizer added, and the space that SentencePiece did."""
    for token in added:
        if not prompt.startswith(decoded) and not prompt.endswith(decoded):
            decoded = decoded.removeprefix(token).removesuffix(token)
    is_part = prompt.startswith(decoded) or prompt.endswith(decoded)
    return decoded if is_part else decoded.removeprefix(" ")


async def _text_of(request: Request, mesh: Mesh, ids: Sequence[int], model: str | None) -> str:
    wanted = await bodies.build(request, partial(detokenize_request, ids, model))
    return (await mesh.awaiting(mesh.detokenize, wanted)).text
