"""What the tests of keys share."""

import queue
from collections import defaultdict, deque

import yaml

from harness.cluster import eventually
from harness.loads.streams import RawStream, channel_to, spec
from tokenloom.v1.generate_pb2 import Grant
from tokenloom.v1.generate_pb2_grpc import GenerateServiceStub

ORIGIN = "https://app.example"
POOR_TEAMS = 5
# A test that spends a limit has a team to itself.
TEAMS = {
    "red": {},
    "blue": {},
    "small": {"models": "small"},
    "unserved": {"models": ["gone"]},
    "one": {"max_concurrent": 1},
    "two": {"max_concurrent": 2},
    "counted": {"max_concurrent": 1},
    "fast-refill": {"tokens_per_minute": 6000},
    'é "q"': {"key": "sk-odd", "max_concurrent": 1},
} | {f"poor-{n}": {"tokens_per_minute": 10} for n in range(POOR_TEAMS)}


def secret(name):
    return f"sk-{name[::-1]}-0f3a"


def bearer(name):
    return {"authorization": f"Bearer {secret(name)}"}


def as_yaml(**teams):
    entries = [{"name": name, "key": secret(name)} | fields for name, fields in teams.items()]
    return yaml.safe_dump({"keys": entries}, sort_keys=False)


class KeysFile:
    def __init__(self, path):
        self.path = path

    def write(self, **teams):
        """As an editor saves: by renaming a new file."""
        (draft := self.path.with_suffix(".new")).write_text(as_yaml(**teams))
        draft.replace(self.path)
        return self.path

    def apply(self, gateway, processes=1, **teams):
        reloads = gateway.log.count("reloaded --keys-file")
        self.write(**teams)
        eventually(lambda: gateway.log.count("reloaded --keys-file") == reloads + processes)


def complete(gateway, name, **fields):
    body = {"prompt": "Hi", "max_tokens": 3} | fields
    return gateway.post("/v1/completions", body, headers=bearer(name))


class KeyedStream(RawStream):
    def __init__(self, address, name):
        self.channel = channel_to(address)
        self.requests = queue.SimpleQueue()
        generate = GenerateServiceStub(self.channel).Generate
        self.call = generate(iter(self.requests.get, None), metadata=[*bearer(name).items()])
        self.events, self.notices = defaultdict(deque), []

    def hold(self, id, model="", max_tokens=5):
        """Starts a generation, which stops after one token until it is granted more."""
        held = spec(max_tokens=max_tokens)
        held.model = model
        self.start(id, held, window=1)
        return self.until(id, "delta")

    def release(self, id):
        self.send(id, grant=Grant(tokens=10_000))
        return self.until(id)
