"""Images through every API, with the real clients. The tests look at what the engine was sent."""

import json
import os
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from io import BytesIO

import anthropic
import openai
import pytest
from PIL import Image

from harness import stored_mesh
from harness.cluster import ROOT, run
from harness.loads import batches
from tests.support import pictures
from tests.support.pictures import BLUE, RED, data_url, encoded, image_part, text_part, user
from tests.support.upstreams.scripted_upstream import Status
from tokenloom import TokenloomError
from tokenloom.internal.images import from_data_url

MIB = 2**20
CHAT = "/v1/chat/completions"
MIXED = [text_part("鲸?\nThis:"), image_part(RED), text_part("or"), image_part(BLUE)]
FROM_A_TOOL = [text_part("The tool's result has this image:"), image_part(RED)]


def block(data):
    source = {"type": "base64", "media_type": "image/png", "data": encoded(data)}
    return {"type": "image", "source": source}


def input_image(data):
    return {"type": "input_image", "image_url": data_url(data), "detail": "auto"}


def test_a_chat(site):
    mislabelled = image_part(data_url(RED, "image/jpeg"), detail="low")
    parts = [text_part("鲸?"), text_part("This:"), mislabelled, *MIXED[2:]]

    raw = site.openai.chat.completions.with_raw_response.create(model="sees", messages=user(*parts))

    assert raw.parse().choices[0].message.content == "Hello there"
    assert site.arrived() == user(*MIXED)
    assert raw.headers["x-tokenloom-ignored"] == "messages[].content[].image_url.detail"


@pytest.mark.parametrize("path", ["/api/v1/chat/completions", f"/models/sees{CHAT}"])
def test_fastchats_and_tgis_paths(site, path):
    reply = site.gateway.post(path, {"model": "sees", "messages": user(*MIXED), "n": 2})

    assert reply.status_code == 200 and "x-tokenloom-ignored" not in reply.headers
    assert [seen.body["messages"] for seen in site.engine.seen] == [user(*MIXED)] * 2


def test_messages_and_a_tools_result(site):
    use = {"type": "tool_use", "id": "a", "name": "Read", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [block(RED)]}
    by_url = {"type": "image", "source": {"type": "url", "url": site.web.offer("/b", BLUE)}}
    messages = [*user(by_url), {"role": "assistant", "content": [use]}]

    with site.anthropic.messages.stream(
        model="sees", max_tokens=9, messages=messages + user(result, text_part("So?"))
    ) as stream:
        assert stream.get_final_text() == "Hello there"

    first, _, tool, last = site.arrived()
    assert (first["content"], tool["content"]) == ([image_part(BLUE)], "")
    assert [last] == user(*FROM_A_TOOL, text_part("So?"))


@pytest.mark.parametrize("kind", ["function_call", "custom_tool_call"])
def test_a_tools_output_in_responses(site, kind):
    given = {"arguments": "{}"} if kind == "function_call" else {"input": ""}
    calls = [{"type": kind, "call_id": id_, "name": "view", **given} for id_ in "ab"]
    shown = [{"type": "input_text", "text": "Here"}, input_image(RED)]
    outputs = [
        {"type": f"{kind}_output", "call_id": "a", "output": shown},
        {"type": f"{kind}_output", "call_id": "b", "output": "None"},
    ]

    site.openai.responses.create(model="sees", input=calls + outputs, store=False)

    assert [turn["content"] for turn in site.arrived()[1:]] == ["Here", "None", FROM_A_TOOL]


