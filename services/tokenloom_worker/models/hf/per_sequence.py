"""Any causal transformers model, one sequence at a time, each with the model's own cache."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers.generation.utils import ALL_CACHE_NAMES

from tokenloom_worker.batch import Chunk, Floats, ForeignNetwork, History
from tokenloom_worker.models.hf.caches import ModelsOwnCache
from tokenloom_worker.models.hf.image_inputs import Stretch, position_ids, showing
from tokenloom_worker.models.hf.torch_step import joined, last_states, torch_step


@dataclass
class Progress:
    computed: int = 0
    cache: dict[str, Any] = field(default_factory=dict)  # under the name that the model gives it

    def advance(self, computed: int, output: Any) -> None:
        self.computed = computed
        self.cache = {name: output[name] for name in ALL_CACHE_NAMES if name in output}


def length_dependent_rotaries(model: Any) -> list[Any]:
    """Modules whose RoPE changes with the length of the sequence, and which remember it."""
    kinds = ((module, str(getattr(module, "rope_type", ""))) for module in model.modules())
    return [module for module, kind in kinds if "dynamic" in kind or "longrope" in kind]


class PerSequence(ForeignNetwork):
    """Calls the model as `generate` does: the prompt in one pass, then a token at a time.

    With `takes_chunks`, its cache is known to take several tokens at once too, so a long prompt
    need not hold other streams up.
    """

    def __init__(self, model: Any, takes_chunks: bool = False) -> None:
        self._model = model
        self._takes_chunks = takes_chunks
        self._arguments = inspect.signature(model.forward).parameters
        self._rotaries = {
            m: (dict(vars(m)), dict(m._buffers)) for m in length_dependent_rotaries(model)
        }
        self._states: list[torch.Tensor] = []
        self.cache = ModelsOwnCache(model)

    def allocate_cache(self, blocks: int, window_blocks: int | None = None, slots: int = 1) -> None:
        pass

    def forward(self, chunks: Sequence[Chunk]) -> Floats:
        logits, self._states = [], []
        with torch_step(self._model.device):
            for chunk in chunks:
                own_logits, own_states = self._run_chunk(chunk)
                if chunk.logit_rows:
                    logits.append(torch.cat(own_logits)[-chunk.logit_rows :])
                if chunk.wants_states:
                    self._states.append(torch.cat(own_states)[-len(chunk.token_ids) :])
            return joined(logits)

    def final_states(self) -> Floats:
        return joined(self._states)

    def _run_chunk(self, chunk: Chunk) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        """The logits and the states of each pass."""
        sequence, logits, states = chunk.sequence, [], []
        assert sequence
        sequence.state = sequence.state if chunk.start else Progress()
        for end in self._pass_ends(chunk, sequence):
            count = end - sequence.state.computed
            rows = count if chunk.wants_all_logits else 1
            output = self._run(chunk, sequence, end, rows)
            logits.append(output.logits[0, -rows:].clone())
            if chunk.wants_states:
                states.append(last_states(output)[-count:])
        return logits, states

    def _pass_ends(self, chunk: Chunk, sequence: History) -> Sequence[int]:
        if self._takes_chunks:
            return [chunk.end]
        if sequence.state.computed:
            return range(sequence.state.computed + 1, chunk.end + 1)
        # A resumed answer is replayed token by token only where one pass would give other keys.
        first = sequence.prompt_tokens if self._rotaries else len(sequence.token_ids)
        if chunk.end < first and not (chunk.wants_states or chunk.wants_all_logits):
            return []
        return range(min(first, chunk.end), chunk.end + 1)

    def _run(self, chunk: Chunk, sequence: History, end: int, rows: int) -> Any:
        progress: Progress = sequence.state
        for module, (attributes, buffers) in self._rotaries.items():  # forget other sequences
            module.__dict__ = attributes | {"_buffers": dict(buffers)}
        ids = torch.tensor([list(sequence.token_ids[:end])])
        optional = {"position_ids": torch.arange(end)[None], "logits_to_keep": rows}
        inputs = self._model.prepare_inputs_for_generation(
            ids,
            next_sequence_length=end - progress.computed if progress.cache else None,
            attention_mask=torch.ones_like(ids),
            use_cache=True,
            is_first_iteration=not progress.computed,
            **{name: value for name, value in optional.items() if name in self._arguments},
            **progress.cache,
        )
        given = inputs.get("input_ids", ids)
        stretches = [Stretch(chunk.images, end - given.shape[1], end)]
        if chunk.images and chunk.images.coordinates is not None:
            inputs["position_ids"] = position_ids(stretches)
        with showing(self._model, stretches, given):
            output = self._model(
                **inputs, return_dict=True, output_hidden_states=chunk.wants_states
            )
        progress.advance(end, output)
        return output
