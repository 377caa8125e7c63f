"""What a user does on the page, in Playwright."""

from contextlib import contextmanager

from playwright.sync_api import expect

LONG = "weave " * 60  # the stub has a token for each character
MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"
RICH = f"""# Plan

Some **bold**, `a < b` &amp; [a link](https://example.com/a). {MARKUP}
[bad](javascript:alert(1)) ![a cat](https://example.com/cat.png)

3. three
   - nested
4. four

| Name | Size |
|---|--:|
| a | 1 |

```python
def f():
    return "<b>"  # note
```
Done."""
CODE = 'def f():\n    return "<b>"  # note'


@contextmanager
def watched_page(browser, **options):
    """Fails a test in which a script throws, or tries what the page's policy forbids."""
    faults = []
    with browser.new_context(**options) as context:
        context.on("weberror", lambda fault: faults.append(fault.error))
        context.on("console", lambda m: "Security Policy" in m.text and faults.append(m.text))
        yield context.new_page()
    assert faults == []


def visit(page, url):
    page.goto(url)
    expect(box(page)).to_be_focused()


def unlock(page, key):
    expect(page.get_by_label("API key")).to_be_focused()
    page.keyboard.type(f"{key}\n")


def box(page):
    return page.get_by_label("Message", exact=True)


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def ask(page, message):
    """Returns the request's body."""
    box(page).fill(message)
    return sent_by(page, lambda: page.keyboard.press("Enter"))


def sent_by(page, action):
    with page.expect_request("**/chat/completions") as request:
        action()
    return request.value.post_data_json


def finished(page):
    exchange = page.locator(".exchange").last
    expect(exchange).to_have_attribute("aria-busy", "false")
    return exchange


def on_screen(page):
    """The text of each question and answer that is not marked as left out."""
    return page.locator(".exchange:not(.left-out) :is(.question, .answer)").all_text_contents()


def contents(body):
    return [message["content"] for message in body["messages"]]


def reload(page):
    """Waits for the page's writes, which any later transaction follows. A person is slower."""
    for _ in ("the write under way", "the write of what changed meanwhile"):
        page.evaluate("async () => (await import('./ui/saved/database.js')).chatsOf('')")
    page.reload()


def style_of(locator, name):
    return locator.evaluate("(node, name) => getComputedStyle(node).getPropertyValue(name)", name)