@pytest.mark.slow
def test_more_requests_than_places_may_continue_one_response(site):
    create = partial(site.openai.responses.create, model="sees")
    first = create(input=user(input_image(RED)))

    with ThreadPoolExecutor(40) as pool:
        replies = pool.map(lambda _: create(input="And?", previous_response_id=first.id), range(40))

    assert {reply.output_text for reply in replies} == {"Hello there"}


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("size", [100, pytest.param(9 * MIB, marks=pytest.mark.slow)])
def test_a_stored_response_keeps_its_images(site, background, size):
    responses, photo = site.openai.responses, pictures.noise(size)

    first = responses.create(model="sees", input=user(input_image(photo)), background=background)
    assert stored_mesh.ended(site.openai, first.id).output_text == "Hello there"
    second = responses.create(model="sees", input="And?", previous_response_id=first.id)

    assert [turn["content"] for turn in site.arrived()] == [
        [image_part(photo)],
        "Hello there",
        "And?",
    ]
    listed = responses.input_items.list(second.id, order="asc").data[0].content[0]
    assert listed.model_dump(exclude_none=True) == input_image(photo)


@pytest.mark.slow
def test_a_batch(site):
    lines = [
        batches.line(name, CHAT, model="sees", messages=user(image_part(data)))
        for name, data in {"small": RED, "large": pictures.noise(7 * MIB)}.items()
    ]

    batch = batches.ended(site.openai, batches.create(site.openai, b"".join(lines), CHAT))

    assert site.arrived() == user(image_part(RED))
    assert (batch.request_counts.completed, batch.request_counts.failed) == (1, 1)
    assert "limit of 8388608 bytes" in site.openai.files.content(batch.error_file_id).text


def test_the_python_client(site, tmp_path):
    (path := tmp_path / "a.png").write_bytes(RED)

    for parts in (MIXED, ["鲸?", "This:", path, "or", BLUE]):
        assert site.client.chat(user(*parts), model="sees").result().text == "Hello there"
        assert site.arrived() == user(*MIXED)
    refused = {"fetches nothing": image_part(site.web.offer("/a", RED)), "No such": tmp_path / "b"}
    for words, part in refused.items():
        with pytest.raises(TokenloomError, match=words) as refusal:
            site.client.chat(user("Hi", part), model="sees")
        assert refusal.value.field == "messages[0].content[1]"
    assert not site.web.seen


def test_a_text_only_model_refuses_in_each_dialects_words(site):
    words = "is an image, and the model 'blind' takes only text"
    result = {"type": "tool_result", "tool_use_id": "a", "content": [text_part("x"), block(RED)]}
    asked = {"model": "blind", "system": "S", "messages": user(result)}

    with pytest.raises(openai.BadRequestError, match=words) as chat:
        site.openai.chat.completions.create(model="blind", messages=user(*MIXED), stream=True)
    with pytest.raises(openai.BadRequestError, match=words) as response:
        site.openai.responses.create(model="blind", instructions="S", input=user(input_image(RED)))
    for ask in (site.anthropic.messages.count_tokens, site.anthropic.messages.create):
        with pytest.raises(
            anthropic.BadRequestError, match=rf"\[0].content\[0].content\[1] {words}"
        ):
            ask(**asked, **({"max_tokens": 9} if ask.__name__ == "create" else {}))
    for path in ("/v1/tokenize", "/tokenize", "/chat_tokenize"):
        assert words in site.gateway.post(path, {"model": "blind", "messages": user(*MIXED)}).text

    assert (chat.value.param, chat.value.code) == (
        "messages[0].content[1]",
        "unsupported_parameter",
    )
    assert response.value.param == "input[0].content[0]"


