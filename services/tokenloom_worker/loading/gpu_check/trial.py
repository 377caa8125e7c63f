"""What the kernels are tried with: everything that decides which of them a worker compiles."""

import copy
import json
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from tokenloom_worker.numerics import dtype_name


@dataclass(frozen=True)
class Trial:
    config: Any  # transformers', of the whole model
    device: torch.device  # the CPU stands for Triton's interpreter
    dtype: torch.dtype
    step_tokens: int
    int8: bool = False
    vocab_size: int | None = None  # tokens that can be drawn, if the tokenizer has fewer

    def two_layers(self) -> Any:
        """The config with only two layers, of different kinds if the model has several."""
        text = (config := copy.deepcopy(self.config)).get_text_config(decoder=True)
        text.num_hidden_layers = 2
        if kinds := getattr(text, "layer_types", None):
            text.layer_types = [*dict.fromkeys(kinds), kinds[0]][:2]
        return config

    def to_json(self) -> str:
        names = {"device": str(self.device), "dtype": dtype_name(self.dtype)}
        return json.dumps(vars(self) | names | {"config": self.config.to_dict()})

    @classmethod
    def from_json(cls, text: str) -> "Trial":
        fields = json.loads(text)
        fields["config"] = transformers.AutoConfig.for_model(**fields["config"])
        fields["device"] = torch.device(fields["device"])
        fields["dtype"] = getattr(torch, fields["dtype"])
        return cls(**fields)
