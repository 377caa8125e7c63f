"""Builds each rank's part of a model, and connects the ranks."""

from collections.abc import Callable
from typing import TypeVar

import torch

from tokenloom_worker.ranks.followers import Followers
from tokenloom_worker.ranks.group import Ranks

Part = TypeVar("Part")


def start_ranks(
    count: int,
    device: torch.device,
    build_own: Callable[[Ranks], Part],
    build_other: Callable[[Ranks], tuple[Part, torch.device]],
) -> Part:
    """Returns rank 0's part. `build_other` is pickled, and runs in each of the other processes."""
    if count == 1:
        return build_own(Ranks())
    followers = Followers(count)
    try:
        followers.send(build_other)
        part = build_own(ranks := Ranks(0, count, followers))
        followers.wait_until_ready()
        followers.send("connect")
        ranks.connect(followers.rendezvous_fd, device)
    except BaseException:
        followers.stop()
        raise
    return part
