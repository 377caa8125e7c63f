"""A GGUF model in the place of a checkpoint's folder: its weights, configs and tokenizer."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from gguf import LlamaFileType

from tokenloom_service.findings import SETUP, Fault, Finding
from tokenloom_worker.checkpoint.defaults import default_parameters
from tokenloom_worker.checkpoint.faults import COPY_AGAIN, blaming
from tokenloom_worker.checkpoint.files import SURVEY_THREADS, Summary, WeightFiles
from tokenloom_worker.checkpoint.gguf.architectures import config_of
from tokenloom_worker.checkpoint.gguf.file import GgufFile
from tokenloom_worker.checkpoint.gguf.header import GgufTensor
from tokenloom_worker.checkpoint.gguf.ollama import in_llama_cpps_terms
from tokenloom_worker.checkpoint.gguf.survey import survey
from tokenloom_worker.checkpoint.gguf.tensors import GgufTensors
from tokenloom_worker.checkpoint.gguf.tokenizer import build_tokenizer
from tokenloom_worker.checkpoint.gguf.vocabulary import Vocabulary
from tokenloom_worker.checkpoint.quant.as_q8_0 import FIT_Q8_0
from tokenloom_worker.checkpoint.quant.encodings import Encoding
from tokenloom_worker.checkpoint.tensors import unread_state_dict
from tokenloom_worker.numerics import dtype_name

# From the keys under general.sampling to those of generation_config.json.
_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
_NOT_MODELS = {
    "adapter": "Merge it into its base with llama-export-lora, or serve the PEFT adapter.",
    "imatrix": "Give the model's own file.",
    "mmproj": "Give the model's own file.",
}


class GgufModel(WeightFiles):
    """`tensors` has transformers' names and shapes. Only the headers are read at first."""

    def __init__(self, path: Path) -> None:
        self._file = file = GgufFile(path)
        self.path, self.paths = file.path, file.paths
        self._stored, file.metadata = file.metadata, in_llama_cpps_terms(file.metadata)
        if (kind := str(file.metadata.get("general.type"))) in _NOT_MODELS:
            message = f"{path} is not a model: its general.type is {kind}"
            raise Fault("files", message, _NOT_MODELS[kind], SETUP)
        if not file.tensors:
            raise Fault("files", f"{path} holds no tensors", "Give the model's own file.")
        with blaming("config", f"the metadata of {path}", we_parse=True):
            self._config, source = config_of(file), GgufTensors(file)
        origins, shapes = source.origins, source.shapes
        # The file's own tensors, from which each of transformers' is made.
        self.parts = {name: [file.tensors[n] for n in o.names] for name, o in origins.items()}
        self.tensors = {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}
        self.path_of = {name: parts[0].path for name, parts in self.parts.items()}

    @property
    def dtype(self) -> torch.dtype:
        """The matrices' dtype. For quantised matrices it is bfloat16, which cannot overflow."""
        return self._commonest().dtype or torch.bfloat16

    @property
    def is_quantised(self) -> bool:
        return not all(tensor.dtype for tensor in self._file.tensors.values())

    @property
    def label(self) -> str:
        """The quantisation, as it usually stands in the file's name."""
        commonest = self._commonest()
        if commonest.dtype:
            return dtype_name(commonest.dtype)
        named = (t for t in LlamaFileType if t == self._file.metadata.get("general.file_type"))
        name = next((t.name for t in named if t.name.startswith("MOSTLY_")), commonest.type.name)
        return name.removeprefix("MOSTLY_")

    @property
    def reading_bytes(self) -> int:
        """Floats are held in float32 while a matrix is packed. A stack is read entry by entry."""
        source = GgufTensors(self._file)
        return max(
            sum(part.nbytes for part in self.parts[name]) // math.prod(tensor.shape[:-2])
            if source.encoding(name) and not any(p.type.name in FIT_Q8_0 for p in self.parts[name])
            else 4 * math.prod(tensor.shape[-2:])
            for name, tensor in self.tensors.items()
        )

    def stored_config(self) -> dict[str, Any]:
        """The file's own metadata, which does not change between releases of tokenloom."""
        architecture = self._stored["general.architecture"]
        return {k: v for k, v in self._stored.items() if k.startswith(f"{architecture}.")}

    def read_config(self) -> Any:
        with blaming("config", f"the metadata of {self.path}", we_parse=True):
            return transformers.AutoConfig.for_model(**self._config)

    def generation_config(self) -> dict[str, Any]:
        """What generation_config.json would hold."""
        with self._reading_the_tokenizer() as vocabulary:
            config: dict[str, Any] = {"eos_token_id": vocabulary.end_ids()}
            if suppressed := vocabulary.array("suppress_tokens", int):
                config["suppress_tokens"] = suppressed
        for key, name in _SAMPLING.items():
            if (value := self._file.metadata.get(f"general.sampling.{key}")) is not None:
                # 0.7 is stored as the nearest float32.
                config[name] = float(f"{value:.6g}") if isinstance(value, float) else value
        try:
            default_parameters(config)
        except Fault as fault:
            message = fault.finding.message.replace("generation_config.json", "general.sampling")
            remedy = "Remove that value, with gguf-new-metadata."
            raise Fault("config", f"in {self.path}, {message}", remedy) from fault
        return config

    def read_tokenizer(self) -> tuple[Any, list[Finding]]:
        with self._reading_the_tokenizer() as vocabulary:
            return build_tokenizer(vocabulary, self._file.metadata)

    def source(self, encoded: bool) -> GgufTensors:
        """Unless `encoded`, the source offers every matrix only as floats."""
        return GgufTensors(self._file) if encoded else _Widened(self._file)

    def survey(self, threads: int) -> dict[str, Summary]:
        return survey(self._file, min(threads, SURVEY_THREADS))

    @contextmanager
    def state_dict(self, dtype: torch.dtype) -> Iterator[dict[str, Any]]:
        yield unread_state_dict(self.source(encoded=False))

    def _commonest(self) -> GgufTensor:
        """A tensor of the type that holds the most weights."""
        weights: Counter[int] = Counter()
        for tensor in self._file.tensors.values():
            weights[tensor.type] += math.prod(tensor.shape)
        return max(self._file.tensors.values(), key=lambda tensor: weights[tensor.type])

    @contextmanager
    def _reading_the_tokenizer(self) -> Iterator[Vocabulary]:
        with blaming("tokenizer", f"the tokenizer in {self.path}", COPY_AGAIN):
            yield Vocabulary(self._file.metadata)


class _Widened(GgufTensors):
    def encoding(self, name: str) -> Encoding | None:
        return None
