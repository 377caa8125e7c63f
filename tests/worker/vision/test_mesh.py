"""Images through real workers, as the Python client sends them."""

import base64
import threading
from itertools import islice
from types import SimpleNamespace

import pytest

from harness.cluster import TOKENLOOM, Cluster, eventually
from harness.models.vision import picture, save_vision_checkpoint
from tokenloom import TokenloomError

pytestmark = pytest.mark.slow

WORKER = [*TOKENLOOM, "worker"]
GREEDY = {"temperature": 0, "max_tokens": 8, "ignore_eos": True}


def turn(*parts, role="user", **fields):
    def part(given):
        if isinstance(given, str):
            return {"type": "text", "text": given}
        url = f"data:image/png;base64,{base64.b64encode(given).decode()}"
        return {"type": "image_url", "image_url": {"url": url}}

    return {"role": role, "content": list(map(part, parts)), **fields}


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    """Two replicas with different numbers of threads. `client` knows only of the first."""
    folder = tmp_path_factory.mktemp("seeing")
    save_vision_checkpoint(folder, "qwen3_vl")
    with Cluster() as cluster:
        options = folder, "--max-images", 3, "--threads"
        own, shared = cluster.registry().address, cluster.registry().address
        workers = [
            cluster.worker(*options, 1, command=WORKER),
            cluster.worker(*options, 2, "--registry", shared, command=WORKER),
        ]
        for worker, registry in zip(workers, (own, shared), strict=True):
            worker.logged(f"registered with {registry}")
        yield SimpleNamespace(
            cluster=cluster,
            workers=workers,
            client=cluster.client(own),
            encodings=lambda: workers[0].log.count("encoded an image"),
        )


def test_an_image_is_encoded_and_read_once_for_each_salt(seeing):
    def ask(*parts, **options):
        return seeing.client.chat([turn(*parts)], **GREEDY, **options).result()

    before, image = seeing.encodings(), picture(10, 96, 64)
    first, second = ask(image, "What is it?"), ask(image, "And where?")
    assert first.usage.prompt_tokens == len(seeing.client.tokenize([turn(image, "What is it?")]))
    assert (first.usage.cached_tokens, seeing.encodings() - before) == (0, 1)
    assert second.usage.cached_tokens >= 96
    ask("With other text first: ", image)
    assert seeing.encodings() - before == 1

    assert ask(picture(11, 96, 64), "What is it?").usage.cached_tokens == 0
    salted = ask(image, "What is it?", cache_salt="mine")
    assert (salted.usage.cached_tokens, seeing.encodings() - before) == (0, 3)
    assert salted.token_ids == first.token_ids


def test_requests_at_once_share_an_encoding(seeing):
    before, chat = seeing.encodings(), [turn(picture(12), "What?")]
    threads = [
        threading.Thread(target=lambda: seeing.client.chat(chat, **GREEDY).result())
        for _ in range(4)
    ]
    for action in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            action(thread)
    assert seeing.encodings() - before == 1


def test_a_typed_placeholder_stays_text_and_a_tools_image_is_shown(seeing):
    client, pad = seeing.client, "<|image_pad|>"
    [pad_id] = client.tokenize(pad)[1:]
    assert client.tokenize([turn(pad, picture(), pad)]).count(pad_id) == 35

    call = {"id": "a", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    asked = [turn("Look"), {"role": "assistant", "content": "", "tool_calls": [call]}]
    chats = [[*asked, turn("It is ", picture(n), role="tool", tool_call_id="a")] for n in (1, 2)]
    assert f"is <|vision_start|>{pad * 35}<|vision_end|>" in client.detokenize(
        client.tokenize(chats[0])
    )
    one, other = (client.chat(chat, **GREEDY).result().token_ids for chat in chats)
    assert one != other


@pytest.mark.parametrize(
    ("parts", "options", "reason", "cause"),
    [
        ([picture(0, 192, 192)], {}, "context_length_exceeded", "with their images"),
        ([picture()] * 4, {}, "invalid_value", "--max-images"),
        ([picture(0, 1, 900)], {}, "invalid_image", "aspect ratio"),
        ([picture()[:200]], {}, "invalid_image", "cut short"),
        ([picture()], {"truncate_prompt_tokens": 20}, "unsupported_parameter", "cannot cut"),
        ([picture()], {"prompt_logprobs": True}, "unsupported_parameter", "not defined for images"),
    ],
    ids=["context", "count", "shape", "damaged", "truncation", "logprobs"],
)
def test_refusals_come_before_any_encoding(seeing, parts, options, reason, cause):
    before = seeing.encodings()
    with pytest.raises(TokenloomError, match=cause) as refusal:
        seeing.client.chat([turn(*parts)], **options)
    assert (refusal.value.reason, seeing.encodings()) == (reason, before)


def test_a_stream_with_images_fails_over_and_resumes_with_the_same_tokens(seeing):
    client = seeing.cluster.client()
    eventually(lambda: len(client.workers()) == 2)
    chat = [turn("Is ", picture(20), " like ", picture(21, 40, 64), "?")]
    options = {"seed": 1, "temperature": 1, "max_tokens": 380, "ignore_eos": True, "logprobs": 0}
    whole = seeing.client.chat(chat, **options).result()

    generation = client.chat(chat, resumable=True, **options)
    list(islice(generation, 5))
    last_event_id = generation.last_event_id
    next(w for w in seeing.workers if w.address == generation.accepted.worker_address).kill()
    moved = generation.result()
    assert generation.moves and not moved.inexact
    assert (moved.token_ids, moved.logprobs) == (whole.token_ids, whole.logprobs)
    rest = client.chat(chat, last_event_id=last_event_id, **options)
    assert [id_ for delta in rest for id_ in delta.token_ids] == whole.token_ids[5:]
