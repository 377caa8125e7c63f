"""The chat in Chromium, against a mesh that stays whole."""

import re

import pytest
from playwright.sync_api import expect

from harness.cluster import eventually, idle
from harness.stub_worker import script
from tests.support.page import (
    CODE,
    LONG,
    MARKUP,
    RICH,
    ask,
    box,
    button,
    contents,
    finished,
    on_screen,
    reload,
    sent_by,
    style_of,
    visit,
)


@pytest.fixture
def page(page, mesh):
    visit(page, mesh.gateway.url)
    return page


def test_markdown_becomes_nodes_and_never_markup(page):
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    ask(page, script(RICH))
    answer = finished(page).locator(".answer")

    expect(answer.get_by_role("heading")).to_have_text("Plan")
    expect(answer.locator("p").first).to_contain_text(f"Some bold, a < b & a link. {MARKUP}")
    assert answer.locator("a").evaluate_all("links => links.map((link) => link.href)") == [
        "https://example.com/a",
        "https://example.com/cat.png",
    ]
    expect(page.locator(".exchange :is(img, b)")).to_have_count(0)
    expect(answer.locator("ol[start='3'] > li > ul > li")).to_have_text("nested")
    assert style_of(answer.get_by_role("cell", name="1"), "text-align") == "right"
    expect(answer.locator("[data-kind=kwd]")).to_have_text(["def", "return"])
    expect(page.locator("#announcement")).to_contain_text("Done.")

    def copied(name):
        button(page, name).click()
        expect(button(page, name)).to_have_attribute("data-result", "Copied")
        return page.evaluate("clipboard.readText()")

    page.evaluate("window.clipboard = navigator.clipboard")
    assert copied("Copy answer") == RICH
    page.evaluate("delete Navigator.prototype.clipboard")  # as on plain http
    assert copied("Copy code") == CODE


def test_settings_and_turns_reach_the_model_and_outlive_a_reload(page, mesh):
    fields = {"temperature": 1.3, "top_p": 0.9, "top_k": 40, "min_p": 0.01, "max_tokens": 20}
    fields |= {"repetition_penalty": 1.1, "seed": 2**64 - 1}
    messages = [{"role": "system", "content": "Be brief."}]
    button(page, "Settings").click()
    page.get_by_label("System prompt").fill("Be brief.")
    for name, value in fields.items():
        page.locator(f"[name={name}]").fill(str(value))

    for question in ("    indented()\n", "And then?"):
        messages.append({"role": "user", "content": question})
        box(page).fill(question)
        if len(messages) > 2:
            reload(page)
            expect(box(page)).to_have_value(question)
        body = sent_by(page, button(page, "Send").click)
        reply = mesh.gateway.post("/v1/chat/completions", fields | {"messages": messages}).json()

        assert body.items() >= (fields | {"messages": messages}).items()
        expect(finished(page).locator(".outcome")).to_contain_text("reached the token limit")
        messages.append({"role": "assistant", "content": reply["choices"][0]["message"]["content"]})


def test_what_is_on_screen_is_what_is_sent(page, mesh):
    ask(page, script("Half of it", fault="nan", after=4))
    expect(finished(page).get_by_role("alert")).to_contain_text("non_finite_logits")

    box(page).fill(script(LONG, 0.2))
    button(page, "Send").dblclick()
    expect(page.locator(".answer").last).to_contain_text("we")
    page.keyboard.press("Escape")
    expect(finished(page).locator(".outcome")).to_have_text("Stopped")
    eventually(lambda: idle(mesh.client))

    page.route("**/chat/completions", lambda route: None)  # it never gets an answer
    ask(page, "Stopped at once")
    for key in ("Tab", "Enter"):
        page.keyboard.press(key)
    expect(box(page)).to_have_value("Stopped at once")
    page.unroute_all()

    shown = on_screen(page)
    assert len(shown) == 4 and shown[1] == "Half"
    sent = contents(ask(page, script("Hi")))
    assert [text.strip() for text in sent[:-1]] == shown


