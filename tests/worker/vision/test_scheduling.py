"""The scheduler with images, over a cache that checks every read."""

import random

import pytest

from harness.checked_cache import cache_spec
from tests.support.engine.cache_rig import Rig, text
from tokenloom_worker.engine.outputs import Sampled
from tokenloom_worker.prompt_images import PlacedImage, PromptImages


def test_a_sequence_waits_only_for_images_that_the_cache_lacks():
    rig, first = Rig(cache_spec()), PlacedImage(b"one", [range(2, 30)], "features")
    rig.add(text(0, 40), images=PromptImages([first]))
    rig.finish()
    assert first.features is None

    same, new = PlacedImage(b"one", [range(2, 30)]), PlacedImage(b"two", [range(42, 70)])
    other = PlacedImage(b"other", [range(2, 30)])
    for images, lacking in (([same, new], [new]), ([other], [other])):
        sequence = rig.add(text(0, 80), images=PromptImages(images))
        assert not rig.scheduler.schedule() and not rig.scheduler.has_work
        assert rig.scheduler.lacking == {sequence: lacking}


@pytest.mark.parametrize("seed", range(20))
def test_tokens_that_see_each_other_share_a_chunk_however_few_the_windows(seed):
    rng = random.Random(seed)
    rig = Rig(cache_spec(window=20), windows=rng.choice([6, 7, 9, 40]), running=3, step=43)
    for number in range(5):
        starts = rng.randrange(30), rng.randrange(70, 90)
        images = [PlacedImage(b"", [range(start, start + 40)], "features") for start in starts]
        rig.add(text(number, 135), max_tokens=1, images=PromptImages(images, both_ways=True))

    for _ in range(500):
        for sequence, chunk in rig.step():
            assert not sequence.images.run_cut_at(chunk.end)
    assert all([type(output) for output in own] == [Sampled] for own in rig.outputs.values())
