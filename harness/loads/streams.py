"""A Generate stream, driven by hand as a client in another language would."""

import queue
from collections import defaultdict, deque

import grpc

from tokenloom.v1 import generate_pb2 as pb
from tokenloom.v1.generate_pb2_grpc import GenerateServiceStub


def channel_to(address, *options):
    return grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0), *options])


def spec(prompt="Hi", **parameters):
    return pb.GenerationSpec(prompt=prompt, parameters=pb.Parameters(**parameters))


class RawStream:
    def __init__(self, address, *options):
        self.channel = channel_to(address, *options)
        self.requests = queue.SimpleQueue()
        self.call = GenerateServiceStub(self.channel).Generate(iter(self.requests.get, None))
        self.events = defaultdict(deque)
        self.notices = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.half_close()
        self.channel.close()

    def send(self, id, **command):
        self.requests.put(pb.GenerateRequest(id=id, **command))

    def start(self, id, spec, **fields):
        self.send(id, start=pb.Start(spec=spec, **fields))

    def half_close(self):
        self.requests.put(None)

    def read(self):
        response = next(self.call)
        if notice := response.WhichOneof("notice"):
            self.notices.append(notice)
        for event in response.events:
            self.events[event.id].append(event)
        return response

    def await_heartbeats(self, count):
        target = self.notices.count("heartbeat") + count
        while self.notices.count("heartbeat") < target:
            self.read()

    def next(self, id):
        while not self.events[id]:
            self.read()
        return self.events[id].popleft()

    def until(self, id, *kinds):
        """A generation's events, up to the first of `kinds` or its end."""
        events = [self.next(id)]
        while events[-1].WhichOneof("kind") not in ("finished", "failed", *kinds):
            events.append(self.next(id))
        return events


def tokens_of(events):
    return [token for event in events for token in event.delta.token_ids]


def text_of(events):
    return "".join(event.delta.text for event in events)
