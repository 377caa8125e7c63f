"""Callers are told where an answer changed workers."""

import json
from itertools import chain

from harness.cluster import eventually, load_of
from harness.loads.streams import channel_to, spec
from harness.stub_worker import script
from harness.tools import saying
from tokenloom import Client, Move
from tokenloom.v1 import generate_pb2 as pb
from tokenloom.v1.generate_pb2_grpc import GenerateServiceStub

WINDOW = 128  # how far a generation runs ahead of its reader
TEXT = "abcdefghij" * 6  # a token for each character


def test_python_and_http_callers_are_told_between_the_right_tokens(cluster):
    victim, gateway, client = cluster.worker(), cluster.gateway(), cluster.client()
    unread = client.complete("Hi", max_tokens=200, ignore_eos=True)
    eventually(lambda: load_of(client, "paused") == 1)
    with cluster.brake(after=3):
        chunks = gateway.openai().chat.completions.create(
            model="stub", messages=saying(TEXT), n=2, stream=True
        )
        early = [next(chunks)]
        while len({c.choices[0].index for c in early if c.choices[0].delta.content}) < 2:
            early.append(next(chunks))
        victim.kill()
    heir = cluster.worker()

    texts, told = ["", ""], []
    for chunk in chain(early, chunks):
        (choice,) = chunk.choices
        if move := chunk.model_extra.get("tokenloom_move"):
            told.append((choice.index, move["worker_address"]))
            assert move["position"] == len(texts[choice.index])
        texts[choice.index] += choice.delta.content or ""
    moves_at_each_token = [len(unread.moves) for delta in unread for _ in delta.token_ids]

    assert texts == [TEXT, TEXT]
    assert sorted(told) == [(0, heir.address), (1, heir.address)]
    assert moves_at_each_token == [0] * WINDOW + [1] * (200 - WINDOW)
    (listed,) = (w for w in client.workers() if w.address == heir.address)
    assert unread.moves == [Move(position=WINDOW, worker_id=listed.id, worker_address=heir.address)]
    assert unread.accepted.worker_address == victim.address


def text_and_moves(pieces):
    """`pieces` gives a text, and the positions of the moves that came with it."""
    text, told = "", []
    for piece, positions in pieces:
        told += [(position, len(text)) for position in positions]
        text += piece
    return text, told


def test_every_dialect_and_grpc_are_told_of_a_move_behind_the_gateway(cluster):
    victim, gateway = cluster.worker(), cluster.gateway()
    stub = GenerateServiceStub(cluster.enter_context(channel_to(gateway.grpc_address)))
    client = cluster.enter_context(Client(gateway.grpc_address))
    prompt = script(TEXT)
    respond, message = gateway.openai().responses.create, gateway.anthropic().messages.create
    with cluster.brake(after=3, seconds=0.5):
        responses = respond(model="stub", input=saying(TEXT), stream=True)
        messages = message(model="stub", messages=saying(TEXT), max_tokens=99, stream=True)
        tgi = cluster.enter_context(gateway.stream("/generate_stream", {"inputs": prompt}))
        whole = stub.Complete.future(pb.CompleteRequest(spec=spec(prompt)))
        stream = stub.Stream(pb.StreamRequest(spec=spec(prompt)))
        generation = client.complete(prompt)
        eventually(lambda: load_of(client, "running", "waiting") == 6)
        next(stream)
        victim.kill()
    heir = cluster.worker()

    def position(fields):
        move = fields.get("tokenloom_move")
        assert not move or move["worker_address"] == heir.address
        return [move["position"]] if move else []

    tgi_events = [json.loads(line[5:]) for line in tgi.iter_lines() if line.startswith("data:")]
    streams = [
        [
            (e.delta if e.type == "response.output_text.delta" else "", position(e.model_extra))
            for e in responses
        ],
        [
            (e.delta.text if e.type == "content_block_delta" else "", position(e.model_extra))
            for e in messages
        ],
        [("" if e["token"]["special"] else e["token"]["text"], position(e)) for e in tgi_events],
        [(e.delta.text, [move.position for move in e.moves]) for e in stream],
    ]
    for text, ((told, written),) in map(text_and_moves, streams):
        assert (text, told) == (TEXT, written)
    assert generation.result().text == whole.result().answer.text == TEXT
    for (move,) in (generation.moves, whole.result().moves):
        assert move.worker_address == heir.address
