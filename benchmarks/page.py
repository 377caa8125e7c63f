"""Rewrites the tables of docs/performance.md, and nothing else on it.

A table lies between `<!-- figures NAME COMMIT -->` and `<!-- end -->`. The one called `machine`
describes all the others.
"""

import re
from collections import defaultdict
from pathlib import Path

from benchmarks.section import Table

NOT_MEASURED = "*Not measured.*"
_BLOCK = re.compile(r"<!-- figures (\S+) (?:(\S+) )?-->\n(.*?)<!-- end -->", re.DOTALL)


def markdown(table: Table) -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in (table[0], *(row.values() for row in table))]
    return "\n".join([lines[0], "|---" * len(table[0]) + "|", *lines[1:]])


class Page:
    def __init__(self, path: Path, machine: dict[str, str]) -> None:
        """Empties the tables that another machine, or other versions, measured."""
        self._path, self._machine = path, machine
        described = self._blocks()["machine"][3]
        if not all(f"| {name} | {value} |" in described for name, value in machine.items()):
            for name in self._blocks():
                self._put(name, NOT_MEASURED)

    def clear(self, name: str) -> None:
        self._put(name, NOT_MEASURED)
        self._describe()

    def write(self, name: str, table: Table, commit: str) -> None:
        self._put(name, markdown(table), commit)
        self._describe()

    def _describe(self) -> None:
        tables = defaultdict(list)
        for name, block in self._blocks().items():
            if block[2]:
                tables[block[2]].append(name)
        if not tables:
            self._put("machine", NOT_MEASURED)
            return
        usual, *others = sorted(tables, key=lambda commit: -len(tables[commit]))
        commits = [f"`{usual}`", *(f"`{c}` for {', '.join(tables[c])}" for c in others)]
        facts = self._machine | {"Commit": "; ".join(commits)}
        self._put("machine", markdown([{"What": k, "Measured on": v} for k, v in facts.items()]))

    def _blocks(self) -> dict[str, re.Match[str]]:
        return {block[1]: block for block in _BLOCK.finditer(self._path.read_text())}

    def _put(self, name: str, content: str, commit: str = "") -> None:
        old, label = self._blocks()[name], f"{name} {commit}".strip()
        new = f"<!-- figures {label} -->\n\n{content}\n\n<!-- end -->"
        self._path.write_text(old.string[: old.start()] + new + old.string[old.end() :])
