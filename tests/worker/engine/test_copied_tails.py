"""What a standby is sent of a context with windows or states, and what it keeps."""

from types import SimpleNamespace

import pytest

from harness.checked_cache import LEAST_STATE_VALUES, cache_spec
from tests.support.engine.cache_rig import Rig, text
from tokenloom import TokenloomError
from tokenloom.v1.model_pb2 import Model
from tokenloom.v1.worker_pb2 import KV_POOL_WINDOW, StandByRequest
from tokenloom_worker.kv_cache import Pool
from tokenloom_worker.runtimes.native.standby import wire
from tokenloom_worker.runtimes.native.standby.blocks import Blocks

BOTH = cache_spec(window=40, state_values=LEAST_STATE_VALUES)


class Replica(Rig):
    def __init__(self, spec, **sizes):
        super().__init__(spec, **sizes)
        network, ranks = SimpleNamespace(cache=self.network), SimpleNamespace(count=1)
        model = SimpleNamespace(info=Model(), backend=SimpleNamespace(network=network, ranks=ranks))
        self.blocks = Blocks(model, self.cache)
        self.assembly = wire.Assembly(spec.bytes_in(Pool.STATE))

    def receive(self, request, share=1):
        digests, parts = wire.from_request(request, self.blocks.sizes)
        return self.blocks.keep(digests, self.assembly.add(digests, parts), share)


def requests_for(export):
    return [wire.to_request(StandByRequest(), export, parts) for parts in wire.in_messages(export)]


def paused_after(writer, prompt_tokens):
    sequence = writer.add(text(0, prompt_tokens), max_tokens=999, credit=1)
    writer.finish()
    return sequence


def test_a_tail_follows_a_long_answer_within_a_share_that_holds_just_one_tail():
    writer, standby = Replica(BOTH), Replica(BOTH, windows=12, slots=4, running=2)
    sequence, held, sent = paused_after(writer, 320), 0, []
    for _ in range(20):
        export = writer.blocks.export(sequence, held, 2**20, tail_from=held)
        (reply,) = (standby.receive(request, share=0.25) for request in requests_for(export))
        held = reply.held_blocks
        assert (reply.resumable_blocks, reply.full) == (len(export.digests), False)
        sent.append([len(export.copies[pool]) for pool in Pool])
        writer.grant(sequence, 16)
        writer.finish()

    assert sent == [[20, 3, 1]] + [[1, 1, 1]] * 19
    standby.add(sequence.token_ids)
    assert standby.finish() == 17 + 3


def test_a_standby_with_no_room_for_a_tail_says_so():
    writer, standby = Replica(BOTH), Replica(BOTH, windows=8)
    export = writer.blocks.export(paused_after(writer, 320), 0, 2**20, tail_from=0)

    (reply,) = (standby.receive(request, share=0.25) for request in requests_for(export))

    assert (reply.held_blocks, reply.resumable_blocks, reply.full) == (20, 0, True)


def test_a_large_state_is_kept_once_all_of_its_pieces_have_come_in_any_order():
    spec = cache_spec(state_values=2**22 + 9)
    writer, standby = (Replica(spec, slots=4, running=1) for _ in range(2))
    sequence = paused_after(writer, 40)
    requests = requests_for(writer.blocks.export(sequence, 0, 2**20, tail_from=0))
    assert max(request.ByteSize() for request in requests) < 9 * 2**20

    replies = [standby.receive(requests[index]) for index in (0, 3, 1, 2)]

    assert [reply.resumable_blocks for reply in replies] == [0, 0, 0, 2]
    standby.add(sequence.token_ids)
    assert standby.finish() == 9 + 3


@pytest.mark.parametrize("damage", [{"pool": KV_POOL_WINDOW}, {"pool": 9}, {"piece": 1}])
def test_a_block_that_names_the_wrong_place_is_refused(damage):
    writer = Replica(BOTH)
    (request,) = requests_for(writer.blocks.export(paused_after(writer, 40), 0, 2**20, 0))
    for name, value in damage.items():
        setattr(request.blocks[0], name, value)

    with pytest.raises(TokenloomError, match="damaged copy"):
        Replica(BOTH).receive(request)
