"""The page of figures never shows one that the last run did not measure."""

import re

import pytest

from benchmarks import __main__ as command
from benchmarks.page import NOT_MEASURED, Page
from benchmarks.sections import SECTIONS

MACHINE = {"Processor": "two cores"}


@pytest.fixture
def path(tmp_path):
    """A copy of the real page, with two tables that one machine has measured."""
    path = tmp_path / "performance.md"
    path.write_text(command.PAGE.read_text())
    page = Page(path, MACHINE)
    page.write("q4", [{"Speed": "old q4"}], "first")
    page.write("chaos", [{"Failed": "old chaos"}], "first")
    return path


def test_each_section_has_one_place_on_the_page():
    places = re.findall(r"<!-- figures (\S+)", command.PAGE.read_text())

    assert sorted(places) == sorted(["machine", *SECTIONS])


def test_a_failed_section_is_left_empty_and_stops_no_other(path, monkeypatch):
    outcomes = {"q4": "it ran out of time", "f16": [{"Speed": r"new \1"}]}
    monkeypatch.setattr(command, "run_section", lambda name, setup: outcomes[name])
    monkeypatch.setattr(command.machine, "describe", lambda setup: MACHINE)
    monkeypatch.setattr(command.machine, "commit", lambda: "second")

    assert command.run_sections(["q4", "f16"], None, path) == ["q4"]

    text = path.read_text()
    assert f"<!-- figures q4 -->\n\n{NOT_MEASURED}\n" in text
    assert "| Speed |\n|---|\n| new \\1 |\n" in text and "old chaos" in text
    assert "| Commit | `second`; `first` for chaos |" in text


def test_another_machine_empties_every_table_and_keeps_the_prose(path):
    def prose(text):
        return re.sub(r"(?s)<!-- figures.*?<!-- end -->", "", text)

    Page(path, {"Processor": "eight cores"})

    assert path.read_text().count(NOT_MEASURED) == 1 + len(SECTIONS)
    assert prose(path.read_text()) == prose(command.PAGE.read_text())
