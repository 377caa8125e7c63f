"""The generic path against unmodified transformers."""

import copy
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download

from harness.engine import all_outputs, run_together
from harness.models import vocabulary
from harness.models.checkpoints import logits_after, save_checkpoint, served, tiny_model
from tokenloom.v1.model_pb2 import CAPABILITY_BATCH_INVARIANT
from tokenloom_service.process import ServiceError
from tokenloom_worker.engine.outputs import Dropped, Read, Sampled, Scored
from tokenloom_worker.engine.sequence import SamplingParams, Sequence
from tokenloom_worker.runtimes.local.errors import error_for

pytestmark = pytest.mark.slow

PAGED, ALONE = "batched over the paged cache", "one sequence at a time"
SLIDING = {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 96}
LONG_ROPE = {
    "pad_token_id": 0,
    "original_max_position_embeddings": 44,
    "rope_parameters": {"rope_type": "longrope", "short_factor": [1] * 5, "long_factor": [3] * 5},
}
DYNAMIC_ROPE = {
    "max_position_embeddings": 32,
    "rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 8.0},
}
MODELS = {
    "gemma 3": ("gemma3_text", SLIDING, PAGED),
    "gemma 2, capped": ("gemma2", SLIDING | {"attn_logit_softcapping": 0.5}, PAGED),
    "phi-3": ("phi3", {"pad_token_id": 0, "sliding_window": 20}, PAGED),
    "mixtral": ("mixtral", EXPERTS, PAGED),
    "attention sinks": ("gpt_oss", SLIDING | EXPERTS, PAGED),
    "llama with gelu": ("llama", {"hidden_act": "gelu"}, PAGED),
    "mamba": ("mamba", {}, ALONE),
    "convolutions": ("lfm2", {"layer_types": ["conv", "full_attention"]}, ALONE),
    "alibi": ("bloom", {}, ALONE),
    "phi-3 with longrope": ("phi3", LONG_ROPE, ALONE),
    "llama with dynamic rope": ("llama", DYNAMIC_ROPE, ALONE),
}
STEPS = 10


def greedy(model, ids, steps=STEPS):
    model = copy.deepcopy(model)  # dynamic RoPE remembers the longest sequence that it has seen
    model.generation_config = transformers.GenerationConfig(decoder_start_token_id=0)
    inputs = torch.tensor([ids])
    output = model.generate(inputs, attention_mask=torch.ones_like(inputs), max_new_tokens=steps)
    return output[0, -steps:].tolist()


def answers(model, prompts, begun=None, **options):
    sequences = [
        Sequence(prompt, SamplingParams(max_tokens=STEPS), credit=STEPS, generated=generated)
        for prompt, generated in zip(prompts, begun or [()] * len(prompts), strict=True)
    ]
    run_together(model, sequences, **options)
    return [sequence.token_ids[sequence.prompt_tokens :].tolist() for sequence in sequences]


@pytest.mark.parametrize(("family", "options", "path"), MODELS.values(), ids=MODELS)
def test_batched_preempted_and_resumed_answers_match(tmp_path, family, options, path):
    reference = tiny_model(family, tie_word_embeddings=False, **options)
    reference.set_attn_implementation("eager")
    model = served(save_checkpoint(tmp_path, reference), engine="transformers")
    ids = np.random.default_rng(0).integers(5, 260, 70).tolist()
    prompts = [ids, ids[:1], ids[:40], ids[30:]]
    expected = [greedy(reference, prompt) for prompt in prompts]

    assert (
        path in model.backend.description
        and CAPABILITY_BATCH_INVARIANT not in model.info.capabilities
    )
    np.testing.assert_allclose(
        logits_after(model, ids), reference(torch.tensor([ids])).logits[0, -1], atol=1e-3
    )
    assert answers(model, prompts) == expected
    assert answers(model, prompts, blocks=7) == expected
    assert answers(model, prompts, [answer[:7] for answer in expected]) == expected


def folder_of(name):
    """Fetched file by file, as the reference is, so that a mirror need not list the repository."""
    for file in ("tokenizer.json", "tokenizer_config.json", "generation_config.json"):
        hf_hub_download(name, file)
    hf_hub_download(name, "model.safetensors")
    return Path(hf_hub_download(name, "config.json")).parent


@pytest.mark.parametrize(
    ("name", "auto", "path"),
    [
        ("distilbert/distilgpt2", transformers.AutoModelForCausalLM, PAGED),
        ("google/flan-t5-small", transformers.AutoModelForSeq2SeqLM, ALONE),
    ],
)
def test_real_models_match(name, auto, path):
    model, reference = served(folder_of(name)), auto.from_pretrained(name)
    texts = ["Translate to German: The house is very small, but the garden is large. " * 3, "Hi"]
    prompts = [model.tokenizer.encode_prompt(text) for text in texts]
    expected = [greedy(reference, prompt) for prompt in prompts]

    assert prompts == transformers.AutoTokenizer.from_pretrained(name)(texts)["input_ids"]
    assert path in model.backend.description
    assert answers(model, prompts) == expected
    assert answers(model, prompts, [answer[:4] for answer in expected]) == expected


def test_16_bit_weights_stay_close_to_float32(tmp_path):
    reference = tiny_model("starcoder2", dtype=torch.bfloat16, sliding_window=None)
    model, ids = served(save_checkpoint(tmp_path, reference)), list(range(5, 45))

    expected = reference.float()(torch.tensor([ids])).logits[0, -1]

    assert PAGED in model.backend.description and model.info.dtype == "bfloat16"
    np.testing.assert_allclose(logits_after(model, ids), expected, atol=0.2)


