"""The real worker around a network that follows a script, and starts in a second.

    python -m harness.stub_worker [worker options] [--step-seconds S] [--weights W] ...

The last `script(...)` in a prompt steers its answer. Otherwise the logits are a
pseudo-random function of all its tokens, and those are read back through the paged cache.
"""

import json
import os
import threading
import time
import zlib
from dataclasses import replace
from types import SimpleNamespace
from typing import Annotated

import jinja2
import numpy as np
import typer

from harness.brake import Brake
from harness.checked_cache import CheckedCache, cache_spec
from harness.models import vocabulary
from harness.models.vocabulary import CONTROL, END_OF_TURN, EOS, TOKENS
from tokenloom.v1 import model_pb2
from tokenloom_cli.options import build, with_options
from tokenloom_cli.processes.service import run_service
from tokenloom_service.findings import Finding
from tokenloom_worker.batch import BLOCK_TOKENS, blocks_for
from tokenloom_worker.checkpoint.defaults import default_parameters
from tokenloom_worker.host.life_cycle import run_worker
from tokenloom_worker.kernels.cpu.sampling.softmax import softmax_numerators
from tokenloom_worker.kv_cache import CacheSpec, LayerGroup, Pool
from tokenloom_worker.loading.loaded import EngineConfig, LoadedModel, Scoring
from tokenloom_worker.server import runtime_for
from tokenloom_worker.settings import WorkerSettings
from tokenloom_worker.text.chat.format import ChatFormat
from tokenloom_worker.text.chat.templating.templates import JinjaTemplate
from tokenloom_worker.text.scoring.template_pairs import PairTemplate, TemplatePairs
from tokenloom_worker.text.tokenizer import Tokenizer

OPEN, CLOSE = b"<<", b">>"
CUE = b"\xfeassistant\n"  # with <|im_start|> as a byte


def script(say=None, seconds=0, fault=None, after=0):
    """A prompt whose answer is `say`, text or ids, then EOS, at `seconds` a step.

    After `after` tokens, `fault` strikes: "oom" (once), "nan", "raise", "hang" or "exit".
    """
    say = vocabulary.byte_ids(say) if isinstance(say, str) else say
    steps = {"say": say, "seconds": seconds, "fault": fault, "after": after}
    return f"<<{json.dumps({k: v for k, v in steps.items() if v}, separators=(',', ':'))}>>"


