"""Whether a tokenizer that nobody named is used."""

import asyncio
import json
import sys
import threading
from contextlib import aclosing, closing
from datetime import datetime

import pytest

from harness.models import vocabulary
from tests.support.upstreams.scripted_id_engine import ScriptedIdEngine
from tokenloom_worker.runtimes.upstream.address import Address
from tokenloom_worker.runtimes.upstream.connection import Connection
from tokenloom_worker.runtimes.upstream.health import await_upstream
from tokenloom_worker.runtimes.upstream.ids import choice as choosing
from tokenloom_worker.runtimes.upstream.ids.serving import LoadedTokenizer
from tokenloom_worker.settings import WorkerSettings


@pytest.fixture
def engine(tmp_path, monkeypatch):
    monkeypatch.setattr(choosing, "_load", LoadedTokenizer)  # the real one hides torch for good
    config = {"model_type": "from_next_year", "eos_token_id": vocabulary.END_OF_TURN}
    (tmp_path / "config.json").write_text(json.dumps(config))
    vocabulary.pretrained().save_pretrained(tmp_path)
    with closing(ScriptedIdEngine("vllm", "m", root=str(tmp_path))) as engine:
        yield engine


def uses_ids(engine, meanwhile=lambda: None, at_last=lambda: None):
    """At the start, and when the engine has come back."""

    async def choose_twice():
        async with aclosing(Connection(Address(engine.url, None))) as connection:
            settings = WorkerSettings(model="m", upstream=engine.url)
            choice = choosing.TokenizerChoice(connection, settings)
            try:
                upstream = await await_upstream(connection, settings, choice)
                at_first = bool(choice.chosen)
                meanwhile()
                await asyncio.wait_for(choice.choose(upstream), 30)
            finally:
                at_last()
            if choice.chosen:
                choice.chosen.close()
            return at_first, bool(choice.chosen)

    return asyncio.run(choose_twice())


def test_a_template_that_prints_the_date_still_agrees_in_another_month(engine, monkeypatch):
    dated = "{{ bos_token }}{{ strftime_now('%d %b') }}"
    template = vocabulary.CHATML.replace("{{ bos_token }}", dated)
    vocabulary.pretrained(template).save_pretrained(engine.root)

    def make_it(ours, theirs):
        clock = type("Clock", (), {"now": lambda: datetime.fromisoformat(ours)})
        monkeypatch.setattr(
            sys.modules["transformers.utils.chat_template_utils"], "datetime", clock
        )
        engine.system_prompt = theirs

    make_it("2026-01-05", "05 Jan")

    assert uses_ids(engine, lambda: make_it("2026-02-05", "06 Feb")) == (True, True)


def test_calls_that_are_not_understood_are_left_to_the_engine(engine, caplog):
    odd = "{% for call in m.tool_calls or [] %}{{ call.function.name | reverse }}{% endfor %}"
    template = vocabulary.CHATML.replace("{{ m.content }}", "{{ m.content }}" + odd)
    listing = "{% if tools %}{{ tools | tojson }}{% endif %}"
    vocabulary.pretrained(listing + template).save_pretrained(engine.root)

    assert uses_ids(engine) == (False, False)
    assert "format for tool calls is not understood" in caplog.text


def test_an_engine_that_comes_back_does_not_wait_for_a_silent_hub(engine, monkeypatch):
    hub_answers = threading.Event()
    monkeypatch.setattr(choosing, "_load", lambda *_: hub_answers.wait())
    monkeypatch.setattr(choosing, "_SEARCH_SECONDS", 0.01)

    def be_patient():
        monkeypatch.setattr(choosing, "_SEARCH_SECONDS", 3600)

    assert uses_ids(engine, be_patient, hub_answers.set) == (False, False)
