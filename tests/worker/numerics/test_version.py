"""The bits may change only together with numerics.VERSION."""

import pytest

from harness.models.checkpoints import served
from tests.worker.numerics import outputs
from tokenloom_worker import numerics
from tokenloom_worker.engine.sampling import sampler
from tokenloom_worker.models.families import FAMILIES
from tokenloom_worker.models.recording import attention

RECORD = "run `python -m tests.worker.numerics.outputs`"
# Each has kernels of its own to compile.
SLOW = {*outputs.ENCODED, "int4", "bfloat16 cache", "int8 cache"} - {"Q4_K", "Q6_K"}


@pytest.mark.parametrize(
    "case", [pytest.param(c, marks=[pytest.mark.slow] * (c in SLOW)) for c in outputs.CASES]
)
def test_the_outputs_are_those_recorded_for_this_version(case):
    recorded, remedy = outputs.recorded(), f"Raise numerics.VERSION, and {RECORD}."
    if case == outputs.GPU_CODE:
        remedy += " If no bit can have changed, delete its line in recorded.json instead."

    assert case in recorded, f"Version {numerics.VERSION} has no record of this: {RECORD}."
    assert outputs.digest(case) == recorded[case], f"This has changed. {remedy}"


def test_every_family_has_a_recorded_output():
    families = {module.rpartition(".")[2] for module in FAMILIES.values()}
    assert families - set(outputs.CASES) == {"llama"}  # which the formats' cases use


def test_a_slight_change_to_the_sampler_or_the_decoder_is_noticed(monkeypatch):
    weigh, rotate = sampler.softmax_numerators, attention.rotations
    monkeypatch.setattr(sampler, "softmax_numerators", lambda x, top, t: weigh(x, top, t * 1.001))
    monkeypatch.setattr(attention, "rotations", lambda *given: rotate(*given) * (1 + 2**-23))

    assert outputs.digest("draws") != outputs.recorded()["draws"]
    assert outputs.digest("float32") != outputs.recorded()["float32"]


@pytest.mark.parametrize("engine", ["tuned", "transformers"])
def test_the_version_is_part_of_numerics_id(tiny_checkpoint, monkeypatch, engine):
    before = served(tiny_checkpoint, engine=engine).info
    monkeypatch.setattr(numerics, "VERSION", numerics.VERSION + 1)

    after = served(tiny_checkpoint, engine=engine).info

    assert after.numerics_id != before.numerics_id
    assert after.model_fingerprint == before.model_fingerprint
