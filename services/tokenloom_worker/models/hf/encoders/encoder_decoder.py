"""T5, BART and their kin: the prompt goes to the encoder, and the answer comes from the decoder."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tokenloom_worker.batch import Chunk, Floats, ForeignNetwork, History
from tokenloom_worker.models.hf.caches import ModelsOwnCache
from tokenloom_worker.models.hf.per_sequence import Progress
from tokenloom_worker.models.hf.torch_step import joined, torch_step


@dataclass
class _Progress(Progress):
    encoded: Any = None


def decoder_prefix(config: Any, generation_config: dict[str, Any]) -> list[int]:
    """The tokens that every answer starts from."""

    def declared(key: str) -> list[int]:
        values = (generation_config.get(key), getattr(config, key, None))
        return [value for value in values if isinstance(value, int)][:1]

    if start := declared("decoder_start_token_id") or declared("bos_token_id"):
        return start + declared("forced_bos_token_id")
    raise ValueError("its configs name no decoder_start_token_id")


class EncoderDecoder(ForeignNetwork):
    def __init__(self, model: Any, prefix: list[int]) -> None:
        self._model = model
        self._prefix = prefix
        self.cache = ModelsOwnCache(model)

    def allocate_cache(self, blocks: int, window_blocks: int | None = None, slots: int = 1) -> None:
        pass

    def forward(self, chunks: Sequence[Chunk]) -> Floats:
        logits = []
        with torch_step(self._model.device):
            for chunk in chunks:
                assert chunk.sequence
                if chunk.end >= chunk.sequence.prompt_tokens:  # the encoder needs all of it
                    row = self._run(chunk.sequence, chunk.end)
                    logits += [row] if chunk.wants_logits else []
            return joined(logits)

    def final_states(self) -> Floats:
        raise NotImplementedError("its embeddings come from the encoder alone")

    def _run(self, sequence: History, end: int) -> torch.Tensor:
        if sequence.state is None:
            prompt = torch.tensor([list(sequence.token_ids[: sequence.prompt_tokens])])
            sequence.state = _Progress(encoded=self._model.get_encoder()(input_ids=prompt))
        progress: _Progress = sequence.state
        ids = [*self._prefix, *sequence.token_ids[sequence.prompt_tokens : end]]
        output = self._model(
            encoder_outputs=progress.encoded,
            decoder_input_ids=torch.tensor([ids[progress.computed if progress.cache else 0 :]]),
            use_cache=True,
            **progress.cache,
        )
        progress.advance(len(ids), output)
        last: torch.Tensor = output.logits[0, -1:].clone()
        return last