def test_an_overflow_fails_its_own_sequence_and_names_the_dtype(tmp_path):
    reference = tiny_model("gpt2", dtype=torch.float16, tie_word_embeddings=False)
    reference.transformer.wte.weight[270] = reference.transformer.wpe.weight[1, 0] = 60_000
    model = served(save_checkpoint(tmp_path, reference))
    sequences = [
        Sequence(ids, SamplingParams(max_tokens=1), credit=1) for ids in ([7, 270], [7, 8], [7])
    ]

    spoilt, *others = run_together(model, sequences)

    assert spoilt == Dropped("non_finite_logits") and {type(o) for o in others} == {Sampled}
    assert "overflow float16. Serve it with --dtype" in error_for(spoilt, model).message


@pytest.mark.parametrize("name", ["gpt2", "mamba", "google/flan-t5-small"])
def test_an_exception_fails_its_own_sequence_with_its_cause(tmp_path, name):
    model = served(folder_of(name) if "/" in name else save_checkpoint(tmp_path, tiny_model(name)))
    prompts = [[7, 8, 9], list(range(5, 45))]
    first, bad, last = (
        Sequence(prompt, SamplingParams(max_tokens=STEPS), credit=STEPS)
        for prompt in (prompts[0], [7, 10**6], prompts[1])  # there is no such embedding
    )

    _, failure, _ = run_together(model, [first, bad, last])

    error = error_for(failure, model)
    assert error.reason == "model_failed" and "IndexError: index out of range" in error.message
    assert [s.token_ids[-STEPS:].tolist() for s in (first, last)] == answers(model, prompts)
    assert run_together(model, [Sequence([10**6], bad.params, credit=1)]) == [failure]


@pytest.mark.parametrize("family", ["gpt2", "mamba"])
def test_a_prompt_that_runs_out_of_memory_spares_its_batch(tmp_path, family):
    def refuse_token_99(_, inputs):
        if 99 in inputs[0]:
            raise torch.OutOfMemoryError

    model = served(save_checkpoint(tmp_path, tiny_model(family)))
    model.backend.network._model.get_input_embeddings().register_forward_pre_hook(refuse_token_99)
    # The first fills two steps, so that the others wait and then share one.
    prompts = (range(5, 65), [7, 8], [7, 99], [7, 8])
    sequences = [Sequence(ids, SamplingParams(max_tokens=0), credit=1) for ids in prompts]
    for sequence in sequences:
        sequence.state_sum = np.zeros(60)

    assert run_together(model, sequences) == [Read(), Read(), Dropped("out_of_memory"), Read()]
    np.testing.assert_allclose(sequences[1].state_sum, sequences[3].state_sum, atol=1e-4)
    assert sequences[3].state_sum.any()


def test_a_model_that_always_overflows_float16_is_not_served_in_it(tmp_path):
    reference = tiny_model("phi3", dtype=torch.bfloat16, pad_token_id=0)
    reference.model.layers[0].mlp.down_proj.weight *= 3e4
    model = served(save_checkpoint(tmp_path, reference), engine="transformers")

    assert np.isfinite(logits_after(model, vocabulary.byte_ids("Hi"))).all()
    with pytest.raises(ServiceError, match="overflow float16"):
        served(tmp_path, dtype="float16", engine="transformers")


@pytest.mark.parametrize("family", ["llama", "gpt2", "mamba"])
def test_pooled_states_are_the_sum_of_transformers_own(tmp_path, family):
    reference = tiny_model(family)
    model = served(save_checkpoint(tmp_path, reference))
    inputs = [list(range(5, 65)), [9], list(range(5, 45))]
    sequences = [Sequence(ids, SamplingParams(max_tokens=0), credit=1) for ids in inputs]
    for sequence in sequences:
        sequence.state_sum = np.zeros(60)
    writer = Sequence(
        inputs[0][:47], SamplingParams(max_tokens=30), credit=30
    )  # caches, then preempts

    run_together(model, [writer, *sequences], blocks=7)

    for ids, sequence in zip(inputs, sequences, strict=True):
        states = reference(torch.tensor([ids]), output_hidden_states=True).hidden_states[-1]
        np.testing.assert_allclose(sequence.state_sum, states[0].sum(0), atol=5e-3)


@pytest.mark.parametrize("family", ["llama", "gpt2", "mamba", "bloom"])
def test_prompt_logprobs_are_right_on_a_prefix_hit_and_after_a_resume(tmp_path, family):
    reference = tiny_model(family)
    model, ids = served(save_checkpoint(tmp_path, reference)), list(range(5, 75))
    expected = reference(torch.tensor([ids])).logits[0, :-1].log_softmax(-1)
    warmer = Sequence(ids, SamplingParams(max_tokens=1), credit=1)
    whole, resumed = (
        Sequence(
            ids, SamplingParams(max_tokens=tokens), credit=99, top_logprobs=3, first_unscored=first
        )
        for tokens, first in ((0, 0), (2, 49))
    )

    _, *outputs = all_outputs(model, [warmer, whole, resumed])

    scores, rest = ([s for o in own if isinstance(o, Scored) for s in o.scores] for own in outputs)
    assert [score.token_id for score in scores] == ids and scores[0].logprob is None
    assert [score.token_id for score in rest] == ids[49:]
    for score, row in [
        *zip(scores[1:], expected, strict=True),
        *zip(rest, expected[48:], strict=True),
    ]:
        assert score.logprob == pytest.approx(row[score.token_id].item(), abs=1e-3)
        assert [other.token_id for other in score.top] == row.topk(3).indices.tolist()
