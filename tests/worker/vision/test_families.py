"""Each kind of vision-language model, through the real engine, against transformers."""

import pytest

from harness.models.adapters import listed, loaded, trained_lora
from harness.models.checkpoints import served
from harness.models.vision import (
    FAMILIES,
    answers,
    greedy_in_transformers,
    inputs_in_transformers,
    picture,
    save_vision_checkpoint,
)
from tokenloom.v1.model_pb2 import CAPABILITY_IMAGES

TWO_IMAGES = ("Is ", picture(1), " like ", picture(2, 24, 48), "?")
QUICK = ("qwen3_vl", "gemma3")


def cases(*engines):
    return [
        pytest.param(
            family, engine, marks=() if family in QUICK and engine == "tuned" else pytest.mark.slow
        )
        for engine in engines
        for family in FAMILIES
    ]


@pytest.mark.parametrize(("family", "engine"), cases("tuned", "transformers"))
def test_greedy_answers_equal_transformers(tmp_path, family, engine):
    reference = save_vision_checkpoint(tmp_path, family)
    model = served(tmp_path, engine=engine, max_running=4)
    assert model.backend.vision, model.backend.why_no_images
    inputs = inputs_in_transformers(model.backend.vision.processor._processor, TWO_IMAGES)
    ids, logprobs = greedy_in_transformers(reference, inputs, 12)

    chats = [TWO_IMAGES, ("Only text",), ("Is ", picture(3), " red?")]
    (prompt, tokens), *others = answers(model, chats)
    assert prompt == inputs["input_ids"][0].tolist()
    assert [token for token, _ in tokens] == ids
    assert [logprob for _, logprob in tokens] == pytest.approx(logprobs, abs=1e-3)
    if engine == "transformers":
        return
    # Small chunks, a cache that forces preemption, and no neighbours: none changes a bit.
    step_tokens = 4 + max(7, model.backend.vision.longest_run)
    crowded = answers(model, chats, step_tokens=step_tokens, cache_blocks=len(prompt) // 16 + 3)
    assert crowded == [(prompt, tokens), *others]
    assert answers(model, chats[:1], draft_tokens=0) == [(prompt, tokens)]
    blind = served(tmp_path, engine=engine, max_images=0)
    assert answers(blind, chats[1:2]) == others[:1]
    for name in ("model_fingerprint", "numerics_id"):
        assert getattr(blind.info, name) == getattr(model.info, name)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["tuned", "transformers"])
def test_an_adapter_sees_images_unless_it_changes_the_tower(tmp_path, engine):
    reference = save_vision_checkpoint(tmp_path / "base", "idefics3")
    peft = trained_lora(tmp_path / "text", reference, target_modules=r".*text_model.*\.v_proj")
    trained_lora(tmp_path / "both", reference, target_modules=["v_proj"])
    adapters = listed(text=tmp_path / "text", both=tmp_path / "both")
    model = served(tmp_path / "base", engine=engine, adapters=adapters)

    inputs = inputs_in_transformers(model.backend.vision.processor._processor, TWO_IMAGES)
    [(_, tokens)] = answers(model, [TWO_IMAGES], adapter=loaded(model)["text"])
    _, logprobs = greedy_in_transformers(peft, inputs, 12)
    assert [logprob for _, logprob in tokens] == pytest.approx(logprobs, abs=1e-3)
    text, both = (adapter.info for adapter in model.adapters)
    assert CAPABILITY_IMAGES in text.capabilities and CAPABILITY_IMAGES not in both.capabilities
    assert "changes the vision tower" in both.why_no_images
