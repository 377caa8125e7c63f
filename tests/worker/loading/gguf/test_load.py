"""From a GGUF file to a served model, against transformers on the same rounded weights."""

import logging
import re
import shutil

import numpy as np
import pytest
import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, dequantize

from harness.cluster import TOKENLOOM, Gateway
from harness.models import vocabulary
from harness.models.checkpoints import logits_after, served
from harness.models.gguf_files import blocky_model, mixed_types, save_gguf
from tests.support.upstreams.gguf_model import smollm_gguf
from tokenloom_service.process import ServiceError
from tokenloom_worker import resources
from tokenloom_worker.checkpoint.gguf.opening import open_gguf
from tokenloom_worker.checkpoint.quant.as_q8_0 import as_q8_0
from tokenloom_worker.doctor.examine import examine
from tokenloom_worker.loading import gguf, sizing
from tokenloom_worker.loading.layer_check.compare import compare
from tokenloom_worker.loading.layer_check.outcome import Verdict
from tokenloom_worker.settings import WorkerSettings

IDS = [1, 40, 41, 42, 270]


def error(ours, model):
    """Of the logits' spread."""
    expected = model(torch.tensor([IDS])).logits[0, -1].detach().numpy()
    return np.abs(logits_after(ours, IDS) - expected).max() / expected.std()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "m.gguf"


@pytest.mark.parametrize("tied", [False, True])
def test_floats_stay_as_the_file_mixes_them(path, tied):
    model = blocky_model(tie_word_embeddings=tied)
    save_gguf(path, model, lambda name: "BF16" if "attn_q" in name or "down" in name else "F16")

    ours = served(path, kv_cache_dtype="float32")

    assert error(ours, model) < 1e-4
    assert ours.info.dtype == "float16" and ours.backend.description == "the tuned decoder"


@pytest.mark.slow
def test_quantised_matrices_stay_as_the_file_mixes_them(path, caplog):
    save_gguf(path, model := blocky_model(tie_word_embeddings=True), mixed_types)

    with caplog.at_level(logging.INFO):
        ours = served(path)

    assert 1e-4 < error(ours, model) < 0.1  # its activations are rounded
    assert "widens" not in caplog.text


def test_other_types_are_widened_with_a_note(path, caplog):
    save_gguf(path, model := blocky_model(), "Q5_1", {"general.file_type": 9})

    with caplog.at_level(logging.INFO):
        ours = served(path)

    assert error(ours, model) < 0.1 and ours.info.dtype == "Q5_1"
    assert "GiB of Q5_1 weights to bfloat16, so the weights take" in caplog.text


def test_the_note_tells_q8_0_from_bfloat16(path):
    save_gguf(path, types=lambda name: {"q": "Q5_0", "k": "Q5_1"}.get(name[-8], "Q8_0"))

    note = gguf.widening(open_gguf(path), "it", "bfloat16", as_stored=True)

    assert re.fullmatch(r"it widens \S+ GiB of Q5_0 \w+ to Q8_0, and .* Q5_1 \w+ to bfloat16", note)


@pytest.mark.parametrize("kind", ["Q5_0", "IQ4_NL"])
def test_q8_0_holds_any_block_of_these_types(kind):
    block_bytes = GGML_QUANT_SIZES[GGMLQuantizationType[kind]][1]
    blocks = np.random.default_rng(0).integers(256, size=(5, 7, block_bytes), dtype=np.uint8)
    blocks[..., 1] &= 0xBF  # a finite scale
    rows = blocks.reshape(5, -1)

    wide = as_q8_0(torch.from_numpy(rows), kind).numpy()

    expected = dequantize(rows, GGMLQuantizationType[kind])
    np.testing.assert_array_equal(dequantize(wide, GGMLQuantizationType.Q8_0), expected)


@pytest.mark.parametrize("engine", ["tuned", "transformers"])
def test_a_dtype_widens_every_weight(path, engine):
    save_gguf(path, model := blocky_model(), "Q4_0")

    ours = served(path, engine=engine, dtype="float32")

    assert error(ours, model) < 1e-4 and ours.info.dtype == "float32"


def test_the_text_side_comes_from_the_file_alone(path):
    template = vocabulary.CHATML.replace("{{ bos_token }}", "")
    sampling = {"general.sampling.temp": 0.7, "general.sampling.top_k": 20}
    save_gguf(path, metadata={"tokenizer.chat_template": template, **sampling})
    for name in ("config.json", "generation_config.json", "tokenizer.json", "modules.json"):
        (path.parent / name).write_text("another model's")

    ours = served(path)

    assert ours.info.names == [str(path), "m.gguf"]
    assert ours.info.end_token_ids == [vocabulary.EOS, vocabulary.END_OF_TURN]
    assert (ours.info.defaults.temperature, ours.info.defaults.top_k) == (0.7, 20)
    assert ours.chat_format.example_ids[:2] == [vocabulary.BOS, vocabulary.ID["<|im_start|>"]]


