"""Loading and running the tower, and what happens when either fails."""

import asyncio
import io
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from PIL import Image

from harness.cluster import eventually
from harness.models.checkpoints import edit_weights, logits_after, served
from harness.models.vision import message, picture, save_vision_checkpoint
from tokenloom import TokenloomError
from tokenloom.internal.images import check_chat
from tokenloom.v1 import generate_pb2 as pb
from tokenloom_worker.engine.thread import ModelThread
from tokenloom_worker.fairness import Owner
from tokenloom_worker.models.vision.pieces import Crew, InPieces
from tokenloom_worker.runtimes.native.images.features import Features
from tokenloom_worker.runtimes.pipeline.prepare import prepare
from tokenloom_worker.runtimes.pipeline.text_model import TextModel

PROJECTOR = "multi_modal_projector.linear_2.weight"


def test_pieces_give_torchs_result_with_the_same_bits_on_any_number_of_threads():
    torch.manual_seed(0)
    x, weight, bias = torch.randn(300, 2100), torch.randn(4200, 2100) / 50, torch.randn(4200)
    mask = torch.rand(1, 1, 2100, 2100) > 0.1

    def model():
        heads = torch.nn.functional.linear(x, weight, bias).view(1, -1, 2100, 100)[:, :2]
        return torch.nn.functional.scaled_dot_product_attention(heads, heads, heads, attn_mask=mask)

    def in_pieces(threads):
        (crew := Crew(threads)).enlist()
        with torch.inference_mode(), InPieces(crew, nullcontext):
            return model()

    before = torch.get_num_threads()
    with ThreadPoolExecutor(1) as thread:
        alone, shared = thread.map(in_pieces, (1, 3))
    assert torch.equal(alone, shared)
    assert torch.allclose(alone, model(), atol=1e-3)
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(torch.get_num_threads).result() == before


@pytest.mark.parametrize(
    "layer",
    [torch.nn.GELU("tanh"), torch.nn.LayerNorm(512), torch.nn.Conv2d(3, 4, 16, stride=16)],
    ids=["activation", "norm", "patches"],
)
def test_other_slow_operations_pause_between_pieces_too(layer):
    x, pauses = torch.randn(6, 3, 512, 512), []
    with torch.inference_mode():
        with InPieces(Crew(1), lambda: pauses.append(True)):
            pieced = layer(x)
        assert len(pauses) >= 3
        assert torch.allclose(pieced, layer(x), atol=1e-5)


def without_projector(folder):
    edit_weights(folder, lambda weights: weights.pop(next(n for n in weights if PROJECTOR in n)))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (without_projector, "1 of its tower's tensors are missing"),
        (lambda folder: (folder / "preprocessor_config.json").write_text("{"), "preprocessor_conf"),
    ],
    ids=["tower", "processor"],
)
def test_a_damaged_vision_half_leaves_text_served_and_is_named(tmp_path, caplog, damage, cause):
    reference = save_vision_checkpoint(tmp_path, "llava")
    damage(tmp_path)
    model, ids = served(tmp_path), [1, 40, 41]

    expected = reference(torch.tensor([ids])).logits[0, -1]
    assert logits_after(model, ids) == pytest.approx(expected.numpy(), abs=1e-3)
    assert cause in caplog.text
    with pytest.raises(TokenloomError, match=cause):
        check_chat(pb.Chat(messages=[message(picture())]), model.info)


@pytest.fixture
def tower(tmp_path):
    """`ask` encodes a picture, beside an idle engine. `layer` is the tower's last."""
    save_vision_checkpoint(tmp_path, "llava")
    text, engine = TextModel(served(tmp_path)), ModelThread(print)
    engine.start(lambda: engine.run_commands(wait=True))
    features = Features(text.images, engine, free_bytes=8 * 2**30)

    async def ask(seed, caller="a"):
        start = pb.Start(spec={"chat": {"messages": [message(picture(seed))]}}, caller=caller)
        prepared = prepare(start, text)
        sequence = prepared.sequence
        sequence.owner = Owner(caller, str(seed))
        [found] = (
            await features.gather(sequence, sequence.images.images, prepared.image_files)
        ).values()
        return found

    layer = text.images.vision.tower._model.multi_modal_projector
    yield SimpleNamespace(ask=ask, layer=layer, engine=engine, reader=text.images)
    features.close()
    engine.stop()


def test_a_chat_with_too_many_pixels_is_refused_before_any_is_decoded(tower):
    Image.new("1", (8192, 8192)).save(file := io.BytesIO(), "PNG")
    header = file.getvalue()[:200]  # decoding it would fail in another way
    with pytest.raises(TokenloomError, match=r"images\[16\].* pixels in all") as refusal:
        tower.reader.encode(pb.Chat(messages=[message(*[header] * 17)]))
    assert refusal.value.reason == "image_too_large"


def test_a_failure_in_the_tower_is_named_and_fails_only_its_request(tower):
    async def run():
        with (
            tower.layer.register_forward_hook(lambda *_: 1 / 0),
            pytest.raises(TokenloomError, match=r"images\[0\]: ZeroDivisionError") as failure,
        ):
            await tower.ask(1)
        assert failure.value.reason == "model_failed"
        assert (await tower.ask(1)).shape == (36, 1, 48)

    asyncio.run(run())


def test_endless_encodings_hold_up_no_step_or_other_caller_and_end_with_their_requests(tower):
    entered, left = [], []

    def endless_twice(*_):
        if len(entered) < 2:
            entered.append(True)
            try:
                while True:
                    torch.ones(1)
            finally:
                left.append(True)

    async def run():
        tower.layer.register_forward_hook(endless_twice)
        endless = [asyncio.create_task(tower.ask(*own)) for own in ((1, "a"), (2, "b"))]
        await asyncio.to_thread(eventually, lambda: len(entered) == 2)
        await asyncio.wrap_future(tower.engine.submit(nullcontext))
        queued = asyncio.create_task(tower.ask(3, "a"))
        await asyncio.sleep(0)
        assert await asyncio.wait_for(tower.ask(3, "c"), 60) is await queued
        assert not left
        for task in endless:
            task.cancel()
        await asyncio.to_thread(eventually, lambda: len(left) == 2)

    asyncio.run(run())
