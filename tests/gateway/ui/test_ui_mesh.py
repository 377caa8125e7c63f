"""The page in Chromium, while workers, gateways, keys and models come and go."""

import base64
import io
import re

import pytest
from PIL import Image
from playwright.sync_api import expect

from harness.cluster import TOKENLOOM, Cluster, Gateway, free_port
from harness.models.hub import HOLD, running_hub
from harness.stub_worker import script
from tests.support.nginx import start_nginx
from tests.support.page import (
    LONG,
    MARKUP,
    ask,
    box,
    button,
    contents,
    finished,
    on_screen,
    reload,
    sent_by,
    style_of,
    unlock,
    visit,
)

pytestmark = pytest.mark.slow

KEYS = ["s3cret", "other"]


@pytest.fixture(scope="module")
def locked():
    """A gateway with keys, in front of a model whose name is markup."""
    with Cluster() as cluster:
        cluster.worker("--model", MARKUP)
        yield cluster.gateway("--api-keys", ",".join(KEYS))


def test_an_answer_outlives_its_worker_its_gateway_and_a_reload(page, cluster):
    victim, gateway = cluster.worker("--step-seconds", 0.1), cluster.gateway("--port", free_port())
    visit(page, gateway.url)
    assert page.url == f"{gateway.url}/ui"
    ask(page, script(f"- {LONG}end"))
    row = page.locator(".worker", has_text=victim.address)
    expect(row).to_contain_text("1 of 64 running")
    expect(row).to_contain_text(re.compile(r"Cache +[1-9]\S* of 66K tokens"))
    expect(row.get_by_role("img")).to_have_accessible_name(re.compile("At most [1-9]"))

    def await_more():
        expect(page.locator(".answer")).to_contain_text("weave")
        shown = page.locator(".answer").text_content()
        expect(page.locator(".answer")).to_have_text(re.compile(f"^{shown}.{{3}}"))

    gateway.kill()
    expect(page.locator(".outcome")).to_contain_text("Reconnecting")
    expect(page.locator("#problem")).to_contain_text("cannot be reached")
    cluster.gateway("--port", gateway.port)
    await_more()
    expect(page.locator("#problem")).to_be_hidden()
    reload(page)
    await_more()
    await_more()

    victim.kill()
    expect(page.locator(".outcome")).to_contain_text("Waiting for a replica")
    expect(row.locator(".badge")).to_have_text("gone")
    expect(page.get_by_label("Model", exact=True)).to_have_text("stub (not available)")
    written = page.locator(".part").text_content()
    heir = cluster.worker()

    parts = finished(page).locator("li .part")
    first, second = parts.all_text_contents()
    assert (first.strip(), first + second) == (written, f"{LONG}end")
    moved_at = len(f"- {first}")
    assert page.locator(".writer").all_text_contents() == [
        f"{victim.address} tokens 1\N{EN DASH}{moved_at}",
        f"{heir.address} tokens {moved_at + 1}\N{EN DASH}{len(f'- {LONG}end') + 1}",
    ]
    heirs_row = page.locator(".worker", has_text=heir.address)
    colours = [style_of(node, "--ink") for node in (*parts.all(), row, heirs_row)]
    assert colours[:2] == colours[2:]
    assert colours[0] != colours[1]


def test_chats_belong_to_their_key_and_are_forgotten_with_it(page, locked):
    page.goto(locked.url)
    unlock(page, "wrong")
    expect(page.locator("#key-problem")).to_contain_text("refused that key")
    unlock(page, KEYS[0])
    expect(page.locator(".model h2")).to_have_text(MARKUP)
    expect(box(page)).to_be_focused()
    ask(page, script("private"))
    finished(page)
    reload(page)
    expect(page.locator(".answer")).to_have_text("private")

    tabs = {key: page.context.new_page() for key in KEYS}
    for (key, tab), count in zip(tabs.items(), (1, 0), strict=True):
        tab.goto(locked.url)
        unlock(tab, key)
        expect(box(tab)).to_be_focused()
        button(tab, "Chats").click()
        expect(tab.get_by_role("dialog").get_by_role("listitem")).to_have_count(count)

    button(page, "Forget key").click()
    for tab in (page, tabs[KEYS[0]]):
        expect(tab.get_by_label("API key")).to_be_visible()
        expect(tab.locator("body")).not_to_contain_text(re.compile("<<|private|bold|Bearer"))
    expect(button(tabs[KEYS[1]], "Forget key")).to_be_visible()
    unlock(page, KEYS[0])
    expect(box(page)).to_be_focused()
    button(page, "Chats").click()
    expect(page.get_by_role("dialog")).to_be_visible()
    expect(page.locator(".exchange, #chat-list li")).to_have_count(0)


def test_a_locked_page_notices_a_gateway_that_wants_no_key(page, mesh, cluster):
    cluster.registries.append(mesh.registry)
    gateway = cluster.gateway("--port", free_port(), "--api-keys", KEYS[0])
    page.goto(gateway.url)
    expect(page.locator("#connection")).to_have_text("Locked")

    gateway.kill()
    cluster.gateway("--port", gateway.port)

    expect(box(page)).to_be_focused()


