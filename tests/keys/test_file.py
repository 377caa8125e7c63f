"""Keys files as people save them."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenloom_gateway.keys.file import parse
from tokenloom_gateway.keys.key import digest_of
from tokenloom_service.document import DocumentError

SECRET = "hunter2"
PLAIN = f"""\
keys:
  - name: équipe
    key: {SECRET}
    models: [a, b]
    max_concurrent: 4
    tokens_per_minute: 20000
    min_priority: -1
"""
ENTRY = f"keys:\n  - name: a\n    key: {SECRET}\n"


def test_every_field_is_read():
    key = parse(PLAIN.encode())[digest_of(SECRET)]

    assert (key.name, key.models, key.min_priority) == ("équipe", ("a", "b"), -1)
    assert (key.max_concurrent, key.tokens_per_minute) == (4, 20000)


@pytest.mark.parametrize(
    "data",
    [
        PLAIN.encode("utf-8-sig"),
        PLAIN.replace("\n", "\r\n").encode("utf-16"),
        f"---\n# ours\n{PLAIN}\n\n".encode(),
        PLAIN.replace("[a, b]", "b, a").replace("20000", "20_000").replace("4", "'4'").encode(),
        PLAIN.replace(SECRET, f"|\n      {SECRET}").encode(),
    ],
)
def test_other_spellings_load_alike(data):
    assert parse(data) == parse(PLAIN.encode())


@pytest.mark.parametrize("text", ["0123", "1e3", "no", "2026-01-02", "12:30", "0x1f", "=", "a#b"])
def test_a_key_or_name_stays_text(text):
    keys = parse(f"keys:\n- name: a\n  key: {text}\n- name: {text}0\n  key: k".encode())

    assert [keys[digest_of(key)].name for key in (text, "k")] == ["a", f"{text}0"]


def test_two_keys_share_a_name_and_its_limits():
    text = "keys:\n- &a {name: a, key: old, max_concurrent: 2}\n- {<<: *a, key: new}"
    keys = parse(text.encode())

    assert keys[digest_of("old")] == keys[digest_of("new")]
    assert keys[digest_of("new")].max_concurrent == 2


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        ("# nothing\n", 1, "empty"),
        ("keys:\n", 1, "keys: []"),
        (SECRET, 1, "must hold `keys:`"),
        (f"keys:\n  - {SECRET}\n", 2, "must hold `keys:`"),
        (f"keys:\n  name: a\n  key: {SECRET}\n", 1, "must hold `keys:`"),
        (f"keys:\n  - name: a\n\tkey: {SECRET}\n", 3, "tab"),
        (f"keys:\n  - name: a\n    key:{SECRET}\n    models: a\n", 3, "a colon and a space"),
        (f"keys:\n  - name: a\n      key: {SECRET}\n", 3, "indentation"),
        (f"keys:\n  - name: a\n    key: '{SECRET}\n    models: a\n", 3, "quote is not closed"),
        *(
            (f"keys:\n  - name: a\n    key: {symbol}{SECRET}\n", 3, "in quotes")
            for symbol in ("*", "&", "!", "#", "@", "%", "!!int ", "|")
        ),
        (f"keys:\n  - name: a\n    key: ${{{SECRET}}}\n", 3, "not expanded"),
        (f"keys:\n  - name: a\n    key: “{SECRET}”\n", 3, "ASCII"),
        ("keys:\n  - name: a\n    key: ''\n", 3, "blank"),
        (f"keys:\n  - key: {SECRET}\n", 2, "has no name"),
        (f"keys:\n  - name: a\n    {SECRET}: key\n", 3, "unknown field"),
        (f"keys:\n  - name: {SECRET}\n    key: {SECRET}\n", 2, "must not be a key"),
        (f'keys:\n  - name: "a\\nb"\n    key: {SECRET}\n', 2, "printable"),
        (f"{ENTRY}    max_concurent: 2\n", 4, "did you mean max_concurrent"),
        (f"{ENTRY}    name: b\n", 4, "repeats the one on line 2"),
        (f"{ENTRY}keys: []\n", 4, "repeats the one on line 1"),
        (f"{ENTRY}    models: []\n", 4, "leave the field out"),
        (f"{ENTRY}    models: [a\n", 4, "bracket"),
        (f"{ENTRY}    max_concurrent: 0\n", 4, "at least 1"),
        (f"{ENTRY}    tokens_per_minute:\n", 4, "leave the field out"),
        (f"{ENTRY}    tokens_per_minute: 10,000\n", 4, "whole number"),
        (f"{ENTRY}  - name: b\n    key: {SECRET}\n", 5, "key is also on line 3"),
        (f"{ENTRY}  - name: a\n    key: k\n    models: m\n", 4, "name is also on line 2"),
        (f"{ENTRY}---\n{ENTRY}", 4, "one YAML document"),
        (f"{ENTRY}  # \udce9quipe\n", 4, "UTF-8"),
    ],
)
def test_a_mistake_gets_its_line_and_cause_but_never_the_key(text, line, cause):
    with pytest.raises(DocumentError) as refusal:
        parse(text.encode(errors="surrogateescape"))

    assert str(refusal.value).startswith(f"line {line}: ")
    assert cause in str(refusal.value) and SECRET not in str(refusal.value)


@given(
    st.integers(0, len(PLAIN)), st.integers(0, 9), st.text("\t\n :-[]{}*&!<\"'\\|?~U0", max_size=4)
)
def test_no_slip_crashes_or_quotes_the_key(at, cut, typed):
    try:
        keys = parse((PLAIN[:at] + typed + PLAIN[at + cut :]).encode())
    except DocumentError as error:
        assert SECRET[1:-1] not in str(error)
    else:
        assert digest_of("") not in keys