@pytest.mark.parametrize(
    ("metadata", "template"),
    [
        ({"tokenizer.chat_template": None, "general.name": "Meta Llama 3 8B"}, "llama-3"),
        ({"tokenizer.chat_template": "mistral-v3"}, "mistral"),
    ],
)
def test_the_metadata_suggests_a_template_where_the_file_has_none(
    tmp_path_factory, metadata, template
):
    blob = save_gguf(tmp_path_factory.mktemp("blobs") / "sha256-01", metadata=metadata)

    assert served(blob).chat_format.template.source == template


def test_the_fingerprint_follows_the_content_and_not_the_files(tmp_path):
    def fingerprint(name, **options):
        (folder := tmp_path / name).mkdir()
        save_gguf(folder / f"{name}.gguf", **options)
        return served(folder).info.model_fingerprint

    first = fingerprint("whole")

    assert fingerprint("split", split_max_tensors=8, metadata={"general.name": "b"}) == first
    assert fingerprint("weights", model=blocky_model(seed=1)) != first
    assert fingerprint("rope", metadata={"llama.rope.freq_base": 500.0}) != first


@pytest.mark.slow
def test_a_peft_adapter_is_merged_into_a_gguf_base(path):
    import peft  # slow

    save_gguf(path, base := blocky_model(), "Q8_0")
    lora = peft.LoraConfig(r=4, target_modules=["q_proj"], init_lora_weights=False)
    (model := peft.get_peft_model(base, lora).eval()).save_pretrained(path.parent / "adapter")

    ours = served(path.parent / "adapter", base_model=str(path), dtype="float32")

    assert error(ours, model) < 1e-4


FAULTS = {
    "its general.type is adapter": {"general.type": "adapter"},
    "block_count": {"llama.block_count": 2**31},
    "the wrong shape for the file's metadata": {"llama.feed_forward_length": 96},
    "tokenizer.ggml.token_type has too few items": {"tokenizer.ggml.token_type": [1]},
    "tokenizer.ggml.eos_token_id cannot be 'a'": {"tokenizer.ggml.eos_token_id": "a"},
    "the chat template does not work": {"tokenizer.chat_template": "{% if %}"},
    "general.sampling": {"general.sampling.top_p": 7.0},
}


@pytest.mark.parametrize("cause", FAULTS)
def test_wrong_metadata_is_refused_with_its_cause(path, cause):
    with pytest.raises(ServiceError, match=cause):
        served(save_gguf(path, metadata=FAULTS[cause]))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("kind", ["F16", "Q8_0"])
def test_a_weight_that_is_not_finite_is_named(path, kind):
    model = blocky_model()
    model.model.layers[1].mlp.up_proj.weight[3, 5] = torch.inf

    with pytest.raises(ServiceError, match=r"NaN or infinite values: blk\.1\.ffn_up\.weight"):
        served(save_gguf(path, model, kind))


def test_memory_is_checked_at_the_widened_size(path, monkeypatch):
    save_gguf(path, types="Q4_1")
    monkeypatch.setattr(resources, "available_memory_bytes", lambda: 2 * path.stat().st_size)

    with pytest.raises(ServiceError, match=r"too little memory.*widens .* of Q4_1 weights"):
        served(path)


def test_layers_are_compared_from_the_file(path):
    save_gguf(path, blocky_model("qwen3"), "Q8_0")

    assert compare(path, "float32", 1).verdict == Verdict.AGREES


@pytest.mark.parametrize("room", [True, False])
def test_the_doctor_reads_it_even_without_room_to_widen_it(path, monkeypatch, room):
    save_gguf(path, types="Q8_0")
    monkeypatch.setattr(sizing, "fits_in_memory", lambda size: room)

    findings = list(examine(WorkerSettings(model=str(path), device="cpu")))

    report = "\n".join(map(str, findings))
    assert not [finding for finding in findings if finding.blame]
    assert "the model is Q8_0" in report and "it starts with one BOS" in report
    assert ("agrees with plain transformers" if room else "it is not compared") in report


@pytest.mark.slow
def test_a_real_model_answers_from_a_folder(cluster, tmp_path):
    shutil.copy(smollm_gguf(), tmp_path / "smol-Q8_0.gguf")
    model = f"{tmp_path}:Q8_0"
    serve = cluster.start([*TOKENLOOM, "serve", model, "--port", 0, "--grpc-port", 0], Gateway)
    serve.logged("tokenloom is ready")
    messages = [{"role": "user", "content": "What is the capital of France?"}]

    reply = serve.openai().chat.completions.create(model=model, messages=messages, temperature=0)

    assert "Paris" in reply.choices[0].message.content
    assert reply.choices[0].finish_reason == "stop"
