"""The way from any dialect's body to its reply."""

from collections.abc import AsyncGenerator, Awaitable, Callable, Collection, Mapping, Sequence
from functools import partial, wraps

from starlette.requests import Request
from starlette.responses import Response

from tokenloom import ChatOptions, Options, TokenloomError
from tokenloom.internal.mesh.mesh import Mesh
from tokenloom.internal.mesh.source import Source
from tokenloom.internal.reasons import Reason
from tokenloom.internal.requests import (
    Prompt,
    chat_start,
    completion_start,
    tokenize_request,
)
from tokenloom.internal.rpc.callers import reply_is_streamed, reply_is_whole
from tokenloom.internal.rpc.failures import invalid
from tokenloom.v1.model_pb2 import TokenizeRequest, TokenizeResponse
from tokenloom_gateway.dialects.common.choices import Choices, Starts
from tokenloom_gateway.dialects.common.dialect import Reply, RouteContext
from tokenloom_gateway.dialects.common.images.loading import LoadedImages, Turns, load_images
from tokenloom_gateway.dialects.common.moves import telling_moves
from tokenloom_gateway.dialects.common.old_workers import without_refused_hints
from tokenloom_gateway.dialects.common.requests import bodies
from tokenloom_gateway.dialects.common.requests.field_names import naming_fields, renamed
from tokenloom_gateway.dialects.common.requests.fields import SamplingBody, present
from tokenloom_gateway.dialects.common.requests.unknown import attributes_of
from tokenloom_gateway.dialects.common.resuming import resumption_of, skip_delivered, with_ids
from tokenloom_gateway.dialects.common.sse import PING_BETWEEN_IDS, EventStream
from tokenloom_gateway.keys.mesh import KeyedMesh
from tokenloom_gateway.limits.json_output import json_response
from tokenloom_gateway.request_state import state_of

# Each choice is a generation with its own copy of the input.
_FAN_OUT_BYTES = 32 * 2**20

Route = Callable[[Request], Awaitable[Response]]


async def start(
    request: Request,
    mesh: Source,
    body: SamplingBody,
    starts_with: Callable[[ChatOptions], Starts],
    n: int = 1,
    images: LoadedImages | None = None,
) -> Choices:
    """`starts_with` makes the Starts from the body's options."""

    def build() -> Starts:
        options = body.options() | present(request_id=state_of(request).request_id)
        with naming_fields(names):
            return starts_with(options)

    images = images or LoadedImages([])
    await check_fan_out(request, n, "n", images.size_bytes)
    names = body.field_names()
    starts = await bodies.build(request, build, images.size_bytes)
    spelt = _as_spelt(request, body, names) | images.names
    return await begin(request, mesh, starts, n, body.stream, spelt, body.implied_hints())


async def start_chat(
    request: Request, mesh: Source, body: SamplingBody, turns: Callable[[], Turns], n: int = 1
) -> Choices:
    """A string in place of turns is a finished prompt."""

    def starts_with(options: ChatOptions) -> Starts:
        if isinstance(messages := images.put_into(turns()), str):
            return Starts([completion_start(messages, options)])
        return Starts([chat_start(messages, options)])

    images = await load_images(request, body)
    return await start(request, mesh, body, starts_with, n, images)


def _as_spelt(request: Request, body: SamplingBody, names: Mapping[str, str]) -> dict[str, str]:
    """`names`, with the alias that the caller chose for each field that has several."""
    given = state_of(request).given_fields
    aliases = {
        attribute: name
        for name, attribute in attributes_of(type(body)).items()
        if name in given and attribute not in given
    }
    return aliases | {ours: aliases.get(theirs, theirs) for ours, theirs in names.items()}


