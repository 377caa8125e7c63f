"""The worker's options. This module stays light, for `--help`."""

import os
import signal
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from tokenloom_service.process import ServiceError
from tokenloom_service.settings import (
    Group,
    MeshServer,
    Scope,
    Traced,
    grace_option,
    option,
    option_names,
    port_option,
    reader_timeout_option,
    registry_option,
)
from tokenloom_worker.checkpoint.lora.entries import AdapterEntry, parse_adapters
from tokenloom_worker.text.chat.templating.built_in_templates import BUILT_IN

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
NO_TOKENIZER = "none"
# `serve` tells a worker that has loaded to take its lease, and to leave with no time limit.
JOIN_SIGNAL, LEAVE_SIGNAL = signal.SIGUSR1, signal.SIGUSR2
CPU_MAX_RUNNING, GPU_MAX_RUNNING = 64, 256
# The most that a step takes beyond one token for each running generation. More would read the
# weights less often, but they are a small part of such a step's time already.
_CPU_PREFILL_TOKENS, _GPU_PREFILL_TOKENS = 128, 1024
_LOADING = Scope.MODEL | Scope.OWN_ENGINE  # the scope of most options on how to load a model
_TOKENIZER_OPTIONS = ("revision", "chat_template", "trust_remote_code")  # which --tokenizer uses


