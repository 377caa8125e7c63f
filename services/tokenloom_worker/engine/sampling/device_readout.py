"""Samples and scores a whole step on the GPU, and waits for the GPU once."""

import time
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from tokenloom_worker.batch import Floats
from tokenloom_worker.engine.outputs import NOT_FINITE, Dropped, Sampled
from tokenloom_worker.engine.sampling.adjustments import adjustments_for
from tokenloom_worker.engine.sampling.device_sampler import DeviceSampler, Draw, ScoreOrder
from tokenloom_worker.engine.sampling.readout import Readout, scored_positions, with_rows
from tokenloom_worker.engine.sampling.scores import Score
from tokenloom_worker.engine.sequence import GuideError, Plan, Sequence
from tokenloom_worker.kernels.cuda.graph import CudaGraph
from tokenloom_worker.kernels.cuda.sampling import NON_FINITE
from tokenloom_worker.models.hf.torch_step import torch_step


class DeviceRunner:
    def __init__(self, graph: CudaGraph, vocab_size: int) -> None:
        self._graph = graph
        self._sampler = DeviceSampler(graph.device, vocab_size, graph.sampled)
        self._sampled_at: dict[object, int] = {}

    def launch(self, plan: Plan) -> None:
        with torch_step():
            self._graph.launch([chunk for _, chunk in plan], self._sampled_at)

    def read_out(self, plan: Plan) -> Readout:
        draws: list[Draw] = []
        scores: list[ScoreOrder] = []
        failures: dict[int, Dropped] = {}
        picks: list[tuple[int, int]] = []  # a row and a token, for each logit that is wanted itself
        self._sampled_at = {}
        for sequence, chunk, rows in with_rows(plan):
            if not sequence.still_wants(chunk):
                continue
            picks += ((rows[-1], id_) for id_ in sequence.picked_ids if chunk.wants_logits)
            top = sequence.top_logprobs
            for position in filter(None, scored_positions(sequence, chunk)):  # none for token 0
                row = rows[position - 1 - chunk.start]
                scores.append(ScoreOrder(row, top or 0, token_id=sequence.token_ids[position]))
            self._sampled_at[sequence] = len(draws)
            started = time.thread_time() if sequence.guide else None
            for index, row in enumerate(rows[-1 - chunk.drafted :] if chunk.wants_logits else ()):
                try:
                    adjustments = adjustments_for(sequence, chunk.draft[:index])
                except GuideError as error:
                    failures[row] = Dropped("grammar_failed", str(error))
                    break
                if top is not None:
                    scores.append(ScoreOrder(row, top, draw=len(draws)))
                draws.append(Draw(row, sequence.params, adjustments))
            if started is not None:
                sequence.sampling_seconds = time.thread_time() - started
        with torch_step():
            logits = self._graph.logits
            results = [self._sampler.draw(logits, draws), *self._sampler.score(logits, scores)]
            results.append(self._graph.states.float())
            if picks:
                at = self._graph.device.send(np.array(picks, np.int64))
                results.append(logits[at[:, 0], at[:, 1]].float())
            return _Readout(self._graph, results, draws, scores, picks, failures)


class _Results(NamedTuple):
    token_ids: NDArray[Any]  # [draws]
    score_ids: NDArray[Any]  # [scores, a token and its alternatives]
    logprobs: Floats  # of score_ids
    states: Floats
    picked: Floats = np.empty(0, np.float32)


class _Readout:
    def __init__(
        self,
        graph: CudaGraph,
        results: list[torch.Tensor],
        draws: list[Draw],
        scores: list[ScoreOrder],
        picks: list[tuple[int, int]],
        failures: dict[int, Dropped],
    ) -> None:
        self._wait = graph.device.fetch(*results)
        self._picks = {pick: index for index, pick in enumerate(picks)}
        self._draws = {draw.row: index for index, draw in enumerate(draws)}
        self._scores = {order.row: index for index, order in enumerate(scores)}
        self._failures = failures

    @cached_property
    def _results(self) -> _Results:
        return _Results(*self._wait())

    @property
    def states(self) -> Floats:
        return self._results.states

    def token(self, row: int, sequence: Sequence) -> Sampled | Dropped:
        if row in self._failures:
            return self._failures[row]
        if (token_id := int(self._results.token_ids[self._draws[row]])) == NON_FINITE:
            return NOT_FINITE
        top = sequence.top_logprobs
        return Sampled(token_id, None if top is None else self.score(row, token_id, top))

    def logits(self, row: int, picked_ids: tuple[int, ...]) -> tuple[float, ...]:
        return tuple(float(self._results.picked[self._picks[row, id_]]) for id_ in picked_ids)

    def score(self, row: int, token_id: int, top: int) -> Score | None:
        at = self._scores[row], slice(top + 1)
        ids, logprobs = self._results.score_ids[at].tolist(), self._results.logprobs[at].tolist()
        if np.isnan(logprobs[0]):
            return None
        return Score(token_id, logprobs[0], tuple(map(Score, ids[1:], logprobs[1:])))
