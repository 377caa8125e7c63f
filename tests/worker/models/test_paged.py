"""transformers' models over the paged cache, a step at a time."""

import copy

import numpy as np
import pytest
import torch
from torch.nn import functional

from harness.models.checkpoints import tiny_model
from tokenloom_worker.batch import BLOCK_TOKENS, Chunk, blocks_for
from tokenloom_worker.kv_cache import LayerGroup, Pool
from tokenloom_worker.models.hf import attention, cpu_products, paged
from tokenloom_worker.models.hf.buckets import lay_out
from tokenloom_worker.models.hf.generic import network_for

WINDOW = 21
SLIDING = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
LATENT = {
    "num_key_value_heads": 6,
    "first_k_dense_replace": 2,
    "q_lora_rank": 12,
    "kv_lora_rank": 12,
    "qk_nope_head_dim": 6,
    "qk_rope_head_dim": 10,
    "v_head_dim": 8,
}
SHARED = SLIDING | {
    "num_hidden_layers": 4,
    "layer_types": SLIDING["layer_types"] * 2,
    "num_kv_shared_layers": 2,
    "global_head_dim": 16,
    "vocab_size_per_layer_input": 300,
    "hidden_size_per_layer_input": 8,
}
CHUNKED = {
    "attention_chunk_size": WINDOW,
    "attn_temperature_tuning": False,
    "no_rope_layers": [1, 0],
    "moe_layers": [],
    "intermediate_size_mlp": 101,
}
MODELS = {
    "windows": ("gemma3_text", SLIDING),
    "soft cap": ("gemma2", SLIDING | {"attn_logit_softcapping": 0.5}),
    "sinks": ("gpt_oss", SLIDING | {"num_local_experts": 4, "intermediate_size": 96}),
    "keys larger than values": ("deepseek_v3", LATENT),
    "shared kv, two head sizes": ("gemma4_text", SHARED),
    "chunked attention": ("llama4_text", CHUNKED),
}
IDS = np.random.default_rng(0).integers(5, 260, 400).tolist()


def paged_network(model):
    """Every slot starts as NaN, as a failed sequence may leave it."""
    network, _ = network_for(copy.deepcopy(model), model.config.vocab_size)
    assert isinstance(network, paged.Paged)
    network.allocate_cache(64, 96)
    for pool, blocks in ((Pool.FULL, 64), (Pool.WINDOW, 96)):
        for block in range(blocks):
            network.cache.import_block(block, b"\xff" * network.cache.spec.bytes_in(pool), pool)
    return network


def chunk(ids, start, end, first_block):
    """Window blocks have other numbers, and those that the window has left do not exist."""
    blocks = range(first_block, first_block + blocks_for(end))
    left = max(0, start - WINDOW + 1) // BLOCK_TOKENS
    window_blocks = [10**6] * left + [95 - block for block in blocks[left:]]
    return Chunk(ids[start:end], start, blocks, True, window_blocks=window_blocks)


def last_logits(model, ids):
    model.set_attn_implementation("eager")
    return model(torch.tensor([ids]), use_cache=False).logits[0, -1].float()


@pytest.mark.parametrize(("family", "options"), MODELS.values(), ids=MODELS)
def test_a_mixed_step_matches_each_sequence_alone(family, options, monkeypatch):
    monkeypatch.setattr(attention, "_MAX_SCORES", 2**17)  # the long prompt takes several pieces
    model = tiny_model(family, max_position_embeddings=512, **options)
    network = paged_network(model)
    # Tokens, how many are read beforehand, and the first block.
    parts = [(IDS[:3], 2, 0), (IDS[9:309], 299, 1), (IDS[:70], 45, 20), (IDS[5:53], 47, 25)]
    network.forward([chunk(ids, 0, read, block) for ids, read, block in parts])
    parts.append((IDS[:1], 0, 30))

    logits = network.forward([chunk(ids, read, len(ids), block) for ids, read, block in parts])

    np.testing.assert_allclose(logits, [last_logits(model, ids) for ids, *_ in parts], atol=2e-3)


def test_decoding_rows_share_one_call_in_each_layer(monkeypatch):
    network, calls = paged_network(tiny_model("gemma3_text", **SLIDING)), []
    network.forward([chunk(IDS, 0, 1 + 5 * row, 4 * row) for row in range(12)])
    fused = functional.scaled_dot_product_attention
    monkeypatch.setattr(
        functional,
        "scaled_dot_product_attention",
        lambda query, *rest, **named: calls.append(len(query)) or fused(query, *rest, **named),
    )

    network.forward([chunk(IDS, 1 + 5 * row, 2 + 5 * row, 4 * row) for row in range(12)])

    assert calls == [12, 12]


def test_short_contexts_are_not_padded_to_a_long_one():
    def gathered(lengths, window=None, most_keys=10**9):
        chunks = [Chunk([5], length - 1, range(blocks_for(length)), True) for length in lengths]
        layout = lay_out(chunks, window, most_keys, torch.device("cpu"))
        return [len(bucket.slots) for bucket in layout.buckets]

    assert gathered([32] * 30 + [64_000] + [20] * 30) == [64_000, 60 * 32]
    assert gathered([32, 64_000], window=128) == [2 * 128]
    assert gathered([4096] * 5, most_keys=10_000) == [8192, 8192, 4096]