@pytest.mark.parametrize(
    ("turn", "code", "words"),
    [
        (user(image_part(b"%PDF-1.7")), "invalid_image", "PDF"),
        (user(image_part("data:image/png;base64,!")), "invalid_image", "not valid base64"),
        (user(image_part("data:image/svg+xml,<svg/>")), "invalid_image", "in base64"),
        (user(image_part(encoded(RED))), "invalid_image", "neither a data URL"),
        (user(image_part(pictures.claiming(9000, 9000))), "image_too_large", "9000 x 9000"),
        (user(*[image_part(RED)] * 257), "invalid_value", "256 images"),
        (user({"type": "input_image", "file_id": "file-1"}), "invalid_value", "file_id"),
        ([{"role": "system", "content": [image_part(RED)]}], "invalid_value", "'system'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_image_is_refused_by_name(site, turn, code, words):
    with pytest.raises(openai.BadRequestError, match=words) as refusal:
        site.openai.chat.completions.create(model="sees", messages=turn)

    assert refusal.value.code == code and refusal.value.param.startswith("messages[0].content")
    assert not site.engine.seen


def test_no_message_or_log_quotes_an_image(site):
    site.engine.reply = lambda body: Status(400, {"error": f"bad input {json.dumps(body)}"})

    with pytest.raises(openai.BadRequestError, match="bad input") as refusal:
        site.openai.chat.completions.create(model="sees", messages=user(image_part(RED)))

    for text in (refusal.value.message, *(service.log for service in site.services)):
        assert encoded(RED)[:20] not in text


@pytest.mark.slow
def test_a_phones_photo_arrives_upright(site):
    (exif := Image.Exif())[274] = 6
    photo = pictures.saved(Image.new("RGB", (8064, 6048), "red"), "JPEG", exif=exif)
    photo += bytes(15 * MIB)  # as a motion photo has its video

    site.openai.chat.completions.create(model="sees", messages=user(image_part(photo)))

    url = site.arrived()[0]["content"][0]["image_url"]["url"]
    assert Image.open(BytesIO(from_data_url(url, ""))).size == (6048, 8064)


@pytest.mark.slow
def test_only_images_may_make_a_request_larger(site):
    def refusal(*parts):
        reply = site.gateway.post(CHAT, {"model": "sees", "messages": user(*parts)})
        return reply.status_code, reply.json()["error"]["message"].split()[-2]

    large = RED + bytes(13 * MIB)

    assert refusal(text_part("x" * 9 * MIB)) == (413, "8388608")
    assert refusal(text_part("x" * 9 * MIB), image_part(RED)) == (413, "8388608")
    assert refusal(image_part(large), image_part(large)) == (413, "33554432")
    with pytest.raises(TokenloomError, match="25165824 bytes of images"):
        site.client.chat(user(large, large), model="sees")


def test_the_examples_in_the_docs(site, tmp_path, monkeypatch, capsys):
    """They need a model that sees, which the other pages' examples are not run against."""
    (tmp_path / "cat.jpg").write_bytes(RED)
    monkeypatch.chdir(tmp_path)

    for example in re.findall(r"```py\n(.*?)```", (ROOT / "docs/images.md").read_text(), re.DOTALL):
        program = example.replace("localhost:50051", site.gateway.grpc_address)
        program = program.replace("localhost:8000", site.gateway.address)
        exec(program.replace("SmolVLM-256M-Instruct", "sees"), {})
        assert site.arrived() == user(image_part(RED), text_part("What is it?"))

    assert capsys.readouterr().out == "Hello there\n" * 2


def test_the_chat_command(site, tmp_path):
    (tmp_path / "my cat's.png").write_bytes(RED)
    (path := tmp_path / "b b.png").write_bytes(BLUE)
    typed = ["my cat's.png", r"~/my\ cat\'s.png ", f"'{path}' \"b b.png\"", path.as_uri()]
    lines = [*(f"/image {each}" for each in typed), "What?", "/save a", "/reset", "/load a", "And?"]

    options = {"cwd": tmp_path, "env": os.environ | {"HOME": str(tmp_path)}}
    done = run("chat", "sees", "--registry", site.registry, input="\r\n".join(lines), **options)

    shown = [*map(image_part, [RED, RED, BLUE, BLUE, BLUE]), text_part("What?")]
    assert done.stdout.splitlines() == ["Hello there"] * 2, done.stderr
    assert [turn["content"] for turn in site.arrived()] == [shown, "Hello there", "And?"]
    assert json.loads((tmp_path / "a.json").read_bytes())["version"] == 2
    assert "[image] What?" in done.stderr
