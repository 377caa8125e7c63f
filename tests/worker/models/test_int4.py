"""--quantize int4."""

import gguf
import numpy as np
import pytest
import torch

from harness.models.checkpoints import logits_after, save_checkpoint, served, tiny_model
from tokenloom_worker.kernels.quantize import quantize_int4


def rounded(weight):
    codes, scales, zeros = quantize_int4(weight)
    return ((codes - zeros[..., None]) * scales[..., None]).flatten(1)[:, : weight.shape[1]]


@pytest.mark.parametrize("freedom", [3.0, 1000.0], ids=["heavy tails", "normal"])
def test_it_rounds_less_than_q4_0_in_as_many_bytes(freedom):
    weight = np.random.default_rng(0).standard_t(freedom, (256, 512)).astype(np.float32)
    kind = gguf.GGMLQuantizationType.Q4_0
    theirs = gguf.dequantize(gguf.quantize(weight, kind), kind)

    ours = rounded(torch.from_numpy(weight)).numpy()

    assert np.std(ours - weight) < 0.95 * np.std(theirs - weight)


@pytest.mark.slow
def test_it_computes_with_the_rounded_weights(tmp_path):
    model, ids = tiny_model(), list(range(5, 25))
    loaded = served(save_checkpoint(tmp_path, model), quantize="int4")
    for name, weight in model.named_parameters():
        if name.endswith("_proj.weight"):
            weight.copy_(rounded(weight))

    expected = model(torch.tensor([ids])).logits[0, -1].numpy()

    assert np.std(logits_after(loaded, ids) - expected) < 0.05 * expected.std()
    assert loaded.info.dtype == "int4"