class TokenCache:
    """Keeps each token in place of its keys and values, so a wrong block changes the answer."""

    spec = CacheSpec((LayerGroup(layers=1, token_values=1),), "int32", 4)

    def __init__(self, blocks):
        self.tokens = np.zeros((blocks, BLOCK_TOKENS), np.int32)

    def export_block(self, block, pool=Pool.FULL):
        return self.tokens[block].tobytes()

    def import_block(self, block, data, pool=Pool.FULL):
        self.tokens[block] = np.frombuffer(data, np.int32)

    def run(self, chunk):
        """Returns the tokens up to the chunk's end."""
        for position, token in enumerate(chunk.token_ids, chunk.start):
            self.tokens[chunk.blocks[position // BLOCK_TOKENS], position % BLOCK_TOKENS] = token
        return self.tokens[chunk.blocks].ravel()[: chunk.end]


class ScriptedNetwork:
    def __init__(self, blocks, step_seconds=0.0, width=16, token_seconds=0.0):
        self.width = width
        self.cache = TokenCache(blocks)
        self.step_seconds, self.token_seconds = step_seconds, token_seconds
        self.ran_out_of_memory = False
        self.brake = Brake()

    def forward(self, chunks):
        self.brake.before_step()
        rows, self.seconds = [], self.step_seconds
        self.state_ids = [id_ for chunk in chunks if chunk.wants_states for id_ in chunk.token_ids]
        for chunk in chunks:
            history = self.cache.run(chunk)
            for end in range(chunk.end - chunk.logit_rows, chunk.end):
                rows.append(self.logits(history[: end + 1]))
        self.seconds += self.token_seconds * sum(len(chunk.token_ids) for chunk in chunks)
        if self.seconds:
            time.sleep(self.seconds)
        return np.array(rows, np.float32).reshape(-1, len(TOKENS))

    def final_states(self):
        return np.sin(np.outer(self.state_ids, np.arange(1, self.width + 1)), dtype=np.float32)

    def logits(self, history):
        logits = np.random.default_rng(zlib.crc32(history.tobytes())).normal(0, 2, len(TOKENS))
        logits[: len(CONTROL)] = -30
        raw = (history - len(CONTROL)).astype(np.uint8).tobytes()  # a byte for each token
        end = raw.rfind(b"}" + CLOSE)
        start = raw.rfind(OPEN + b"{", 0, max(end, 0))
        if not 0 <= start < end:
            return logits
        steps = json.loads(raw[start + len(OPEN) : end + 1])
        prompt_end = end + 1 + len(CLOSE)
        if (cue := raw.find(CUE, prompt_end)) >= 0:
            prompt_end = cue + len(CUE)
        position = len(history) - prompt_end
        self.seconds = max(self.seconds, steps.get("seconds", 0))
        if position >= steps.get("after", 0):
            self.strike(steps.get("fault"), logits)
        if position >= 0 and (say := steps.get("say")):
            logits[say[position] if position < len(say) else EOS] = 60
        return logits

    def strike(self, fault, logits):
        if fault == "oom" and not self.ran_out_of_memory:
            self.ran_out_of_memory = True
            raise MemoryError
        if fault == "nan":
            logits[7] = np.nan
        if fault == "raise":
            raise RuntimeError("scripted fault")
        if fault == "hang":
            threading.Event().wait()
        if fault == "exit":
            os._exit(9)


def load(settings, step_seconds, weights, numerics, blocks, width, thinks=True, token_seconds=0):
    source = vocabulary.CHATML if thinks else vocabulary.CHATML.partition("#}")[2]
    template = jinja2.Template(source, keep_trailing_newline=True)
    pretrained = SimpleNamespace(
        backend_tokenizer=(core := vocabulary.sentencepiece_like()),
        added_tokens_decoder=core.get_added_tokens_decoder(),
        get_vocab=core.get_vocab,
        convert_ids_to_tokens=core.id_to_token,
        bos_token_id=vocabulary.BOS,
        unk_token_id=0,
        all_special_tokens=[],
        get_chat_template=lambda: source,
        apply_chat_template=lambda turns, **_: template.render(messages=turns, bos_token="<s>"),
    )
    tokenizer = Tokenizer(pretrained)
    info = model_pb2.Model(
        names=settings.names(),
        context_length=settings.max_model_len or 4096,
        vocab_size=len(TOKENS),
        model_fingerprint=weights or settings.model,
        numerics_id=numerics,
        capabilities=model_pb2.Capability.values()[1 : model_pb2.CAPABILITY_IMAGES],
        defaults=default_parameters({}),
        end_token_ids=[EOS, END_OF_TURN],
        embedding_dimensions=width,
    )
    blocks = blocks or 16 * blocks_for(info.context_length)
    softmax_numerators(np.zeros(1, np.float32), 0, 1)  # compiles it
    network = ScriptedNetwork(blocks, step_seconds, width, token_seconds)
    chat_format = ChatFormat(JinjaTemplate(pretrained), tokenizer)
    # A real backend's module would import torch, which takes seconds.
    ranks = SimpleNamespace(lost=lambda: None, count=1)
    backend = SimpleNamespace(
        network=network, encoder=None, device_runner=None, ranks=ranks, vision=None
    )
    max_running, step_tokens = settings.batch_limits(on_gpu=False)
    return LoadedModel(
        info=info,
        tokenizer=tokenizer,
        chat_format=chat_format,
        backend=backend,
        engine=EngineConfig(cache_blocks=blocks, max_running=max_running, step_tokens=step_tokens),
        on_gpu=False,
        non_finite=Finding("generation", "the model gives NaN or infinite values"),
    )


def with_scores(model):
    """Gives a loaded stub scores: how much likelier "y" is than "n". It has one label, YES."""
    template = jinja2.Template(vocabulary.CHATML)
    pretrained = SimpleNamespace(apply_chat_template=lambda t, **_: template.render(messages=t))
    pairs = TemplatePairs(PairTemplate(pretrained, ""), model.tokenizer)
    model.info.capabilities.extend([model_pb2.CAPABILITY_RERANK, model_pb2.CAPABILITY_CLASSIFY])
    scoring = Scoring(
        pairs=pairs,
        texts=SimpleNamespace(alone=lambda text, cutting: pairs.beside("?", "", cutting)(text)),
        labels=["YES"],
        pair_activation=np.tanh,
        label_activation=np.tanh,
        instruction="",
        max_tokens=None,
        answer_ids=tuple(vocabulary.byte_ids("yn")),
    )
    return replace(model, scoring=scoring)


def with_pools(model, spec):
    """Gives a loaded stub windows or states. Its answers stay the same."""
    sizes = {"window_blocks": 400, "state_slots": 4 * model.engine.max_running}
    model.backend.network.cache = CheckedCache(spec, model.engine.cache_blocks, *sizes.values())
    return replace(model, engine=replace(model.engine, **sizes))


@with_options(WorkerSettings)
def main(
    model: Annotated[str, typer.Option()] = "stub",
    step_seconds: Annotated[float, typer.Option()] = 0,
    token_seconds: Annotated[float, typer.Option()] = 0,
    weights: Annotated[str, typer.Option()] = "",
    numerics: Annotated[str, typer.Option()] = "stub",
    blocks: Annotated[int, typer.Option()] = 0,
    width: Annotated[int, typer.Option()] = 16,
    thinks: Annotated[bool, typer.Option()] = True,
    scores: Annotated[bool, typer.Option()] = False,
    full_layers: Annotated[bool, typer.Option()] = True,
    window: Annotated[int, typer.Option()] = 0,
    state_values: Annotated[int, typer.Option()] = 0,
    **values,
):
    async def open_runtime():
        loaded = load(
            settings, step_seconds, weights, numerics, blocks, width, thinks, token_seconds
        )
        if window or state_values:
            loaded = with_pools(loaded, cache_spec(full_layers, window, state_values))
        return runtime_for(with_scores(loaded) if scores else loaded, settings)

    settings = build(WorkerSettings, values, model=model)
    run_service("worker", lambda on_ready: run_worker(settings, on_ready, open_runtime), settings)


if __name__ == "__main__":
    typer.run(main)
