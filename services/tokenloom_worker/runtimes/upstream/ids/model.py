"""A model whose text the worker handles, and whose tokens an outside engine draws."""

import hashlib
import json

from tokenloom.internal.parameters import LLAMA_CPP, SGLANG, VLLM
from tokenloom.internal.upstream import UPSTREAM_ARCHITECTURE
from tokenloom.v1 import model_pb2 as pb
from tokenloom_worker.loading.tokenizing.tokenizer_only import TextFiles
from tokenloom_worker.runtimes.upstream.connection import Connection
from tokenloom_worker.runtimes.upstream.discovery import Upstream
from tokenloom_worker.runtimes.upstream.errors import Disagreement
from tokenloom_worker.runtimes.upstream.ids.completions import Sglang, Vllm
from tokenloom_worker.runtimes.upstream.ids.dialect import SAMPLING, Dialect
from tokenloom_worker.runtimes.upstream.ids.llama_cpp import LlamaCpp

_DIALECTS: dict[str, type[Dialect]] = {LLAMA_CPP: LlamaCpp, VLLM: Vllm, SGLANG: Sglang}


class IdModel:
    """Make it off the event loop, since that reads the whole vocabulary."""

    backend = None

    def __init__(self, files: TextFiles, connection: Connection, upstream: Upstream) -> None:
        assert files.text.chat_format
        self.tokenizer = files.text.tokenizer
        self.chat_format = files.text.chat_format
        self.engine = upstream.engine
        self.dialect = _DIALECTS[upstream.engine.name](connection, upstream, self.tokenizer)
        self.info = info = pb.Model()
        info.CopyFrom(upstream.info)
        info.architecture = UPSTREAM_ARCHITECTURE
        info.vocab_size = min(files.vocab_size, upstream.info.vocab_size or files.vocab_size)
        if (needed := max([*files.end_ids, *self.chat_format.example_ids])) >= info.vocab_size:
            raise Disagreement(f"it has {info.vocab_size} tokens, and a chat needs token {needed}")
        info.context_length = self._context_length(files, upstream)
        info.end_token_ids[:] = files.end_ids
        # The weights are out of sight, and their file may have another name at each replica.
        template, vocabulary = self.chat_format.template.source, files.text.pretrained.get_vocab()
        parts = ["upstream", info.names[0], vocabulary, template, files.end_ids]
        digest = hashlib.sha256(json.dumps(parts, sort_keys=True).encode())
        info.model_fingerprint = digest.hexdigest()[:16]
        info.capabilities[:] = self._capabilities(upstream)
        info.defaults.CopyFrom(files.defaults)
        info.defaults.MergeFrom(upstream.info.defaults)  # what llama.cpp was started with
        for name in SAMPLING:
            if not self.dialect.honours(name):
                info.defaults.ClearField(name)  # type: ignore[arg-type]

    def _context_length(self, files: TextFiles, upstream: Upstream) -> int:
        if not (length := upstream.info.context_length or files.positions):
            raise Disagreement("it tells no context length, which --max-model-len can give")
        return min(length, (upstream.listed.max_model_len or length) - self.dialect.spare_context)

    def _capabilities(self, upstream: Upstream) -> list["pb.Capability.ValueType"]:
        sees = pb.CAPABILITY_IMAGES in upstream.info.capabilities
        continues = pb.CAPABILITY_RESUME_TEXT in upstream.info.capabilities
        present = {
            pb.CAPABILITY_COMPLETION: True,
            pb.CAPABILITY_CHAT: True,
            pb.CAPABILITY_TOKENIZE: True,
            pb.CAPABILITY_RESUME: True,
            pb.CAPABILITY_UPDATE: True,
            pb.CAPABILITY_EMBED: pb.CAPABILITY_EMBED in upstream.info.capabilities,
            pb.CAPABILITY_RERANK: pb.CAPABILITY_RERANK in upstream.info.capabilities,
            pb.CAPABILITY_OUTPUT_FORMAT: bool(self.info.end_token_ids),
            pb.CAPABILITY_TOOLS: bool(self.info.end_token_ids),
            pb.CAPABILITY_LOGPROBS: True,
            pb.CAPABILITY_REASONING: self.chat_format.thinks,
            # Only the engine can turn an image into tokens, so such a chat goes as text.
            pb.CAPABILITY_IMAGES: sees,
            pb.CAPABILITY_RESUME_TEXT: sees and continues,
        }
        return [capability for capability, holds in present.items() if holds]