@pytest.mark.parametrize("name", ["windows", "soft cap"])
def test_a_nan_reaches_neither_a_neighbour_nor_the_prefix_before_it(name):
    model = tiny_model(MODELS[name][0], tie_word_embeddings=False, **MODELS[name][1])
    model.get_input_embeddings().weight[270] = torch.nan
    network, spoilt = paged_network(model), [*IDS[:35], 270, *IDS[:3]]

    read = network.forward([chunk(spoilt, 0, 38, 0), chunk(IDS, 0, 4, 8)])
    decoded = network.forward([chunk(spoilt, 38, 39, 0), chunk(IDS, 4, 5, 8)])
    on_its_prefix = network.forward([chunk(IDS, 32, 34, 0)])

    assert np.isnan(read[0]).all() and np.isnan(decoded[0]).all()
    expected = [last_logits(model, IDS[:end]) for end in (4, 5, 34)]
    np.testing.assert_allclose([read[1], decoded[1], on_its_prefix[0]], expected, atol=1e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_sequence_goes_on_from_copied_blocks(dtype):
    model = tiny_model("gemma3_text", dtype=dtype, **SLIDING)
    first, second = paged_network(model), paged_network(model)
    first.forward([chunk(IDS, 0, 60, 0)])
    for position in range(60, 70):
        undisturbed = first.forward([chunk(IDS, position, position + 1, 0)])

    for block in range(4):
        second.cache.import_block(9 + block, first.cache.export_block(block))
    for block in (2, 3):
        data = first.cache.export_block(95 - block, Pool.WINDOW)
        second.cache.import_block(86 - block, data, Pool.WINDOW)
    resumed = second.forward([chunk(IDS, 64, 70, 9), chunk(IDS, 0, 3, 30)])

    spec = first.cache.spec
    assert spec.groups == (LayerGroup(1, 40, WINDOW, pool=Pool.WINDOW), LayerGroup(1, 40))
    assert len(data) == spec.bytes_in(Pool.WINDOW)
    rounding = 16 * torch.finfo(dtype).eps * np.abs(undisturbed).max()
    np.testing.assert_allclose(resumed[0], undisturbed[0], atol=rounding)


def test_a_window_that_the_model_looks_beyond_frees_nothing():
    def window_of(rule):
        return paged._Mask(lambda _, __, q, k: rule(q, k), 4).checked_window(torch.device("cpu"))

    assert window_of(lambda q, k: (k <= q) & (k > q - 4)) == 4
    assert window_of(lambda q, k: (k <= q) & (k > q - 4) | (k == 0)) is None
    with pytest.raises(NotImplementedError, match="not causal"):
        window_of(lambda q, k: abs(q - k) < 4)


@pytest.mark.parametrize("name", ["windows", "soft cap"])
def test_a_step_reads_nothing_back_from_its_device(name, monkeypatch):
    """Meta tensors have no values, so whatever would wait for a card raises."""
    model = tiny_model(MODELS[name][0], **MODELS[name][1])
    network = paged.Paged(model)
    network.allocate_cache(64, 96)
    network.forward([chunk(IDS, 0, 2, 0)])
    on_meta = paged.Paged(model.to("meta"))
    on_meta.allocate_cache(64, 96)
    for keys, values, window in network.cache.layers:
        on_meta.cache.add_layer(keys.to("meta"), values.to("meta"), window)
    monkeypatch.setattr(paged, "joined", torch.cat)

    logits = on_meta.forward([chunk(IDS, 5, 6, 0), chunk(IDS, 30, 40, 1), chunk(IDS, 9, 10, 5)])

    assert logits.is_meta and len(logits) == 3


@pytest.mark.parametrize("name", ["windows", "soft cap"])
def test_a_processor_without_16_bit_products_gives_the_same_logits(name, monkeypatch):
    for module in (attention, cpu_products):
        monkeypatch.setattr(module, "lacks_matmul_for", lambda dtype: dtype.itemsize == 2)
    model = tiny_model(MODELS[name][0], torch.float16, attention_bias=True, **MODELS[name][1])
    expected = [last_logits(copy.deepcopy(model).float(), IDS[:end]) for end in (30, 31)]
    cpu_products.speed_up_16_bit_products(model)
    network = paged_network(model)

    logits = [network.forward([chunk(IDS, *span, 0)])[0] for span in ((0, 30), (30, 31))]

    np.testing.assert_allclose(logits, expected, atol=0.05)


def test_weights_that_the_model_reads_itself_are_left_unpacked():
    model = tiny_model("gemma3_text")
    model.model.layers[0].mlp.register_forward_hook(lambda m, _, y: y + m.up_proj.weight[0])

    logits = paged_network(model).forward([chunk(IDS, 0, 9, 0)])

    np.testing.assert_allclose(logits[0], last_logits(model, IDS[:9]), atol=1e-3)