def test_it_works_behind_a_path_prefix_and_loads_nothing_else(page, locked, cluster, tmp_path):
    location = f"location /llm/ {{ proxy_pass {locked.url}/; proxy_set_header Host $http_host; }}"
    port = start_nginx(cluster, tmp_path, location)
    prefix, urls = f"http://127.0.0.1:{port}/llm/", []
    page.on("request", lambda request: urls.append(request.url))

    page.goto(prefix)
    unlock(page, KEYS[0])
    expect(box(page)).to_be_focused()
    ask(page, script("Hello ![a](http://127.0.0.1:1/a.png)"))

    expect(finished(page).locator(".answer")).to_have_text("Hello a")
    assert [url for url in urls if not url.startswith(prefix)] == []


def listing(page, **capabilities):
    """Has /v1/models list these models. The stub worker can do almost everything."""
    data = [{"id": name, "root": name, "capabilities": able} for name, able in capabilities.items()]
    page.route("**/v1/models", lambda route: route.fulfill(json={"data": data}))


def test_only_models_that_may_chat_are_offered(page, mesh):
    listing(page, encoder=["embed"], talker=["chat"], idle=[])
    visit(page, mesh.gateway.url)

    expect(page.get_by_role("option")).to_have_text(["talker", "idle"])
    expect(button(page, "Add images")).to_be_hidden()


HAND_OVER = """(node, [type, bytes]) => {
  const data = new DataTransfer();
  data.items.add(new File([new Uint8Array(bytes)], "a.png", { type: "image/png" }));
  node.dispatchEvent(type === "drop"
    ? new DragEvent(type, { dataTransfer: data, bubbles: true })
    : new ClipboardEvent(type, { clipboardData: data }));
}"""


def png(size):
    Image.new("RGB", size, "red").save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def test_images_are_picked_pasted_and_dropped_and_outlive_a_reload(page, mesh):
    listing(page, stub=["chat", "images"])
    visit(page, mesh.gateway.url)
    with page.expect_file_chooser() as chooser:
        button(page, "Add images").click()
    files = {"large.png": png((3072, 1024)), "broken.png": b"text"}
    chooser.value.set_files(
        [{"name": name, "mimeType": "image/png", "buffer": data} for name, data in files.items()]
    )
    expect(page.locator("#refusal")).to_contain_text("broken.png is not an image")
    for side, event in enumerate(("paste", "drop", "drop"), 1):
        box(page).evaluate(HAND_OVER, [event, list(png((side, side)))])
    button(page, "Remove image 4").click()
    reload(page)
    expect(page.locator("#attachments canvas")).to_have_count(3)

    *images, text = ask(page, "What are these?")["messages"][0]["content"]

    sent = [base64.b64decode(image["image_url"]["url"].partition(",")[2]) for image in images]
    assert Image.open(io.BytesIO(sent[0])).size == (1536, 512)
    assert sent[1:] == [png((1, 1)), png((2, 2))]
    assert text == {"type": "text", "text": "What are these?"}
    # The gateway has understood them, and the stub has no eyes.
    expect(page.locator("#refusal")).to_contain_text("takes only text")
    expect(page.locator("#attachments canvas")).to_have_count(3)


def test_a_chat_with_images_can_go_on_with_a_model_that_takes_none(page, mesh):
    listing(page, seeing=["chat", "images"], stub=["chat"])
    visit(page, mesh.gateway.url)
    events = 'id: 1\ndata: {"choices":[{"delta":{"content":"Red"}}]}\n\ndata: [DONE]\n\n'
    page.route("**/chat/completions", lambda route: route.fulfill(body=events), times=1)
    box(page).evaluate(HAND_OVER, ["paste", list(png((1, 1)))])
    ask(page, "Which colour?")
    finished(page)

    page.get_by_label("Model", exact=True).select_option("stub")
    ask(page, script("Hi"))
    expect(page.locator("#refusal")).to_contain_text("takes only text")
    body = sent_by(page, button(page, "Leave out messages up to the last image and send").click)

    expect(finished(page).locator(".answer")).to_have_text("Hi")
    assert contents(body) == [script("Hi")] == on_screen(page)[:-1]


def test_it_shows_a_first_download_under_serve(page, cluster, tiny_checkpoint, tmp_path):
    files = {path.name: path.read_bytes() for path in tiny_checkpoint.iterdir()}
    with running_hub({"tiny": files}, tmp_path / "cache") as hub:
        hub.faults = {"model.safetensors": HOLD}
        flags = ["--port", port := free_port(), "--grpc-port", 0, "--database", "none"]
        serve = cluster.start([*TOKENLOOM, "serve", "org/tiny", *flags], Gateway, env=hub.env)
        serve.logged(f"ready on .*{port}")
        visit(page, f"http://127.0.0.1:{port}")

        progress = re.compile(r"Loading org/tiny downloading org/tiny: \d+%")
        expect(page.locator("#loading")).to_contain_text(progress, timeout=100_000)
        expect(page.locator("#no-workers")).to_be_hidden()
        assert serve.get("/health").status_code == 503
        assert serve.get("/v1/models").json()["data"] == []
        refusal = serve.post("/v1/completions", {"model": "org/tiny", "prompt": "Hi"})
        assert refusal.json()["error"]["code"] == "no_workers"
        serve.kill()
