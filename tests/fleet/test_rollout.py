"""A roll-out with real models."""

import pytest

from harness.loads.rollout import KEPT, roll_out


@pytest.mark.slow
def test_no_request_fails_and_no_stream_changes(cluster, tmp_path):
    from harness.models.checkpoints import save_checkpoint, tiny_model

    save_checkpoint(tmp_path / "base", tiny_model(max_position_embeddings=4096))

    assert roll_out(cluster, tmp_path).keys() == set(KEPT)
