"""SmolVLM's real weights, with one tile."""

import io
from pathlib import Path

import pytest
import torch
import transformers
from huggingface_hub import snapshot_download
from PIL import Image, ImageDraw

from harness.models.checkpoints import edit_json, served
from harness.models.vision import SMOLVLM, answers, greedy_in_transformers, inputs_in_transformers

pytestmark = pytest.mark.slow


def test_it_answers_as_transformers_does(tmp_path):
    stored = Path(snapshot_download(SMOLVLM, allow_patterns=["*.json", "*.txt", "*.safetensors"]))
    for path in stored.glob("*.*"):
        (tmp_path / path.name).symlink_to(path)
    (settings := tmp_path / "preprocessor_config.json").unlink()
    settings.write_text((stored / settings.name).read_text())
    edit_json(settings, do_image_splitting=False)
    image = Image.new("RGB", (320, 240), "white")
    ImageDraw.Draw(image).ellipse((90, 50, 230, 190), "red")
    image.save(file := io.BytesIO(), "PNG")
    parts = file.getvalue(), "What colour is the circle?"

    processor = transformers.AutoProcessor.from_pretrained(tmp_path)
    inputs = inputs_in_transformers(processor, parts, processor.chat_template)
    auto = transformers.AutoModelForImageTextToText
    ids, _ = greedy_in_transformers(auto.from_pretrained(tmp_path, dtype=torch.float32), inputs, 4)

    model = served(tmp_path, engine="tuned", kv_cache_gb=0.1)
    [(prompt, tokens)] = answers(model, [parts], tokens=4)
    assert prompt == inputs["input_ids"][0].tolist()
    assert [token for token, _ in tokens] == ids
    assert "red" in model.tokenizer.decode(ids).lower()
