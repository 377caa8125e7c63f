"""Adapters mixed in one batch, against peft: in the tuned decoder, and in transformers."""

import gc

import numpy as np
import pytest
import torch
import transformers

from harness.models.adapters import listed, loaded, random_lora, trained_lora
from harness.models.checkpoints import save_checkpoint, served, tiny_model
from harness.models.gguf_files import mixed_types, save_gguf
from tests.support.cuda.pretend_gpu import add_interpreted_card
from tests.worker.models.families.published import PUBLISHED
from tests.worker.models.families.test_published import save_as_published
from tokenloom.v1.model_pb2 import CAPABILITY_BATCH_INVARIANT
from tokenloom_worker.batch import Chunk, StateSlots
from tokenloom_worker.engine.sequence import SamplingParams, Sequence
from tokenloom_worker.models.trial import relative_error

IDS = [1, *(40 + index * 7 % 53 for index in range(26))]
WHOLE = (len(IDS),)
MLP = ["gate_proj", "up_proj", "down_proj"]
ALL = ["q_proj", "k_proj", "v_proj", "o_proj", *MLP]
CONFIGS = {
    "usual": {},
    "all": {"target_modules": "all-linear", "r": 19, "lora_alpha": 7, "dtype": torch.bfloat16},
    "patterns": {
        "target_modules": ALL,
        "exclude_modules": ["o_proj"],
        "rank_pattern": {"k_proj": 1, r"layers\.1\..*down_proj": 9},
        "alpha_pattern": {"up_proj": 3, "layers.0.self_attn.q_proj": 20},
        "use_rslora": True,
        "dtype": torch.float16,
    },
    "one_layer": {"target_modules": ["up_proj", "k_proj"], "layers_to_transform": [1]},
    "regex": {"target_modules": r".*\.0\.mlp\.gate_proj"},
}


def logits_of(model, adapters, ends=WHOLE):
    """[adapters, tokens, vocabulary], from steps that hold them all and end at those tokens."""
    network, steps = model.backend.network, []
    sequences = [Sequence(IDS, SamplingParams(max_tokens=1), credit=1) for _ in adapters]
    for start, end in zip((0, *ends), ends, strict=False):
        chunks = [
            Chunk(
                *(IDS[start:end], start, [2 * n, 2 * n + 1], True),
                sequence=sequences[n],
                wants_all_logits=True,
                slots=StateSlots(n, n),
                adapter=adapter,
            )
            for n, adapter in enumerate(adapters)
        ]
        passes = [chunks] if getattr(network, "batches", True) else [[c] for c in chunks]
        rows = np.concatenate([network.forward(together).copy() for together in passes])
        steps.append(rows.reshape(len(adapters), end - start, -1))
    return np.concatenate(steps, axis=1)


def oracle(model):
    return model(torch.tensor([IDS]), use_cache=False).logits[0].numpy()


def prepared(folder, model, configs):
    """The base's folder, the value of --adapters, and peft's logits: the base's come first."""
    peft = {n: trained_lora(folder / n, model, len(n), **config) for n, config in configs.items()}
    adapters = listed(**{name: folder / name for name in configs})
    return (
        save_checkpoint(folder / "base", model),
        adapters,
        [*map(oracle, [model, *peft.values()])],
    )


def check_against_peft(model, expected):
    logits = logits_of(model, [None, *loaded(model).values()], ends=(20, 21, len(IDS)))
    for index, (ours, theirs) in enumerate(zip(logits, expected, strict=True)):
        assert relative_error(ours, theirs) < 2e-4
        assert not index or relative_error(ours, expected[0]) > 0.01


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return prepared(tmp_path_factory.mktemp("llama"), tiny_model(attention_bias=True), CONFIGS)


@pytest.mark.parametrize("engine", ["tuned", "transformers"])
def test_each_adapter_in_a_mixed_batch_matches_peft_and_the_base_is_unchanged(llama, engine):
    base, adapters, expected = llama
    plain, model = served(base, engine=engine), served(base, engine=engine, adapters=adapters)

    check_against_peft(model, expected)

    assert logits_of(model, [None]).tobytes() == logits_of(plain, [None]).tobytes()
    plain.info.load_time.CopyFrom(model.info.load_time)
    assert model.info == plain.info
    infos = [model.info, *(adapter.info for adapter in model.adapters)]
    assert len({info.model_fingerprint for info in infos}) == len(infos)
    assert {CAPABILITY_BATCH_INVARIANT in info.capabilities for info in infos} == {
        engine == "tuned"
    }


def test_no_bit_depends_on_the_batch_the_chunks_the_threads_or_the_workers_other_adapters(llama):
    base, adapters, _ = llama
    model = served(base, adapters=adapters, threads=3)
    names = [*CONFIGS, None, "usual", "all"]
    weights = loaded(model)

    mixed = logits_of(model, [weights.get(name) for name in names], ends=(1, 14, 15, len(IDS)))

    for name, logits in zip(names, mixed, strict=True):
        assert logits.tobytes() == logits_of(model, [weights.get(name)]).tobytes()
    for index in (0, 3):
        alone = served(base, adapters=adapters.split(",")[index], threads=1)
        assert logits_of(alone, [*loaded(alone).values()]).tobytes() == mixed[index].tobytes()
        assert (
            alone.adapters[0].info.model_fingerprint == model.adapters[index].info.model_fingerprint
        )


