"""A sequence classifier, as an encoder whose vectors are its logits."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tokenloom_worker.batch import Floats
from tokenloom_worker.models.encoder import Batch
from tokenloom_worker.models.hf.encoders.encoder import Encoder, padded
from tokenloom_worker.models.hf.torch_step import joined, torch_step

Head = Callable[[Any, Tensor], Any]  # takes the model, and its first tokens' [inputs, 1, width]


def _one_module(model: Any, states: Tensor) -> Any:
    return model.classifier(states)


# What follows the tuned encoder, by `model_type`.
_HEADS: dict[str, Head] = {
    "bert": lambda model, states: model.classifier(model.bert.pooler(states)),
    "camembert": _one_module,
    "distilbert": lambda model, states: model.classifier(model.pre_classifier(states[:, 0]).relu()),
    "mpnet": _one_module,
    "roberta": _one_module,
    "xlm-roberta": _one_module,
}


@dataclass(frozen=True)
class Classifier(Encoder):
    @property
    def head(self) -> Head | None:
        """None if only the whole model can compute its logits."""
        is_stock = type(self.module).__module__.startswith("transformers.models.")
        return _HEADS.get(self.module.config.model_type) if is_stock else None

    def embed(self, inputs: Batch) -> Floats:
        """[inputs, labels]"""
        if self.tuned and (head := self.head):
            states = self.tuned.states(inputs, self.types_of(inputs), first_only=True)
            with torch_step():
                return joined([head(self.module, torch.stack(states))])
        # A decoder's head finds an input's last token by the pad token.
        pad_id = getattr(self.module.config.get_text_config(), "pad_token_id", None)
        if pad_id is None and len(inputs) > 1:
            return np.concatenate([self.embed([ids]) for ids in inputs])
        masks = [[1] * len(ids) for ids in inputs]
        given = {"input_ids": padded(inputs, pad_id or 0), "attention_mask": padded(masks)}
        if types := self.types_of(inputs):
            given["token_type_ids"] = padded(types)
        device = next(self.module.parameters()).device
        with torch_step(device):
            output = self.module(**{name: rows.to(device) for name, rows in given.items()})
            return joined([output.logits.float().cpu()])