def test_a_refused_message_returns_to_the_box(page):
    button(page, "Settings").click()
    page.get_by_label("Top p").fill("1.5")
    expect(page.get_by_label("Top p")).to_have_accessible_description(re.compile("from 0 to 1"))
    box(page).fill("Hi")
    page.keyboard.press("Enter")
    expect(page.get_by_label("Top p")).to_be_focused()
    page.get_by_label("Top p").fill("")

    page.route("**/chat/completions", lambda route: route.fulfill(status=502, body=MARKUP))
    ask(page, "Hi")

    expect(page.locator("#refusal")).to_contain_text(f"HTTP 502 {MARKUP}")
    expect(box(page)).to_have_value("Hi")
    assert on_screen(page) == []


def test_it_fits_a_phone_and_follows_dark_mode(page):
    page.set_viewport_size({"width": 320, "height": 640})
    wide = "x" * 100
    ask(page, script(f"<think>\nHm.\n</think>\n\n{wide}\n```\n{wide}\n```\n|{wide}|\n|-|"))
    expect(finished(page).locator(".reasoning .markdown")).to_have_text("Hm.")
    expect(page.locator(".answer")).not_to_contain_text("Hm.")
    button(page, "Settings").click()

    expect(page.locator(".outcome")).to_be_in_viewport()  # the end is kept in view
    expect(button(page, "Send")).to_be_in_viewport(ratio=1)
    for part in ("html", "#transcript", "#settings"):
        assert page.locator(part).evaluate("part => part.scrollWidth <= part.clientWidth"), part
    button(page, "Workers").click()
    expect(page.locator(".worker")).to_be_in_viewport(ratio=1)

    def brightness(name):
        return sum(map(int, re.findall(r"\d+", style_of(page.locator("body"), name))))

    assert brightness("color") < brightness("background-color")
    page.emulate_media(color_scheme="dark")
    assert brightness("color") > brightness("background-color")


@pytest.mark.slow
def test_edit_and_retry_replace_what_follows_unless_they_are_refused(page):
    for word in ("one", "two"):
        ask(page, script(word))
        finished(page)
    asked = [script("one"), "one", script("two")]
    assert contents(sent_by(page, button(page, "Retry").click)) == asked
    finished(page)

    button(page, "Edit").first.click()
    editor = page.get_by_label("Edited question").first
    editor.fill("x" * 5000)
    page.keyboard.press("Enter")
    expect(page.locator("#refusal")).to_contain_text("context_length_exceeded")
    expect(editor).to_have_value("x" * 5000)
    assert on_screen(page) == [*asked, "two"]

    editor.fill(script("three"))
    assert contents(sent_by(page, button(page, "Send again").click)) == [script("three")]
    finished(page)
    assert on_screen(page) == [script("three"), "three"]


@pytest.mark.slow
def test_a_full_conversation_goes_on_without_its_oldest_messages(page):
    questions = ["x" * 1500 + script(word) for word in ("one", "two", "three")]
    for question in questions[:2]:
        ask(page, question)
        finished(page)
    ask(page, questions[2])

    body = sent_by(page, button(page, "Leave out older messages and send").click)

    expect(finished(page).locator(".answer")).to_have_text("three")
    assert contents(body) == [questions[1], "two", questions[2]] == on_screen(page)[:-1]
    expect(page.locator(".left-out + #boundary")).to_be_visible()
    ask(page, script(LONG[:100], 0.5))
    expect(page.locator(".answer").last).to_contain_text("we")
    expect(button(page, "Include them")).to_be_hidden()  # or the stream could not be resumed
    page.keyboard.press("Escape")
    button(page, "Include them").click()
    assert len(on_screen(page)) == 8


@pytest.mark.slow
def test_two_tabs_never_overwrite_each_others_chat(page, mesh):
    ask(page, script("shared"))
    finished(page)
    visit(other := page.context.new_page(), mesh.gateway.url)
    assert on_screen(other) == []
    button(other, "Chats").click()
    other.get_by_role("button", name=re.compile("^<<")).click()

    for tab, word in ((page, "left"), (other, "right")):
        ask(tab, script(word))
        expect(finished(tab).locator(".answer")).to_have_text(word)
    for tab, word in ((page, "left"), (other, "right")):
        reload(tab)
        expect(tab.locator(".answer")).to_have_text(["shared", word])

    button(page, "Chats").click()
    page.locator("#chat-list li:has([aria-current=true])").get_by_text("Delete").click()
    reload(page)
    expect(box(page)).to_be_focused()
    button(page, "Chats").click()
    expect(page.locator("#chat-list li")).to_have_count(1)