@dataclass(frozen=True, kw_only=True)
class WorkerSettings(Traced, MeshServer):
    model: str
    registry: str = registry_option()
    port: int = port_option(21002, "The gRPC port.", "WORKER")
    advertise: str | None = option(
        None,
        "Where others reach this worker. Default: where it listens.",
        scope=Scope.SET_BY_SERVE,
        metavar="HOST:PORT",
        group=Group.NETWORK,
    )
    name: str | None = option(
        None,
        "Names to serve the model under. Default: MODEL and its last path component.",
        metavar="NAME,...",
        group=Group.MODEL,
    )
    upstream: str | None = option(
        None,
        "Serve MODEL through this OpenAI-compatible server, instead of loading it.",
        secret=True,
        metavar="URL",
        group=Group.UPSTREAM,
    )
    upstream_api_key: str | None = option(
        None,
        "The key that the upstream server demands.",
        secret=True,
        group=Group.UPSTREAM,
        metavar="KEY",
    )
    tokenizer: str | None = option(
        None,
        "With --upstream, the hub id or folder of the model's tokenizer, so that streams survive "
        "faults. none exchanges text with the server. Default: found by the model's name.",
        metavar="MODEL|none",
        group=Group.UPSTREAM,
    )
    revision: str | None = option(
        None,
        "A hub model's branch, tag or commit.",
        scope=_LOADING,
        group=Group.MODEL,
        metavar="REVISION",
    )
    base_model: str | None = option(
        None,
        "An adapter's base, in place of the one that it names.",
        scope=_LOADING,
        metavar="MODEL[@REVISION]",
        group=Group.MODEL,
    )
    adapters: str | None = option(
        None,
        "LoRA adapters of MODEL. Each is served as a model of its own, on one copy of the weights.",
        scope=Scope.OWN_ENGINE,
        metavar="[NAME=]PATH_OR_ID[@REVISION],...",
        group=Group.MODEL,
    )
    device: str = option(
        "auto",
        "Where the model runs. auto takes a GPU if there is one.",
        scope=_LOADING,
        metavar="auto|cpu|cuda[:N]",
        group=Group.ENGINE,
    )
    engine: Literal["auto", "tuned", "transformers"] = option(
        "auto",
        "What runs the model. auto takes the tuned decoder where it can, and otherwise "
        "transformers. A first start compares some layers of the two, on a GPU too.",
        scope=_LOADING,
        group=Group.ENGINE,
    )
    tensor_parallel: int = option(
        1,
        "Split the model between this many processes, each with a GPU of its own if any.",
        scope=_LOADING | Scope.SAME_ANSWERS,
        min=1,
        group=Group.ENGINE,
    )
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = option(
        "auto",
        "The precision of the weights. auto keeps the one that they are stored in.",
        scope=_LOADING,
        group=Group.ENGINE,
    )
    quantize: Literal["none", "int8", "int4"] = option(
        "none",
        "int8 halves a 16-bit model's memory, and speeds it up, for a little accuracy. "
        "On a CPU, int4 almost halves it again, and loses more.",
        scope=_LOADING,
        group=Group.ENGINE,
    )
    speculate: int = option(
        8,
        "The most tokens guessed ahead from the context. It changes no answer. 0 is off.",
        scope=Scope.OWN_ENGINE,
        min=0,
        max=64,
        group=Group.ENGINE,
    )
    max_images: int | None = option(
        None,
        "The most images in a request. With 0, a vision model's tower is not loaded.",
        scope=Scope.OWN_ENGINE,
        min=0,
        group=Group.MODEL,
    )
    chat_template: str | None = option(
        None,
        f"A Jinja file, or one of {', '.join(BUILT_IN)}. Default: the checkpoint's.",
        scope=_LOADING,
        metavar="FILE|NAME",
        group=Group.MODEL,
    )
    trust_remote_code: bool = option(
        False,
        "Run Python code that comes with the checkpoint.",
        scope=_LOADING | Scope.SAME_ANSWERS,
        group=Group.MODEL,
    )
    threads: int | None = option(
        None,
        "Compute threads. Default: one for each core.",
        scope=_LOADING | Scope.SAME_ANSWERS,
        min=1,
        group=Group.ENGINE,
    )
    max_model_len: int | None = option(
        None,
        "The context length, in tokens. Default: the model's.",
        scope=Scope.MODEL,
        min=2,
        group=Group.MEMORY,
    )
    kv_cache_gb: float | None = option(
        None,
        "The KV cache's size, in GiB. Default: 25% of the available memory, or 85% of a GPU's.",
        scope=_LOADING | Scope.SAME_ANSWERS,
        min=0,
        group=Group.MEMORY,
        metavar="GIB",
    )
    kv_cache_dtype: Literal["auto", "float16", "bfloat16", "float32", "int8"] = option(
        "auto",
        "The precision of cached keys and values. On a CPU, auto is float16, or float32 beside "
        "float32 weights. A GPU and transformers keep the weights' dtype.",
        scope=_LOADING,
        group=Group.MEMORY,
    )
    weight_cache_gb: float = option(
        64.0,
        "The most disk space, in GiB, for packed weights. They make later starts quick, and "
        "replicas share them. 0 is off.",
        scope=Scope.MODEL | Scope.SAME_ANSWERS,
        min=0,
        group=Group.MEMORY,
        metavar="GIB",
    )
    kv_copy_share: float = option(
        0.25,
        "The share of the KV cache that may hold copies of other replicas' long contexts, so that "
        "their streams resume at once after a crash. 0 neither keeps such copies nor sends any.",
        scope=Scope.OWN_ENGINE,
        min=0,
        max=1,
        group=Group.MEMORY,
        metavar="FRACTION",
    )
    max_running: int | None = option(
        None,
        "The most generations in a batch. Default: 64, 256 on a GPU, or an upstream's slots.",
        min=1,
        max=4096,
        group=Group.LIMITS,
    )
    max_waiting: int = option(
        512,
        "The most generations that may wait for a place in the batch.",
        min=0,
        group=Group.LIMITS,
    )
    reader_timeout: float = reader_timeout_option()
    stall_timeout: float = option(
        120.0,
        "An engine step or a silent upstream counts as stuck after this long.",
        min=1,
        group=Group.LIMITS,
    )
    grace_period: float = grace_option()
    neighbours: int = option(
        1, "How many workers share this machine.", scope=Scope.SET_BY_SERVE, min=1, hidden=True
    )
    place: int = option(0, "Which of them this is.", scope=Scope.SET_BY_SERVE, min=0, hidden=True)
    supervised: bool = option(
        False,
        "It is one of `serve`'s, and takes no lease until it is told to.",
        scope=Scope.SET_BY_SERVE,
        hidden=True,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        names_a_tokenizer = self.tokenizer not in (None, "", NO_TOKENIZER)
        if self.upstream is None:
            if names_a_tokenizer:
                raise ServiceError("--tokenizer needs --upstream: a checkpoint brings its own")
            return
        for name in option_names(self, Scope.OWN_ENGINE):
            if names_a_tokenizer and name in _TOKENIZER_OPTIONS:
                continue
            value = getattr(self, name)
            # An image may set --device cpu for all its workers, and this worker uses no GPU.
            if value != getattr(WorkerSettings, name) and (name, value) != ("device", "cpu"):
                raise ServiceError(
                    f"--{name.replace('_', '-')} cannot be used with --upstream, where the "
                    "other server loads and runs the model. Set it there."
                )

    def names(self) -> list[str]:
        if not (names := _names(self.model, self.name)):
            raise ServiceError("the model needs a printable name: give one with --name")
        return names

    def adapter_names(self) -> dict[AdapterEntry, list[str]]:
        """Each adapter's names, the main one first. An alias that two share names neither."""
        own, named = self.names(), {}
        taken = {own[0]}
        for entry in parse_adapters(self.adapters):
            if not (names := _names(entry.model, entry.name)):
                raise ServiceError(f"the adapter {str(entry)!r} needs a printable name")
            if names[0] in taken:
                raise ServiceError(f"--adapters: two models would be named {names[0]}")
            taken.add(names[0])
            named[entry] = names
        uses = Counter(name for names in (own, *named.values()) for name in names)
        return {e: [ns[0], *(n for n in ns[1:] if uses[n] == 1)] for e, ns in named.items()}

    def batch_limits(self, on_gpu: bool) -> tuple[int, int]:
        """The most generations in a step, and the most tokens."""
        running = self.max_running or (GPU_MAX_RUNNING if on_gpu else CPU_MAX_RUNNING)
        return running, running + (_GPU_PREFILL_TOKENS if on_gpu else _CPU_PREFILL_TOKENS)


def _names(model: str, given: str | None) -> list[str]:
    """Empty unless all are printable."""
    if given:
        names = [name.strip() for name in given.split(",")]
    else:
        path = model.rstrip("/")
        names = [path, Path(os.path.abspath(path)).name]  # noqa: PTH100 (a link keeps its name)
    names = list(dict.fromkeys(filter(None, names)))
    return names if all(name.isprintable() for name in names) else []
