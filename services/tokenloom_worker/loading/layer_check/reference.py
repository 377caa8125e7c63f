"""Some of a model's layers in transformers, which builds them and loads them by its own names."""

import copy
import os
from collections.abc import Collection, Hashable, Sequence
from typing import Any

import torch
import transformers

from tokenloom_worker.batch import Floats
from tokenloom_worker.checkpoint.config import Kind, auto_class
from tokenloom_worker.checkpoint.tensors import TensorSource, unread_state_dict

# Lists in a config that the model reads for each layer, and that a layer itself may not keep.
_LAYER_LISTS = ("layer_types", "no_rope_layers")


class Reference:
    def __init__(
        self, config: Any, tensors: TensorSource, device: torch.device | str = "cpu"
    ) -> None:
        self._tensors, self._device = tensors, torch.device(device)
        with torch.device("meta"):
            self._outline = auto_class(config, Kind.CAUSAL).from_config(copy.deepcopy(config))
        self._layers = self._outline.get_decoder().layers

    def kind_of(self, index: int) -> Hashable:
        """Equal for layers that transformers builds alike."""
        config = self._outline.config.get_text_config(decoder=True)
        listed = [values[index] for key in _LAYER_LISTS if (values := getattr(config, key, None))]
        shapes = [(name, weight.shape) for name, weight in self._layers[index].named_parameters()]
        settings = [
            (name, key, value)
            for name, module in self._layers[index].named_modules()
            for key, value in vars(module).items()
            if isinstance(value, int | float | str) and not key.endswith(("_idx", "_index"))
        ]
        return (*listed, *shapes, *settings)

    def loading_bytes(self, layers: Collection[int]) -> int:
        """In float32, with a second copy of one layer while its experts are stacked."""
        sizes = [sum(w.numel() for w in self._layers[index].parameters()) for index in layers]
        return 4 * int(sum(sizes) + max(sizes))

    def logits(
        self, layers: Collection[int], token_ids: Sequence[int], strides: Sequence[int]
    ) -> list[Floats]:
        """The logits after each token, for each distance between the tokens' positions."""
        model, ids = self._load(layers), torch.tensor([token_ids], device=self._device)
        places = torch.arange(len(token_ids), device=self._device)[None]
        # Without a mask, each gap in the positions would be taken for the start of a sequence.
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "use_cache": False}
        with torch.inference_mode():
            outputs = (model(**inputs, position_ids=places * stride) for stride in strides)
            return [output.logits[0].cpu().numpy() for output in outputs]

    def _load(self, layers: Collection[int]) -> Any:
        os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"  # loader threads would hold all tensors
        model, report = _with_only(type(self._outline), layers).from_pretrained(
            None,
            config=copy.deepcopy(self._outline.config),
            state_dict=unread_state_dict(self._tensors),
            dtype=torch.float32,
            device_map={"": self._device},
            use_kernels=False,  # or transformers would fetch kernels from the hub
            attn_implementation="eager",  # the others may skip a cap on the scores
            experts_implementation="eager",  # the others take only some widths
            generation_config=transformers.GenerationConfig(),
            output_loading_info=True,
        )
        if missing := report["missing_keys"]:  # transformers has made up values for them
            raise LookupError(f"transformers finds no weights for {min(missing)}")
        return model.eval()


class _Skipped(torch.nn.Module):
    def forward(self, hidden_states: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        return hidden_states


def _with_only(model_class: Any, layers: Collection[int]) -> Any:
    """The layers keep their numbers, so the config and the stored names apply as they are."""

    def build(model: Any, config: Any) -> None:
        model_class.__init__(model, config)
        decoder = model.get_decoder()
        for index in set(range(len(decoder.layers))) - set(layers):
            decoder.layers[index] = _Skipped()
        if model.base_model is not decoder:  # skip the towers for images and sound
            for name, module in model.base_model.named_children():
                if module is not decoder:
                    setattr(model.base_model, name, _Skipped())

    # transformers looks up how to convert tensors by the class's name and module.
    members = {"__init__": build, "__module__": model_class.__module__}
    return type(model_class.__name__, (model_class,), members)