@pytest.mark.slow
def test_the_enter_that_ends_a_composition_sends_nothing(page):
    box(page).fill("Hi")
    for as_in_chrome_or_safari in ({"isComposing": True}, {"keyCode": 229}):
        box(page).dispatch_event("keydown", {"key": "Enter"} | as_in_chrome_or_safari)
        assert (box(page).input_value(), on_screen(page)) == ("Hi", [])
    box(page).dispatch_event("keydown", {"key": "Enter"})
    finished(page)


@pytest.mark.slow
def test_the_chat_works_unsaved_in_a_browser_that_stores_nothing(page):
    page.add_init_script("indexedDB.open = () => { throw new Error('no room'); }")
    page.reload()
    expect(box(page)).to_be_focused()
    ask(page, script("Hello"))

    expect(finished(page).locator(".answer")).to_have_text("Hello")
    expect(page.locator("#unsaved")).to_contain_text("not saving the chat: no room")


SHOW = """async (source) => {
  const { GrowingMarkdown } = await import("./ui/markdown/growing.js");
  const root = document.body.appendChild(document.createElement("div"));
  new GrowingMarkdown(root).show(source, [{ worker: "w", start: 0 }], true);
  return root;
}"""


@pytest.mark.slow
def test_degenerate_markdown_is_shown_with_bounded_work(page):
    def shown(source, selector):
        texts = "(root, found) => [...root.querySelectorAll(found)].map((n) => n.textContent)"
        return page.evaluate_handle(SHOW, source).evaluate(texts, selector)

    assert shown("*" * 20_000 + "a" + "*" * 20_000, "strong") == ["a"] * 100

    html = "<script></script><script>let a</script><video" + "\n        muted" * 40
    assert shown(f"```html\n{html}", "code, [data-kind=kwd]") == [html, "let"]

    code = "\n".join(["pass # " + "x" * 92] * 400)
    assert shown(f"```py\n{code}", "code, [data-kind=kwd]") == [code, *["pass"] * 200]


GROW = """async ([source, step]) => {
  const { GrowingMarkdown } = await import("./ui/markdown/growing.js");
  const { default: MarkdownIt } = await import("./ui/vendor/markdown-it/markdown-it.esm.min.mjs");
  const writers = [{ worker: "w", start: 0 }];
  const [grown, whole] = [0, 1].map(() => document.body.appendChild(document.createElement("div")));
  new GrowingMarkdown(whole).show(source, writers, true);

  const { parse } = MarkdownIt.prototype;
  let parsed = 0;
  MarkdownIt.prototype.parse = function (text, env) {
    parsed += text.length;
    return parse.call(this, text, env);
  };
  const view = new GrowingMarkdown(grown);
  let selected;
  for (let end = step; end < source.length; end += step) {
    view.show(source.slice(0, end), writers, false);
    if (!selected && end > 100) {
      const text = grown.querySelector(".part").firstChild;
      getSelection().setBaseAndExtent(text, 0, text, 3);
      selected = text.data.slice(0, 3);
    }
  }
  view.show(source, writers, true);
  MarkdownIt.prototype.parse = parse;
  const result = { parsed, same: grown.isEqualNode(whole), kept: `${getSelection()}` === selected };
  [grown, whole].forEach((node) => node.remove());
  return result;
}"""


@pytest.mark.slow
def test_an_answer_grows_into_what_it_would_be_whole(page):
    changing = "a\n\n1. b\n\n2. c\n\nd\n#e\n\nf\n===\ng\n|h|\n|-|x\n\n    i\n\n    j\n> k\nl\n***m"
    for source in (f"{RICH}\n\n{changing}", f"{RICH}\n\n{changing}".replace("\n", "\r\n")):
        assert page.evaluate(GROW, [source, 1]).items() >= {"same": True, "kept": True}.items()


@pytest.mark.slow
def test_a_long_answer_takes_linear_work_and_keeps_the_selection(page):
    line = "import some.rather.long.name.of.a.module\n"
    for head, unit in (("", f"{line}\n"), ("", f"- {line}"), ("```py\n", line), ("", "word " * 8)):
        short, long = (page.evaluate(GROW, [head + unit * count, 40]) for count in (200, 800))

        assert long["parsed"] < 6 * short["parsed"], unit  # it would be 16 times, if quadratic
        assert long["same"] and long["kept"], unit
