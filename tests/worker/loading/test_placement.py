"""--device, and the GPU path's loading as far as it goes without a card."""

import pytest
import torch

from harness.models.checkpoints import served
from tests.support.cuda.pretend_gpu import add_cards
from tokenloom_service.findings import Fault
from tokenloom_worker.loading.placement import choose_placement


@pytest.mark.parametrize("device", ["gpu", "mps", "cuda:x", "cuda:99"])
def test_a_device_that_is_not_there_is_refused_by_name(tiny_checkpoint, device):
    with pytest.raises(Fault, match=f"--device {device} "):
        served(tiny_checkpoint, device=device)


@pytest.fixture
def two_cards(monkeypatch):
    add_cards(monkeypatch)


def test_the_workers_of_one_serve_spread_over_the_cards_and_share_their_memory(two_cards):
    def placed(device="auto", place=0):
        placement = choose_placement(device, neighbours=3, place=place)
        return str(placement.device), placement.free_bytes()

    assert [placed(place=n) for n in range(3)] == [
        ("cuda:0", 300),
        ("cuda:1", 700),
        ("cuda:0", 300),
    ]
    assert placed(device="cuda:1") == ("cuda:1", 166)
    assert not choose_placement("cpu").on_gpu


def test_each_split_worker_takes_a_run_of_cards(two_cards, monkeypatch):
    def first_card(device="auto", **options):
        return choose_placement(device, ranks=2, **options)

    with pytest.raises(Fault, match="--tensor-parallel 2 needs GPUs 1 to 2, and 2 are visible"):
        first_card(device="cuda:1")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 5)
    assert [first_card(neighbours=3, place=n).device.index for n in range(3)] == [0, 2, 0]
    assert str(first_card(device="cuda:3").of_rank(1).device) == "cuda:4"


def test_an_old_card_is_passed_over_unless_it_was_asked_for(two_cards, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: (7, 5))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: "Tesla T4")

    assert not (placement := choose_placement("auto")).on_gpu
    assert "Tesla T4" in placement.warning.message
    with pytest.raises(Fault, match="older than Ampere"):
        choose_placement("cuda")
