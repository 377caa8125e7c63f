"""A checkpoint that has been found and checked, but whose weights have not been read."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
import transformers

from tokenloom_service.findings import Finding
from tokenloom_worker import progress
from tokenloom_worker.checkpoint import mismatches, pretrained
from tokenloom_worker.checkpoint.adapter import apply_adapter
from tokenloom_worker.checkpoint.config import Kind, auto_class
from tokenloom_worker.checkpoint.faults import blaming
from tokenloom_worker.checkpoint.files import WeightFiles
from tokenloom_worker.checkpoint.quant import quantised
from tokenloom_worker.checkpoint.resolve import Source

if TYPE_CHECKING:
    from tokenloom_worker.checkpoint.gguf.model import GgufModel


@dataclass(frozen=True)
class StoredModel:
    """Rank 0 sends this to the other ranks, so that all ranks read the same files alike."""

    source: Source
    config: Any
    kind: Kind
    files: list[WeightFiles]  # the model's, then an adapter's
    dtype: torch.dtype | None  # to load it in. None keeps a quantised checkpoint's own
    trust_remote_code: bool
    gguf: "GgufModel | None" = None  # the first of `files`, for a GGUF model
    as_stored: bool = False  # matrices keep their stored types, where the kernels take those

    @cached_property
    def widened_to(self) -> torch.dtype | None:
        """What quantised weights become as they are loaded. None if they stay as they are."""
        with blaming("weights", f"the quantization_config in {self.source.folder}"):
            if not quantised.is_widened(self.config):
                return None
        return self.dtype or self.config.dtype or self.files[0].dtype

    @cached_property
    def whole_bytes(self) -> int:
        """The memory that `read_whole` needs."""
        if not self.widened_to:
            return self.files[0].bytes_in(None if quantised.method_of(self.config) else self.dtype)
        with blaming("config", f"this {self.config.model_type} config"):
            count = quantised.count_weights(self._auto_class(), self.config, self.trust_remote_code)
        return count * self.widened_to.itemsize

    def read_whole(self, device: torch.device) -> tuple[Any, list[Finding]]:
        """Loads a transformers model, with its adapter, onto `device` a tensor at a time."""
        auto, files = self._auto_class(), self.files[0]
        config = quantised.widening(self.config) if self.widened_to else self.config
        with progress.reading("loading the weights", sum(p.stat().st_size for p in files.paths)):
            model, findings = pretrained.read_model(
                auto, self.source.folder, config, files, self.dtype, self.trust_remote_code, device
            )
        if self.source.adapter:
            model, adapter_findings = apply_adapter(model, self.source.adapter, self.files[1])
            findings += adapter_findings
        weights = (pair for pair in model.named_parameters() if not pair[1].is_meta)
        non_finite_names = [
            name for name, w in weights if not mismatches.extremes(w).isfinite().all()
        ]
        return model, findings + mismatches.non_finite(non_finite_names, model.dtype, files.dtype)

    def _auto_class(self) -> Any:
        """Qwen3.5's causal class is its text half, but most adapters are trained on the whole."""
        whole = transformers.AutoModelForImageTextToText
        in_adapter = (name for files in self.files[1:] for name in files.tensors)
        if type(self.config) in whole._model_mapping and any(
            ".language_model." in name for name in in_adapter
        ):
            return whole
        return auto_class(self.config, self.kind)
