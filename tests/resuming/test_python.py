"""A generation of tokenloom.Client goes on in another client."""

import asyncio
import itertools

import pytest

from harness.tools import BUSY_ANSWER, TOOLS, saying
from tests.keys.teams import secret
from tokenloom import AsyncClient, TokenloomError

OPTIONS = {"model": "stub", "max_tokens": 30, "ignore_eos": True, "logprobs": 1}


def reason_of(client, prompt, **options):
    with pytest.raises(TokenloomError) as refusal:
        client.complete(prompt, **options)
    return refusal.value.reason


@pytest.mark.parametrize("straight", [True, False])
def test_each_delta_is_read_once_and_the_result_is_whole(site, straight):
    clients = itertools.cycle([site.python] if straight else site.through)
    options, deltas = OPTIONS | {"prompt_logprobs": True}, []
    with next(clients).complete("#" * 100, resumable=True, **options) as generation:
        first_id = generation.last_event_id
    while not (deltas and deltas[-1].last):
        last_id = generation.last_event_id
        with next(clients).complete("#" * 100, last_event_id=last_id, **options) as generation:
            deltas.append(next(generation))
    ended = next(clients).complete("#" * 100, last_event_id=generation.last_event_id, **options)
    seed = generation.accepted.parameters.seed
    plain = site.python.complete("#" * 100, seed=seed, **options).result()

    assert list(ended) == []
    assert list(next(clients).complete("#" * 100, last_event_id=first_id, **options)) == deltas
    assert [id_ for delta in deltas for id_ in delta.token_ids] == plain.token_ids
    assert [s for delta in deltas for s in delta.prompt_logprobs] == plain.prompt_logprobs
    assert (ended.result().text, ended.result().logprobs) == (plain.text, plain.logprobs)


def test_the_async_client_goes_on_from_the_blocking_one(site):
    async def rest():
        async with AsyncClient(site.gateways[1].grpc_address, token=secret("red")) as client:
            resumed = await client.chat(messages, last_event_id=first.last_event_id, **options)
            return [delta async for delta in resumed], await resumed.result()

    messages, options = saying(BUSY_ANSWER), {"model": "stub", "tools": TOOLS}
    with site.through[0].chat(messages, resumable=True, **options) as first:
        had = list(itertools.islice(first, 70))
    deltas, result = asyncio.run(rest())

    assert [delta.token_ids[0] for delta in had + deltas] == result.token_ids
    assert (result.text, len(result.tool_calls)) == ("One moment.", 2)


def test_refusals(site):
    client = site.through[0]
    generation = client.complete("Hi", resumable=True, **OPTIONS)
    options = OPTIONS | {"last_event_id": generation.last_event_id}
    blue = site.cluster.client(site.gateways[0].grpc_address, token=secret("blue"))

    assert reason_of(client, "Ho", **options) == "request_changed"
    assert reason_of(blue, "Hi", **options) == "caller_changed"
    assert reason_of(client, "Hi", **options | {"last_event_id": 7}) == "invalid_event_id"
    assert client.complete("Hi", **OPTIONS).last_event_id is None
    with pytest.raises(TokenloomError, match="update is not supported with resumable"):
        generation.update(temperature=0)
