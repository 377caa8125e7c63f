"""A split model whose ranks are threads, which start at once where processes take seconds."""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch

from tokenloom_worker.loading.backends import tuned
from tokenloom_worker.ranks.group import Ranks


class ThreadRanks(Ranks):
    def __init__(self, index, count, shared):
        super().__init__(index, count)
        self.barrier, self.offered, self.graphs = shared

    def everywhere(self, work, part, *arguments):
        with ThreadPoolExecutor(self.count) as pool:
            return list(pool.map(lambda graph: work(graph, *arguments), self.graphs))[0]  # noqa: RUF015

    def join(self, part, whole):
        self.offered[self.index] = part
        self.barrier.wait(60)
        whole.copy_(torch.cat(self.offered, dim=1)[:, : whole.shape[1]])
        self.barrier.wait(60)


def use_threads(monkeypatch):
    def start_ranks(count, device, build_own, build_other):
        if count == 1:
            return build_own(Ranks())
        shared = threading.Barrier(count), [None] * count, (graphs := [])
        graphs.append(build_own(ThreadRanks(0, count, shared)))
        graphs += [build_other(ThreadRanks(index, count, shared))[0] for index in range(1, count)]
        return graphs[0]

    monkeypatch.setattr(tuned, "start_ranks", start_ranks)
