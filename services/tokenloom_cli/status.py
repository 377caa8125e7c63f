"""`tokenloom status`."""

import json

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from tokenloom_cli.connection import ConnectionSettings
from tokenloom_service.local_workers import process_ids
from tokenloom_service.summary import summarize


def show_status(settings: ConnectionSettings, as_json: bool) -> None:
    with settings.connect() as client:
        summary = summarize(client._mesh.workers())  # with the models that are at their first load
    pids = process_ids()
    for worker in summary["workers"]:
        worker["pid"] = pids.get(worker["id"])
    if as_json:
        print(json.dumps(summary, indent=2))
        return
    if not summary["workers"]:
        print("No worker is registered. Start one with: tokenloom worker MODEL")
        return
    headings = ("WORKER", "ADDRESS", "MODEL", "STATE", "RUNNING", "WAITING", "CACHE", "PID")
    table = Table(*map(Column, headings), box=None, pad_edge=False)
    for worker in summary["workers"]:
        used = worker["cache_tokens_used"] / max(1, worker["cache_tokens"])
        cells = [worker["id"], worker["address"], "".join(worker["models"][:1]), worker["state"]]
        cells += [
            worker["running"],
            worker["waiting"],
            f"{used:.0%}" if worker["cache_tokens"] else "-",
            worker["pid"] or "-",
        ]
        table.add_row(*(Text(str(cell)) for cell in cells))  # Text, so a name is never markup
    Console(width=1000).print(table)  # wide, so that no name is cut short
