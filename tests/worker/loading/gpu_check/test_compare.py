"""The check finds faults in the kernels, and raises no false alarm."""

import copy
import re

import pytest
import torch
import transformers

pytest.importorskip("triton")

from harness.models.checkpoints import tiny_model
from tests.support.cuda.gpu import DEVICE, gpu_graph
from tests.worker.models.families.published import PUBLISHED
from tests.worker.models.families.test_published import shrunk
from tokenloom_worker.batch import Chunk
from tokenloom_worker.engine.sampling.device_sampler import DeviceSampler
from tokenloom_worker.kernels.cuda import attention, attention_plan, layout, linear
from tokenloom_worker.kernels.formats import WeightFormat
from tokenloom_worker.loading.gpu_check import compare, draws, random_model
from tokenloom_worker.loading.gpu_check.trial import Trial
from tokenloom_worker.loading.layer_check.outcome import Verdict
from tokenloom_worker.models.families import decoder_spec
from tokenloom_worker.models.trial import relative_error
from tokenloom_worker.models.weights import DecoderWeights

pytestmark = pytest.mark.triton

SMALL = {"num_attention_heads": 2, "num_key_value_heads": 1, "intermediate_size": 30}
ON_GPUS = ("Qwen3-VL-2B", "Ministral-8B", "Mistral-Small-3.1", "phi-4")


class Skipped:
    """A kernel that does nothing."""

    def __getitem__(self, grid):
        return lambda *_, **__: None


@pytest.fixture
def short_parts(monkeypatch):
    """So that 20 tokens are a split context. In float32, heads of 128 have tiles of 16 keys."""
    for module in (attention, attention_plan, layout):
        monkeypatch.setattr(module, "SPLIT", 16)
    monkeypatch.setattr(random_model, "_DISTINCT_TOKENS", 101)
    config = tiny_model("qwen3", head_dim=128, tie_word_embeddings=True, **SMALL).config
    return Trial(config, DEVICE, torch.float32, step_tokens=20, int8=True)


@pytest.mark.slow
def test_a_fault_in_joining_a_split_context_is_found(short_parts, monkeypatch):
    monkeypatch.setattr(attention, "merge", Skipped())

    outcome = compare.compare(short_parts, print)

    assert outcome.verdict == Verdict.DIFFERS and "the logits" in outcome.detail


@pytest.mark.slow
def test_a_fault_in_only_the_smallest_tile_is_found(short_parts, monkeypatch):
    multiply = linear.multiply

    def drop_a_column(x, matrix, out, count, most_rows, *rest, **more):
        multiply(x, matrix, out, count, most_rows, *rest, **more)
        if most_rows <= 16:
            out[:, 3] = 0

    monkeypatch.setattr(linear, "multiply", drop_a_column)

    outcome = compare.compare(short_parts, print)

    assert outcome.verdict == Verdict.DIFFERS and "in a step of 10 tokens" in outcome.detail


def test_the_steps_reach_every_tile_of_every_card():
    ids, matrix = [0] * 1300, linear.Matrix(torch.empty(16384, 4096, device="meta"), None, None, 1)
    rows = [sum(len(c.token_ids) for c in step) for step in compare._steps(ids, 1280, 1280)]

    def tiles(counts):
        return {
            linear.choose_tile(n, matrix, torch.bfloat16, large) for n in counts for large in (0, 1)
        }

    assert tiles(rows) == tiles(range(1, 1281))


def test_a_wrong_draw_or_score_is_found(monkeypatch):
    graph = gpu_graph(tiny_model(num_hidden_layers=1, **SMALL), step_tokens=16)
    graph.forward([Chunk([5], 0, [0], True)])
    score = DeviceSampler.score
    monkeypatch.setattr(DeviceSampler, "score", lambda *a: ((s := score(*a))[0], s[1] + 0.01))
    assert draws.wrong_draw(graph, 250) == "the log-probabilities are wrong"

    monkeypatch.setattr(DeviceSampler, "_adjust", lambda *_: None)
    assert re.match(r"with penalties, token \d+ is drawn where", draws.wrong_draw(graph, 250))


@pytest.mark.parametrize("name", ON_GPUS)
def test_both_sides_find_their_weights_in_two_layers_of_a_published_config(name):
    values = PUBLISHED[name].config
    config = transformers.AutoConfig.for_model(**copy.deepcopy(values))
    trial = Trial.from_json(Trial(config, DEVICE, torch.bfloat16, 16).to_json())
    assert decoder_spec(trial.config) == (whole := decoder_spec(config))

    spec = decoder_spec(two := trial.two_layers())
    tensors = random_model.RandomTensors(two, trial)
    weights = DecoderWeights(spec, tensors, trial.dtype, lambda _: WeightFormat.INT8)

    assert len(spec.layers) == 2 and not weights.findings()
    assert {a.window for a in spec.attentions()} == {a.window for a in whole.attentions()}
    trial = Trial(transformers.AutoConfig.for_model(**shrunk(values)), DEVICE, torch.bfloat16, 16)
    assert compare._reference_logits(trial.two_layers(), trial, [7, 300]).isfinite().all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_transformers_own_rounding_is_well_within_the_tolerance(dtype):
    """It rounds more often than the kernels do, whose bfloat16 the interpreter cannot run."""
    model = tiny_model(dtype=dtype, hidden_size=192, intermediate_size=256, head_dim=64)
    trial, ids = Trial(model.config, DEVICE, dtype, 16), list(range(200))
    tensors = random_model.RandomTensors(model.config, trial)
    model.load_state_dict({name: tensors.read(name) for name in tensors.shapes})

    rounded = model(torch.tensor([ids])).logits[0].float()

    exact = compare._reference_logits(model.config, trial, ids)
    assert 0 < relative_error(rounded, exact) < compare.TOLERANCES[dtype] / 3
