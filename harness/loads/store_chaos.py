"""Runs streams and a batch on a quiet mesh, and again while every kind of process is killed."""

import itertools
import json
import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import httpx2
import openai

from harness.cluster import TOKENLOOM, eventually, free_port
from harness.loads import resumable
from harness.loads.chaos import TOPICS

MODEL = "chaos"
KINDS = ("chat", "choices", "messages", "stored", "background")
_CUT_CHANCE = 0.03  # after each event
_OWN_TO_A_REPLY = ("id", "item_id", "created", "created_at", "request_id")
_VARYING = (*_OWN_TO_A_REPLY, "completed_at", "cached_tokens", "cache_read_input_tokens")


@dataclass
class Answers:
    streams: list  # the events of each, or its exception
    lines: list  # the batch's results


def make_requests(count, max_tokens, **fields):
    rng = random.Random(0)
    for index in range(count):
        kind, text = KINDS[index % len(KINDS)], f"Story {index}: write about {rng.choice(TOPICS)}."
        tokens, turns = (
            rng.randint(max_tokens // 2, max_tokens),
            [{"role": "user", "content": text}],
        )
        path, body = {
            "chat": ("/v1/chat/completions", {"messages": turns}),
            "choices": ("/v1/completions", {"prompt": text, "n": 2}),
            "messages": ("/v1/messages", {"messages": turns}),
            "stored": ("/v1/responses", {"input": text}),
            "background": ("/v1/responses", {"input": text, "background": True}),
        }[kind]
        limit = "max_output_tokens" if "input" in body else "max_tokens"
        common = {"model": MODEL, "seed": index, "temperature": 0.9, limit: tokens}
        yield kind, path, body | common | fields


def settled(value):
    """Without what differs between two runs of one request."""
    if isinstance(value, list | tuple):
        return list(map(settled, value))
    if isinstance(value, dict):
        return {key: settled(item) for key, item in value.items() if key not in _VARYING}
    return value


class StoreChaos:
    """Two workers, two gateways, and one store on SQLite or two on PostgreSQL."""

    def __init__(self, cluster, start_worker, database, folder, postgres=None):
        self.cluster, self.folder, self.postgres = cluster, folder, postgres
        self.faults = Counter()
        store_ports = [free_port() for _ in range(2 if postgres else 1)]
        gateway_ports = [free_port(), free_port()]
        stores = ",".join(f"127.0.0.1:{port}" for port in store_ports)
        self.urls = [f"http://127.0.0.1:{port}" for port in gateway_ports]
        self._starters = {
            "worker": [start_worker] * 2,
            "store": [lambda port=port: cluster.store(database, port=port) for port in store_ports],
            "gateway": [
                lambda port=port: cluster.gateway("--store", stores, "--port", port, healthy=False)
                for port in gateway_ports
            ],
        }
        self._services = {
            kind: [start() for start in each] for kind, each in self._starters.items()
        }
        self._await_ready(itertools.chain(*self._services.values()))
        self._clients = [gateway.openai() for gateway in self._services["gateway"]]
        for gateway in self._services["gateway"]:
            eventually(lambda gateway=gateway: len(gateway.workers()) == 2)

    def run(self, requests, lines, at_once, pause_seconds=None):
        """With `pause_seconds`, a process is killed about so often, and connections are cut."""
        done, rng = threading.Event(), random.Random(1)
        source, results = self.folder / "in.jsonl", self.folder / "out.jsonl"
        source.write_text("".join(json.dumps(line) + "\n" for line in batch_lines(lines)))
        batch = self.cluster.start([*TOKENLOOM, "batch", source, results, self.urls[0], "--fresh"])
        batch.logged("batch_")  # a command that never reached its server gives up at once

        def cut(_):
            is_cut = bool(pause_seconds) and rng.random() < _CUT_CHANCE
            self.faults.update(["connection"] * is_cut)
            return is_cut

        with ThreadPoolExecutor(at_once) as pool, ThreadPoolExecutor(1) as saboteur:
            sabotage = saboteur.submit(self._sabotage, pause_seconds, done)
            try:
                streams = list(pool.map(self._ask, requests, itertools.repeat(cut)))
                assert batch.process.wait(1200) == 0, batch.log
            finally:
                done.set()
            sabotage.result()
        return Answers(streams, settled(list(map(json.loads, results.read_text().splitlines()))))

    def _ask(self, request, cut):
        kind, path, body = request
        try:
            stream = resumable.follow(self.urls, path, body, cut=cut)
            if kind == "background":
                first = next(stream).data
                stream.close()
                events = [first, *self._rest_of(first["response"]["id"], cut)]
            else:
                events = [data for _, data in resumable.comparable(stream)]
            if path == "/v1/responses":  # the store has what the stream said
                told = events[-1]["response"]
                assert settled(self._retrieve(told["id"])) == settled(told)
            return settled(events)
        except Exception as error:
            return error

    def _rest_of(self, response_id, cut):
        """With OpenAI's client and `starting_after`."""
        after = 0
        for client in self._in_turn():
            try:
                options = {"stream": True, "starting_after": after}
                with client.responses.retrieve(response_id, **options) as events:
                    for event in events:
                        yield event.to_dict()
                        after = event.sequence_number
                        if cut(event):
                            break
                    else:
                        return
            except (openai.APIConnectionError, httpx2.TransportError):
                time.sleep(0.1)

    def _retrieve(self, response_id):
        for client in self._in_turn():
            try:
                return client.responses.retrieve(response_id).to_dict()
            except openai.APIConnectionError:
                time.sleep(0.1)
        raise AssertionError("unreachable")

    def _in_turn(self):
        deadline = time.monotonic() + 600
        for client in itertools.cycle(self._clients):
            assert time.monotonic() < deadline, "no gateway answers"
            yield client

    def _sabotage(self, pause_seconds, done):
        rng, kinds = random.Random(2), [*self._services, *["database"] * bool(self.postgres)]
        rounds = (rng.sample(kinds, len(kinds)) for _ in itertools.count())
        for kind in itertools.chain.from_iterable(rounds) if pause_seconds else ():
            if done.wait(rng.uniform(0.2, 1) * pause_seconds):
                return
            self.faults[kind] += 1
            if kind == "database":
                self.postgres.crash()
                self.postgres.start()
                continue
            services = self._services[kind]
            index = rng.randrange(len(services))
            self._await_ready(services)  # with no worker at all, a new request is rightly refused
            services[index].kill()
            services[index] = self._starters[kind][index]()

    def _await_ready(self, services):
        for service in services:
            service.logged("registered with" if service in self._services["worker"] else "ready on")


def batch_lines(requests):
    for index, (_, path, body) in enumerate(requests):
        yield {"custom_id": f"line {index}", "method": "POST", "url": path, "body": body}


def make_lines(count, max_tokens, **fields):
    """Chats only, since a batch has one endpoint."""
    return list(make_requests(count * len(KINDS), max_tokens, **fields))[:: len(KINDS)]