def test_an_adapter_that_overflows_spoils_no_other_row_then_or_later(tmp_path):
    base = save_checkpoint(tmp_path / "base", shapes := tiny_model())
    good = random_lora(tmp_path / "good", shapes, target_modules=ALL)
    wild = random_lora(tmp_path / "wild", shapes, spread=1e30, target_modules=ALL)
    model = served(base, adapters=listed(good=good, wild=wild))
    good, wild = loaded(model).values()
    expected = logits_of(model, [None, good])

    beside = logits_of(model, [None, good, wild])

    assert not np.isfinite(beside[2]).any() and beside[:2].tobytes() == expected.tobytes()
    assert logits_of(model, [good] * 3).tobytes() == expected[1].tobytes() * 3


def test_peft_lets_an_adapter_go_with_its_last_reference(llama):
    base, adapters, expected = llama
    model = served(base, engine="transformers", adapters=adapters)
    layer = model.backend.adapters._layers["layers.0.self_attn.q_proj"]
    weights = loaded(model)
    assert len(layer.lora_A) == 4

    usual = weights.pop("usual")
    weights.clear()
    gc.collect()

    assert len(layer.lora_A) == len(layer.lora_B) == 2
    assert relative_error(logits_of(model, [usual])[0], expected[1]) < 2e-4


def test_on_a_gpu_adapters_run_in_transformers(llama, monkeypatch):
    base, adapters, expected = llama
    add_interpreted_card(monkeypatch)

    model = served(base, device="cuda", adapters=adapters)

    assert "lacks GPU kernels for --adapters" in model.backend.description
    assert CAPABILITY_BATCH_INVARIANT not in model.adapters[0].info.capabilities
    check_against_peft(model, expected)


@pytest.mark.parametrize(
    "family",
    [
        "phi3",  # fused matrices
        *(
            pytest.param(family, marks=pytest.mark.slow)
            for family in ("gemma2", "granite", "gemma4", "gemma4_unified", "gpt_oss", "olmo2")
        ),
        *(pytest.param(f, marks=pytest.mark.slow) for f in ("qwen3_5", "qwen3_next", "qwen4")),
    ],
)
def test_every_kind_of_projection_in_the_tuned_decoder(tmp_path, family):
    model = tiny_model(family)
    model.set_attn_implementation("eager")  # the others skip soft caps
    linears = [n for n, m in model.named_modules() if type(m) is torch.nn.Linear and "layers" in n]
    configs = {"every": {"target_modules": linears}, "some": {"target_modules": linears[::3]}}
    base, adapters, expected = prepared(tmp_path, model, configs)

    check_against_peft(served(base, engine="tuned", adapters=adapters), expected)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize(
    ("family", "targets", "how"),
    [
        ("gpt2", ["c_attn", "c_fc"], "batched over the paged cache"),
        ("qwen3_moe", ["q_proj", "o_proj"], "batched over the paged cache"),
        ("mamba", ["in_proj", "x_proj"], "one sequence at a time"),
    ],
)
def test_other_architectures_in_transformers(tmp_path, family, targets, how):
    configs = {"every": {"target_modules": targets}, "some": {"target_modules": targets[:1]}}
    base, adapters, expected = prepared(tmp_path, tiny_model(family), configs)

    model = served(base, engine="transformers", adapters=adapters)

    assert how in model.backend.description
    check_against_peft(model, expected)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["int8", "gguf"])
def test_a_quantised_base_stays_quantised(tmp_path, form):
    if form == "gguf":  # with permuted queries and keys, and several types in a fused matrix
        base, options = save_gguf(tmp_path / "m.gguf", types=mixed_types), {}
    else:
        base, options = save_checkpoint(tmp_path / "base"), {"quantize": form}
    wide = served(base, engine="transformers", dtype="float32").backend.network._model
    shapes = type(wide)(wide.config)
    adapters = listed(all=random_lora(tmp_path / "all", shapes, target_modules=ALL, spread=0.06))
    reference = served(base, engine="transformers", dtype="float32", adapters=adapters)
    expected = logits_of(reference, [None, *loaded(reference).values()])

    model = served(base, adapters=adapters, **options)

    logits = logits_of(model, batch := [None, *loaded(model).values()])
    assert model.info.dtype == served(base, **options).info.dtype != "float32"
    assert logits.tobytes() == logits_of(model, batch, ends=(5, 6, len(IDS))).tobytes()
    rounding, effect = (relative_error(logits[n], expected[0]) for n in (0, 1))
    assert relative_error(logits[1], expected[1]) < 3 * rounding < effect


@pytest.mark.slow
def test_an_adapter_that_was_trained_beside_a_vision_tower(tmp_path):
    model = save_as_published(tmp_path / "base", PUBLISHED["Qwen3.6-27B"])
    peft = trained_lora(tmp_path / "seen", model, target_modules=["in_proj_qkv", "q_proj", "qkv"])
    options = {"dtype": "float32", "max_model_len": 256, "adapters": str(tmp_path / "seen")}

    for engine in ("tuned", "transformers"):
        ours = served(tmp_path / "base", engine=engine, **options)
        check_against_peft(ours, [oracle(model), oracle(peft)])


@pytest.mark.slow
def test_a_bitsandbytes_base(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "head_dim": 32}
    plain = save_checkpoint(tmp_path / "plain", tiny_model(**sizes))
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = transformers.AutoModelForCausalLM.from_pretrained(plain, quantization_config=config)
    base, adapters, expected = prepared(tmp_path, model.requires_grad_(False), {"usual": {}})

    ours = served(base, adapters=adapters)

    for logits, theirs in zip(
        logits_of(ours, [None, *loaded(ours).values()]), expected, strict=True
    ):
        assert relative_error(logits, theirs) < 0.1 < relative_error(*expected)
