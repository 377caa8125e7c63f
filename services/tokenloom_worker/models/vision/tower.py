"""A checkpoint's vision tower and projector, in transformers' own model with no text layers."""

import copy
import hashlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from importlib.metadata import version
from typing import Any

import numpy as np
import torch
import transformers
from torch.nn import functional

from tokenloom_worker.batch import Floats
from tokenloom_worker.checkpoint import mismatches
from tokenloom_worker.checkpoint.tensors import TensorSource, unread_state_dict
from tokenloom_worker.models.hf.torch_step import torch_step
from tokenloom_worker.models.spec import UnsupportedError
from tokenloom_worker.models.vision.pieces import Crew, InPieces

_REVISION = 1  # raise it for any change in this package that can alter a bit
_STUB_VOCABULARY = 8


class Tower:
    def __init__(self, model: Any, threads: int) -> None:
        self._model = model.base_model
        self._arguments = inspect.signature(self._model.get_image_features).parameters
        self._crew = Crew(threads)
        self.device: torch.device = model.device

    def encode(self, inputs: Mapping[str, Any], pause: Callable[[], None]) -> Floats:
        """One image's `PlacedImage.features`. torch keeps to one thread on the caller's after."""
        self._crew.enlist()
        with torch_step(self.device, by_default=False), InPieces(self._crew, pause):
            given = {
                name: self._tensor(value)
                for name, value in inputs.items()
                if name in self._arguments
            }
            output = self._model.get_image_features(**given, return_dict=True)
            parts = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
            return torch.stack(list(map(_rows, parts)), dim=1).float().cpu().numpy()

    def coordinates(self, is_image: Any, grids: Sequence[Any]) -> tuple[Any, int]:
        """`PromptImages.coordinates` and `shift`, for a model whose RoPE has several axes."""
        kinds = torch.from_numpy(is_image.astype(np.int64))[None]
        coordinates, shift = self._model.get_rope_index(
            kinds, mm_token_type_ids=kinds, image_grid_thw=torch.tensor(np.concatenate(grids))
        )
        return coordinates[:, 0].T.numpy(), int(shift)

    def numerics(self) -> str:
        """What the features' bits depend on. A sample shows which kernels this processor gets."""
        self._crew.enlist()
        x = self._tensor(np.random.default_rng(0).standard_normal((1, 2, 300, 520), np.float32))
        with torch_step(self.device, by_default=False):
            x = functional.gelu(functional.linear(functional.layer_norm(x, [520]), x[0, 0, :64]))
            x = functional.scaled_dot_product_attention(x, x, x)
            x = functional.conv2d(x, x[:, :, :16, :16], stride=16)
        sample = hashlib.sha256(x.float().cpu().numpy().tobytes()).hexdigest()
        libraries = map(version, ("numpy", "pillow", "torch", "transformers"))
        return " ".join([str(_REVISION), *libraries, str(self._model.dtype), sample])

    def _tensor(self, value: Any) -> torch.Tensor:
        tensor = torch.as_tensor(np.asarray(value), device=self.device)
        return tensor.to(self._model.dtype, copy=True) if tensor.is_floating_point() else tensor


def read_without_text(
    config: Any, source: TensorSource, dtype: torch.dtype, device: torch.device
) -> Any:
    """Raises UnsupportedError if the tower's tensors are not all there."""
    model_class = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)]
    tables = ("embed_tokens", "lm_head")
    state = unread_state_dict(source)
    model, report = model_class.from_pretrained(
        None,
        config=without_text(config),
        state_dict={n: t for n, t in state.items() if not any(table in n for table in tables)},
        dtype=dtype,
        output_loading_info=True,
        ignore_mismatched_sizes=True,
        generation_config=transformers.GenerationConfig(),
    )
    text = next(name for name, module in model.named_modules() if module is model.get_decoder())
    weights = model.requires_grad_(False).eval().named_parameters()
    faults = {
        "missing": report["missing_keys"],
        "misshapen": [name for name, *_ in report["mismatched_keys"]],
        "not finite": [n for n, w in weights if w.numel() and not _is_finite(w)],
    }
    for fault, names in faults.items():
        if own := sorted(name for name in names if not name.startswith((f"{text}.", "lm_head."))):
            raise UnsupportedError(f"{len(own)} of its tower's tensors are {fault}, as {own[0]} is")
    return model.to(device)


def without_text(config: Any) -> Any:
    config = copy.deepcopy(config)
    text = config.get_text_config(decoder=True)
    sizes = dict.fromkeys(("vocab_size", "vocab_size_per_layer_input"), _STUB_VOCABULARY)
    for name, value in (sizes | {"num_hidden_layers": 0, "pad_token_id": None}).items():
        if hasattr(text, name):
            setattr(text, name, value)
    for part in (config, text):
        vars(part).pop("quantization_config", None)  # a TensorSource widens what it reads
    if getattr(config, "audio_config", None):
        config.audio_config = None
    return config


def _is_finite(weight: torch.Tensor) -> bool:
    return bool(mismatches.extremes(weight).isfinite().all())


def _rows(features: Any) -> torch.Tensor:
    """Models give a tensor or a list of them, for each image or for each tile."""
    parts = [features] if torch.is_tensor(features) else features
    return torch.cat([part.reshape(-1, part.shape[-1]) for part in parts])
