"""How work is laid out for a card, by counts: tiles for each program, and rows that are moved."""

import gc
import random
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

from tokenloom_worker.batch import Chunk, blocks_for
from tokenloom_worker.kernels.cuda.attention import ITEM_FIELDS, MERGE_FIELDS, SPLIT
from tokenloom_worker.kernels.cuda.cache import AttentionShape
from tokenloom_worker.kernels.cuda.device import Device
from tokenloom_worker.kernels.cuda.graph import CudaGraph
from tokenloom_worker.kernels.cuda.layout import Layout
from tokenloom_worker.ranks.group import Ranks

PROGRAMS, TILE = 33, 64  # for each of Llama-3-8B's KV heads, on an H100
MIXED = random.Random(0).choices(range(1, 3000), k=255)


def described(chunks, part_rows=None):
    """`chunks` are (context, rows). Returns the items of each program, and the merges."""
    layout = Layout(1280, 131_072, 16, PROGRAMS)
    layout.part_rows = layout.part_rows if part_rows is None else part_rows
    step, _ = layout.describe(
        [Chunk([1] * rows, end - rows, range(blocks_for(end)), True) for end, rows in chunks], {}
    )
    items = np.reshape(step.items, (-1, ITEM_FIELDS))
    return np.split(items, step.queues[1:-1]), np.reshape(step.merges, (-1, MERGE_FIELDS))


@pytest.mark.parametrize(
    "chunks",
    [
        *([(8000, 1)] * streams for streams in (1, 5, 16, 34, 50)),
        [(131_072, 1)] * 3,
        [(8000, 9)] * 5,
        [(8000, 1024)],
        [(100_000, 16)],
        [(end, 1) for end in [*MIXED, 100_000]],
    ],
    ids=lambda chunks: f"{len(chunks)} of up to {max(chunks)}",
)
def test_no_program_has_much_more_than_an_even_share_of_attention(chunks):
    queues, _ = described(chunks)

    tiles = [sum(-((first - end) // TILE) for *_, first, end, _ in queue) for queue in queues]
    assert max(tiles) <= 1.125 * sum(tiles) / PROGRAMS + SPLIT // TILE


def test_a_batch_that_is_even_already_is_not_cut():
    assert len(described([(768, 1)] * 256)[1]) == len(described([(8000, 1024)])[1]) == 0


@pytest.mark.parametrize("part_rows", [0, 1, 2, 50, 300, 8192])
def test_contexts_are_covered_once_by_parts_that_fold_in_order_and_fit_their_buffer(part_rows):
    chunks = [(20_000, 1), (9000, 3), (8192, 16), (257, 1), (5, 5)]
    queues, merges = described(chunks, part_rows)
    items, row, taken = np.concatenate(queues), 0, []

    for context, rows in chunks:
        *_, firsts, ends, places = np.array(sorted(items[items[:, 0] == row].tolist())).T
        assert [*firsts, context] == [0, *ends]
        assert all(firsts % SPLIT == 0) and all((ends - firsts)[1:] <= SPLIT)
        own = merges[merges[:, 0] == row].tolist()
        if len(places) == 1:
            assert (own, places[0]) == ([], -1)
        else:
            assert own == [[row, rows, places[0], len(places)]] and all(np.diff(places) == rows)
            taken += range(places[0], places[-1] + rows)
        row += rows
    assert sorted(taken) == list(range(len(taken))) and len(taken) <= part_rows


def test_a_split_models_joins_move_fewer_than_twice_the_rows_of_a_step():
    ranks, moved = Ranks(0, 2), []
    ranks.join = lambda part, whole: moved.append(len(part))
    shape = AttentionShape(1, 1, 16, (None,), 512)
    graph = CudaGraph(shape, torch.float32, 300, Device(torch.device("cpu")), ranks)
    graph.joined(graph.rows(64), 128)
    graph._head = lambda rows: None
    graph.allocate_cache(1)

    for rows in range(1, 301):
        graph._queue(np.zeros(1, np.int32), rows, wanted=0, outputs=0)
        assert rows <= moved[-1] < 2 * rows


def test_no_garbage_is_collected_during_a_capture(monkeypatch):
    collecting = []

    @contextmanager
    def capturing(graph, **options):
        yield
        collecting.append(gc.isenabled())

    monkeypatch.setattr(torch.cuda, "graph", capturing)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: SimpleNamespace(replay=None))
    device = Device(torch.device("cpu"))
    device._is_card = True

    device.capture(lambda: collecting.append(gc.isenabled()))

    assert collecting == [True, False, False] and gc.isenabled()
