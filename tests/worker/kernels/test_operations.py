"""The corners of experts, recurrences, windows and indexers that a whole model seldom reaches."""

import numpy as np
import psutil
import pytest
import torch

from harness.models.checkpoints import tiny_model, tuned
from tokenloom_worker.batch import Chunk, StateSlots
from tokenloom_worker.kernels.formats import WeightFormat
from tokenloom_worker.kernels.interface import Linear
from tokenloom_worker.kv_cache import MOST_STATE_DRAFT, Pool

IDS = np.random.default_rng(0).integers(10, 250, 240).tolist()
BLOCKS = range(15)


def logits(graph, ids, start=0, blocks=BLOCKS, **fields):
    return graph.forward([Chunk(ids, start, blocks, True, wants_all_logits=True, **fields)]).copy()


@pytest.fixture(scope="module", params=["qwen3_5", "qwen4"])
def hybrid(request):
    graph = tuned(tiny_model(request.param))
    graph.allocate_cache(32, slots=4)
    return graph, logits(graph, IDS[:80])


@pytest.mark.parametrize("accepted", range(MOST_STATE_DRAFT + 1))
def test_a_recurrence_goes_on_from_any_point_of_a_draft(hybrid, accepted):
    graph, expected = hybrid
    logits(graph, IDS[:40])
    start = 40
    for _ in range(4):
        ids = IDS[start : start + 1 + accepted] + [7] * (MOST_STATE_DRAFT - accepted)
        rows = logits(graph, ids, start, drafted=MOST_STATE_DRAFT)
        assert rows[: 1 + accepted].tobytes() == expected[start:][: 1 + accepted].tobytes()
        start += 1 + accepted


def test_a_state_is_saved_within_a_chunk_or_an_accepted_draft(hybrid):
    graph, expected = hybrid
    logits(graph, IDS[:34], drafted=4, slots=StateSlots(saves=[(16, 1)]))
    logits(graph, IDS[34:35], 34, slots=StateSlots(saves=[(32, 2)]))
    graph.cache.import_block(3, graph.cache.export_block(2, Pool.STATE), Pool.STATE)

    for start, slot in [(16, 1), (32, 2), (32, 3), (16, 1)]:
        rows = logits(graph, IDS[start:80], start, slots=StateSlots(slot, 0))
        assert rows.tobytes() == expected[start:].tobytes()


def test_a_state_from_another_position_gives_no_text(hybrid):
    graph, _ = hybrid
    logits(graph, IDS[:40])

    assert np.isnan(logits(graph, IDS[32:33], 32)).all()


@pytest.mark.parametrize("family", ["qwen4", "qwen4_moe"])
def test_qwen4_matches_transformers_past_its_indexers_budget(family):
    model = tiny_model(family)
    expected = model(torch.tensor([IDS[:90]]), use_cache=False).logits[0]

    np.testing.assert_allclose(logits(tuned(model), IDS[:90]), expected, atol=5e-4)


def test_blocks_that_have_left_the_window_are_not_read():
    model = tiny_model("mistral", sliding_window=21)
    model.model.embed_tokens.weight[9] = torch.nan
    graph = tuned(model)
    expected = logits(graph, IDS[:100])
    logits(graph, [9] * 16, blocks=[0])  # the new owner of a block that was freed
    young = Chunk(IDS[:3], 0, [0], True, window_blocks=[20])  # in the same span

    rows = graph.forward(
        [young, Chunk(IDS[99:100], 99, BLOCKS, True, window_blocks=[-1] * 4 + [4, 5, 6])]
    )

    assert rows.tobytes() == expected[[2, 99]].tobytes()


def test_an_expert_with_more_rows_than_a_task_takes():
    graph = tuned(tiny_model("mixtral", num_local_experts=2))
    whole = logits(graph, IDS)

    assert logits(graph, IDS[230:], 230).tobytes() == whole[230:].tobytes()


@pytest.mark.parametrize(
    ("family", "options"),
    [("qwen4_moe", {}), ("glm4_moe", {"n_routed_experts": 8, "n_group": 4, "topk_group": 2})],
)
def test_a_row_of_nans_is_routed_and_spoils_no_other(family, options):
    model = tiny_model(family, **options)
    model.model.embed_tokens.weight[9] = torch.nan
    graph = tuned(model)
    graph.allocate_cache(32, slots=2)
    expected = logits(graph, IDS[:40])[-1]
    bad = Chunk([9] * 40, 0, [20, 21, 22], True, slots=StateSlots(1, 1))

    rows = graph.forward([bad, Chunk(IDS[:40], 0, BLOCKS, True)]).copy()

    assert np.isnan(rows[0]).all()
    assert rows[1].tobytes() == expected.tobytes()
    assert (
        logits(graph, IDS[:40], blocks=bad.blocks, slots=bad.slots)[-1].tobytes()
        == expected.tobytes()
    )


def test_a_row_of_nans_leaves_none_in_the_padding_that_int8_reads():
    model = tiny_model("qwen3_moe")
    model.model.embed_tokens.weight[9] = torch.nan
    graph = tuned(model, format_of=WeightFormat.INT8)
    expected = logits(graph, IDS[:8])

    logits(graph, [9] * 8)

    assert logits(graph, IDS[:8]).tobytes() == expected.tobytes()


def test_many_experts_take_few_memory_mappings():
    graph, process = tuned(tiny_model()), psutil.Process()
    experts = [Linear(torch.full((1, 1), float(n)).expand(1024, 1024)) for n in range(70)]
    before = len(process.memory_maps(grouped=False))

    packed = [graph.pack(WeightFormat.FLOAT32, expert) for expert in experts]

    assert len(process.memory_maps(grouped=False)) - before < len(experts) / 2
    assert all((matrix.panels == n).all() for n, matrix in enumerate(packed))