async def begin(
    request: Request,
    mesh: Source,
    starts: Starts,
    n: int,
    stream: bool,
    names: Mapping[str, str],
    implied: Collection[str] = (),
) -> Choices:
    """Has the choices accepted, and notes the hints that their workers ignore."""

    def note(field: str) -> None:
        state_of(request).ignored.add(renamed(field, names))

    reply_is_streamed.set(stream)
    reply_is_whole.set(not stream)
    # The store keeps a background response's images, so its readers fetch nothing.
    fetched = state_of(request).fetched_digest if isinstance(mesh, KeyedMesh) else ""
    resumption = await resumption_of(request, stream, fetched)
    if resumption and resumption.delivered and isinstance(mesh, KeyedMesh):
        await mesh.await_alias(starts.shared.spec.model or starts.inputs[0].spec.model)
    ask = partial(Choices.start, mesh, starts, n, stream, resumption)
    with naming_fields(names):
        choices = await without_refused_hints(ask, [s.spec.chat for s in starts.inputs], note)
    for field in dict.fromkeys(f for g in choices.generations for f in g.accepted.ignored):
        if field not in implied:
            note(field)
    return choices


def completion_starts(prompts: Sequence[Prompt], n: int, options: Options) -> Starts:
    if len(prompts) == 1:
        return Starts([completion_start(prompts[0], options)])
    shared = completion_start("", options)
    shared.spec.ClearField("prompt")
    if shared.ByteSize() * len(prompts) * n > _FAN_OUT_BYTES:
        problem = (
            f"count times n times the other fields' size may be at most {_FAN_OUT_BYTES} bytes"
        )
        raise invalid("prompt", problem)
    return Starts([completion_start(prompt, {}) for prompt in prompts], shared)


async def tokens_of(
    request: Request,
    mesh: Mesh,
    text: Callable[[], Turns],
    options: Callable[[], ChatOptions],
    with_spans: bool = False,
    body: SamplingBody | None = None,
) -> TokenizeResponse:
    """Builds the request off the event loop, if the body is large. `body` has its images."""

    def build() -> tuple[TokenizeRequest, float | None]:
        messages, given = images.put_into(text()), options()
        return tokenize_request(messages, given), given.get("timeout")

    images = await load_images(request, body)
    wanted, timeout = await bodies.build(request, build, images.size_bytes)
    wanted.with_spans = with_spans
    ask = partial(mesh.awaiting, mesh.tokenize, wanted, timeout)
    with naming_fields(images.names):
        return await without_refused_hints(ask, [wanted.chat], state_of(request).ignored.add)


def tried_again_if_broken(route: Route) -> Route:
    """An error that leaves a route has sent nothing, so an unstreamed answer can begin again."""

    @wraps(route)
    async def answer(request: Request) -> Response:
        try:
            return await route(request)
        except TokenloomError as broken:
            if broken.reason != Reason.STREAM_BROKEN:
                raise
            try:
                return await route(request)
            except TokenloomError:
                raise broken from None  # it names the cause

    return answer


async def check_fan_out(request: Request, count: int, field: str, image_bytes: int = 0) -> None:
    """Images that were fetched, or that are in a stored history, are not in the body."""
    if max(len(await request.body()), image_bytes) * count > _FAN_OUT_BYTES:
        raise invalid(field, f"times the body's size may be at most {_FAN_OUT_BYTES} bytes")


async def respond(
    request: Request, context: RouteContext, body: SamplingBody, reply: Reply
) -> Response:
    choices = reply.choices
    if body.stream:
        for adapt in context.stream_adapters:
            reply = adapt(reply, await request.body(), state_of(request).given_fields)
        events = reply.events()
        if not getattr(reply, "tells_moves", False):
            events = telling_moves(events, choices.generations[0])
        return await event_stream(events, choices, choices.headers, context.ping_seconds)
    with naming_fields(body.field_names()):  # an upstream can refuse after it has accepted
        return await json_response(await reply.whole(), choices.headers)


async def event_stream(
    events: AsyncGenerator[bytes], choices: Choices, headers: Mapping[str, str], ping_seconds: float
) -> EventStream:
    """`events` must read `choices`. Those of a resumable stream must depend on nothing else."""
    if not choices.resumption:
        return EventStream(events, headers, ping_seconds, on_close=choices.cancel)
    try:
        await skip_delivered(events, choices.resumption)
    except BaseException:
        choices.cancel()
        await events.aclose()
        raise
    events = with_ids(events, choices.resumption)
    return EventStream(events, headers, ping_seconds, choices.cancel, ping=PING_BETWEEN_IDS)
