"""Streams and a batch, while workers, gateways, stores and PostgreSQL are killed."""

import argparse
import string
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from benchmarks.mesh import REAL_WORKER, quiet_cluster
from harness.postgres import Postgres
from harness.store_chaos import MODEL, StoreChaos, make_lines, make_requests
from harness.vocabulary import byte_ids

AT_ONCE, MAX_TOKENS = 24, 24


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=1000)
    parser.add_argument("--lines", type=int, default=200)
    parser.add_argument("--pause", type=float, default=4, help="most seconds between kills")
    parser.add_argument("--stub", action="store_true", help="a scripted network, and no model")
    args = parser.parse_args()
    fields = {"logit_bias": dict.fromkeys(byte_ids(string.ascii_letters), 30)} if args.stub else {}
    requests = list(make_requests(args.streams, MAX_TOKENS, **fields))
    lines, expected, wrong = make_lines(args.lines, MAX_TOKENS, **fields), None, 0
    for name in ("SQLite", "PostgreSQL"):
        with ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            postgres = stack.enter_context(Postgres()) if name == "PostgreSQL" else None
            cluster = stack.enter_context(quiet_cluster())

            def start_worker(cluster=cluster):
                if args.stub:
                    return cluster.worker("--model", MODEL, "--step-seconds", 0.03)
                flags = ["--name", MODEL, "--threads", 1, "--kv-cache-gb", 0.5]
                return cluster.worker(*flags, command=REAL_WORKER)

            database = postgres.new_database() if postgres else folder
            chaos = StoreChaos(cluster, start_worker, database, folder, postgres)
            expected = expected or chaos.run(requests, lines, AT_ONCE)
            got = chaos.run(requests, lines, AT_ONCE, args.pause)
        failed = [each for each in got.streams + expected.streams if isinstance(each, Exception)]
        changed = [(a, b) for a, b in zip(got.streams, expected.streams, strict=True) if a != b]
        same_lines = got.lines == expected.lines and len(got.lines) == args.lines
        print(f"{name}: lost {dict(chaos.faults)}")
        print(f"  {len(got.streams)} streams: {len(failed)} failed, {len(changed)} changed")
        print(f"  {len(got.lines)} lines: {'each once, unchanged' if same_lines else 'WRONG'}")
        for detail in [*failed, *changed][:5]:
            print(repr(detail), flush=True)
        wrong += len(failed) + len(changed) + (not same_lines)
    sys.exit(bool(wrong))


if __name__ == "__main__":
    main()
