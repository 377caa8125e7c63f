from collections import Counter

from harness.cluster import eventually, idle
from tests.client.fake_mesh import FakeMesh, worker
from tokenloom.internal.routing.prefixes import (
    adapter_checksum,
    for_model,
    generation_checksum,
    prefixes_of,
)
from tokenloom.internal.routing.routes import Route, choose_route
from tokenloom.v1 import generate_pb2 as pb
from tokenloom.v1.generate_pb2 import GenerationSpec
from tokenloom.v1.model_pb2 import CAPABILITY_RESUME_TEXT, Model
from tokenloom.v1.registry_pb2 import Worker

SYSTEM = "You answer questions about the harbour. " * 20


def routes():
    return [Route(Worker(id=name)) for name in "abcd"]


def chat(*texts, **fields):
    roles = ["user", "assistant"] * len(texts)
    messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
    return prefixes_of(GenerationSpec(chat={"messages": messages}, **fields))


def test_a_loaded_adapter_draws_requests_unless_its_worker_is_much_busier():
    known, adapter = routes(), 77
    known[2].take_report(Worker(id="c", load={"loaded_adapters": [adapter], "running": 4}))
    assert choose_route(known, chat("Hi"), adapter) is known[2]

    known[2].own_calls = 1
    other = choose_route(known, chat("Hi"), adapter)
    other.own_calls = 1

    assert other is not known[2] and choose_route(known, chat("Hi"), adapter) is other


def test_a_prefix_counts_only_for_the_adapter_that_read_it():
    known, (a, b) = routes(), (Model(names=[name], parent="base") for name in "ab")
    home = choose_route(known, for_model(chat(SYSTEM), a), adapter_checksum(a))

    cached = [home.cached_bytes(for_model(chat(SYSTEM), model)) for model in (a, b, Model())]

    assert cached[0] > 0 == cached[1] == cached[2]


def test_short_prompts_take_turns():
    known = routes()

    assert [choose_route(known, chat("Hi")).worker.id for _ in range(8)] == list("abcdabcd")


def test_clients_that_know_nothing_agree_on_a_prefix_and_spread_different_ones():
    shared = {
        choose_route(routes()[::step], chat(SYSTEM + str(step))).worker.id for step in (1, -1)
    }
    spread = Counter(choose_route(routes(), chat(f"{n} {SYSTEM}")).worker.id for n in range(400))

    assert len(shared) == 1
    assert min(spread[name] for name in "abcd") > 70


def test_the_next_turn_follows_even_a_short_first_one():
    known = routes()
    first = [choose_route(known, chat(f"Hi {n}")) for n in range(4)]

    assert [choose_route(known, chat(f"Hi {n}", "Hello! " * 20, "More")) for n in (3, 1)] == first[
        ::-2
    ]


def test_a_cached_prefix_is_worth_a_little_more_load_but_not_much():
    known = routes()
    home = choose_route(known, chat(SYSTEM + "one"))

    home.own_calls = 2
    assert choose_route(known, chat(SYSTEM + "two")) is home
    assert choose_route(known, chat(SYSTEM + "two", cache_salt="other")) is not home
    home.own_calls = 12
    assert choose_route(known, chat(SYSTEM + "three")) is not home


def test_a_conversation_finds_its_cache_through_another_client(cluster):
    cluster.workers(3)
    first, second = cluster.client(), cluster.client()
    eventually(lambda: len(first.workers()) == len(second.workers()) == 3)
    openings = [
        [{"role": "user", "content": f"Tell me about harbour number {n}."}] for n in range(6)
    ]
    homes = [first.chat(opening, max_tokens=1).accepted.worker_id for opening in openings]
    eventually(lambda: sum(len(w.load.recent_prefixes) for w in second.workers()) == 6)
    eventually(lambda: idle(second))

    more = [
        {"role": "assistant", "content": "It is deep. " * 9},
        {"role": "user", "content": "And?"},
    ]
    accepted = [second.chat(opening + more, max_tokens=1).accepted for opening in openings]

    assert len(set(homes)) == 3
    assert [entry.worker_id for entry in accepted] == homes
    assert all(entry.cached_tokens >= 32 for entry in accepted)


def test_a_stream_that_lost_only_its_gateway_goes_back_to_its_worker_and_then_to_the_standby():
    accepted = pb.Accepted(
        prompt_token_ids=[1, 2], model_fingerprint="weights", numerics_id="1", worker_id="writer"
    )
    standby = worker("standby")
    standby.load.standby_for.append(generation_checksum(pb.GenerationSpec(), accepted))
    mesh = FakeMesh("idle", standby, "writer")

    caller = mesh.begin(resume=pb.Resume(accepted=accepted, token_ids=[5]))
    assert caller.worker == "writer"

    caller.link.die()
    assert caller.worker == "standby"


def test_text_is_continued_where_the_context_has_room_for_it():
    short, long = worker("short"), worker("long")
    long.models[0].context_length = 200
    for listed in (short, long):
        listed.models[0].capabilities[:] = [CAPABILITY_RESUME_TEXT]
    usage = pb.Usage(prompt_tokens=60, completion_tokens=40)
    delivered = pb.DeliveredText(model_fingerprint="weights", text="So", usage=usage)

    caller = FakeMesh(short, long).begin(resume=pb.Resume(delivered=delivered))
    assert caller.worker == "long"

    caller.link.die()
    assert caller.worker == "short"
