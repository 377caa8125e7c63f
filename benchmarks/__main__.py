"""Measures every published figure, and rewrites the tables of docs/performance.md."""

import argparse
import json
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import machine
from benchmarks.isolation import ROOT, explain, run_alone
from benchmarks.page import Page, markdown
from benchmarks.section import Setup, Table
from benchmarks.sections import SECTIONS

PAGE = ROOT / "docs" / "performance.md"


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add, add_size = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    add("sections", nargs="*", metavar="SECTION", help=f"default: {', '.join(SECTIONS)}")
    add("--llama-cpp", type=Path, required=True, metavar="FOLDER", help="a built checkout")
    add("--inputs", type=Path, default=Path.home() / ".cache" / "tokenloom-figures")
    add("--prepare", action="store_true", help="only make the inputs")
    size = {"dest": "size", "action": "store_const", "default": "usual"}
    add_size("--smoke", const="smoke", help="tiny sizes, written to a scratch page", **size)
    add_size("--thorough", const="thorough", help="many more streams in the chaos runs", **size)
    options = parser.parse_args()
    if unknown := [name for name in options.sections if name not in SECTIONS]:
        parser.error(f"no section is called {unknown[0]}. There are: {', '.join(SECTIONS)}")
    return options


def run_section(name: str, setup: Setup) -> Table | str:
    """Its table, or why it failed."""
    patience = 4 if setup.size == "usual" else 20
    with tempfile.NamedTemporaryFile("r") as result:
        arguments = [name, setup.llama_cpp, setup.inputs, setup.size, result.name]
        command = [sys.executable, "-m", "benchmarks.sections", *map(str, arguments)]
        status = run_alone(command, 120 + patience * SECTIONS[name].seconds)
        return explain(status) or json.load(result)


def run_sections(names: list[str], setup: Setup, path: Path) -> list[str]:
    """Returns the names of those that failed."""
    page, commit = Page(path, machine.describe(setup)), machine.commit()
    for name in names:  # now, so that an interrupted run leaves no old figure either
        page.clear(name)
    failed, started = [], time.monotonic()
    for number, name in enumerate(names):
        left = sum(SECTIONS[each].seconds for each in names[number:]) / 60
        print(f"== {name}, {number + 1} of {len(names)}; about {left:.0f} min to go", flush=True)
        begun = time.monotonic()
        outcome = run_section(name, setup)
        if isinstance(outcome, str):
            failed.append(name)
        else:
            page.write(name, outcome, commit)
            print(markdown(outcome))
        verdict = f"FAILED, {outcome}" if name in failed else "done"
        print(f"{name}: {verdict} ({time.monotonic() - begun:.0f} s)\n", flush=True)
    print(f"wrote {path} in {(time.monotonic() - started) / 60:.1f} min")
    return failed


def main() -> None:
    options = parse()
    setup = Setup(options.llama_cpp.expanduser().resolve(), options.inputs.resolve(), options.size)
    if not setup.program("llama-server").exists():
        sys.exit(f"there is no {setup.program('llama-server')}: build llama.cpp first")
    for number in (signal.SIGINT, signal.SIGTERM):  # so that no process is left
        signal.signal(number, signal.default_int_handler)
    from benchmarks.inputs.prepare import prepare  # it imports torch, which --help does not need

    prepare(setup)
    if options.prepare:
        return
    path = Path(shutil.copy(PAGE, setup.inputs)) if setup.size == "smoke" else PAGE
    if failed := run_sections(options.sections or list(SECTIONS), setup, path):
        sys.exit(f"failed, and left empty: {' '.join(failed)}")


if __name__ == "__main__":
    main()
