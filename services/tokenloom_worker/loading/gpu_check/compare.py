"""Runs two random layers on the tuned kernels and in transformers, and judges the logits."""

import gc
import math
import random
from collections.abc import Callable, Iterator
from typing import Any

import torch

from tokenloom_worker.batch import BLOCK_TOKENS, PENDING, Chunk, blocks_for
from tokenloom_worker.engine.sequence import SamplingParams, Sequence
from tokenloom_worker.kernels.cuda import attention
from tokenloom_worker.kernels.cuda.graph import CudaGraph
from tokenloom_worker.kernels.formats import WeightFormat
from tokenloom_worker.loading.backends import on_gpu
from tokenloom_worker.loading.gpu_check.draws import wrong_draw
from tokenloom_worker.loading.gpu_check.random_model import RandomTensors, with_short_vocabulary
from tokenloom_worker.loading.gpu_check.trial import Trial
from tokenloom_worker.loading.layer_check.outcome import Outcome, Verdict
from tokenloom_worker.loading.layer_check.reference import Reference
from tokenloom_worker.loading.placement import Placement
from tokenloom_worker.models.families import decoder_spec
from tokenloom_worker.models.trial import row_errors
from tokenloom_worker.models.weights import DecoderWeights
from tokenloom_worker.ranks.group import Ranks

# The worst row's error, as a share of the logits' spread. Rounding a product's inputs and outputs
# costs 1.5 epsilons of the dtype at real widths, and 3 in a toy model. Losing part of a context
# gives over 0.4. float16 is allowed more epsilons, for its subnormal numbers. float32 gets
# float16's tolerance, since a container may make torch compute the reference in TF32, which has as
# few bits.
TOLERANCES = {torch.bfloat16: 8 * 2**-7, torch.float16: 16 * 2**-10, torch.float32: 16 * 2**-10}
_PIECE_ROWS = 64  # compared at a time: all of a step's logits can take over a GiB


def compare(trial: Trial, begin: Callable[[str], None]) -> Outcome:
    """`begin` is called with each stage, so that a crash or a hang can be placed."""
    (placement := Placement(trial.device)).configure_libraries()
    begin("opening the card")
    placement.select_card()
    # The first sequence is long enough for its attention to be split among programs.
    prompt = max(trial.step_tokens, attention.SPLIT * 5 // 4)
    length = prompt + len(_later_sizes(trial.step_tokens))
    config = _with_window_within(trial.two_layers(), prompt * 3 // 4)
    spec = decoder_spec(config)
    ids = random.Random(0).choices(range(spec.vocab_size), k=length)
    ids[1] = spec.vocab_size - 1  # the row whose address is likeliest to overflow

    begin("computing the reference in transformers")
    expected = _reference_logits(config, trial, ids)
    gc.collect()
    torch.cuda.empty_cache()  # while no tensor of ours pins the reference's memory
    expected = expected.to(trial.device)

    begin("packing the weights")
    form = WeightFormat.INT8 if trial.int8 else WeightFormat.of(trial.dtype)
    weights = DecoderWeights(spec, RandomTensors(config, trial), trial.dtype, lambda _: form)
    graph = on_gpu.build(weights, length, trial.step_tokens, trial.device, Ranks())
    begin("compiling the kernels and capturing their graphs")
    graph.allocate_cache(2 * blocks_for(length))
    worst = 0.0
    for chunks in _steps(ids, prompt, trial.step_tokens):
        rows = sum(len(chunk.token_ids) for chunk in chunks)
        step = f"a step of {rows} token{'s' * (rows > 1)}"
        begin(f"running {step}")
        worst = max(worst, _error(graph, chunks, ids, expected))
        if worst > TOLERANCES[trial.dtype]:
            return Outcome(Verdict.DIFFERS, f"in {step}, the logits {_describe(worst, trial)}")
    begin("drawing tokens")
    if wrong := wrong_draw(graph, trial.vocab_size or spec.vocab_size):
        return Outcome(Verdict.DIFFERS, wrong)
    return Outcome(Verdict.AGREES, f"the draws are right, and the logits {_describe(worst, trial)}")


def _with_window_within(config: Any, most: int) -> Any:
    """Narrows the window by whole blocks, since another divisibility makes Triton recompile."""
    text = config.get_text_config(decoder=True)
    if (window := getattr(text, "sliding_window", None) or 0) > most:
        text.sliding_window = window - (window - most) // BLOCK_TOKENS * BLOCK_TOKENS
    return config


def _reference_logits(config: Any, trial: Trial, ids: list[int]) -> torch.Tensor:
    """[tokens, the short vocabulary], in float32."""
    short = with_short_vocabulary(config)
    size = short.get_text_config(decoder=True).vocab_size
    reference = Reference(short, RandomTensors(short, trial, as_quantised=trial.int8), trial.device)
    (logits,) = reference.logits((0, 1), [id_ % size for id_ in ids], strides=[1])
    return torch.from_numpy(logits)


def _later_sizes(step_tokens: int) -> list[int]:
    """Tiles change at powers of two, so halving a step reaches every shape."""
    return [step_tokens >> halvings for halvings in range(1, step_tokens.bit_length())]


def _steps(ids: list[int], prompt: int, step_tokens: int) -> Iterator[list[Chunk]]:
    """One sequence's prefill in the largest steps, then its decode beside a second one's chunks.

    The smallest steps all replay one CUDA graph, each with different rows.
    """
    count = blocks_for(len(ids))
    blocks = random.Random(0).sample(range(2 * count), 2 * count)
    first, second = blocks[:count], blocks[count:]
    for start in range(0, prompt, step_tokens):
        tokens = ids[start : min(start + step_tokens, prompt)]
        yield [Chunk(tokens, start, first, True, wants_all_logits=True)]
    start, sequence = 0, Sequence(ids, SamplingParams(max_tokens=1), credit=1)
    for position, rows in enumerate(_later_sizes(step_tokens), prompt):
        chunks = [Chunk([PENDING], position, first, True, sequence=sequence)]
        if tokens := ids[start : start + rows - 1]:
            chunks.append(Chunk(tokens, start, second, True, wants_all_logits=True))
        start += len(tokens)
        yield chunks


def _error(graph: CudaGraph, chunks: list[Chunk], ids: list[int], expected: torch.Tensor) -> float:
    graph.sampled[0] = ids[chunks[0].start]  # as the step before leaves a pending token
    graph.launch(chunks, {chunks[0].sequence: 0})
    positions = [position for chunk in chunks for position in range(chunk.start, chunk.end)]
    columns = torch.arange(graph.logits.shape[1], device=expected.device) % expected.shape[1]
    pieces = zip(
        graph.logits.split(_PIECE_ROWS), expected[positions].split(_PIECE_ROWS), strict=True
    )
    errors = torch.cat([row_errors(ours, theirs[:, columns]) for ours, theirs in pieces])
    return float(errors.max()) if errors.isfinite().all() else math.inf


def _describe(error: float, trial: Trial) -> str:
    if math.isinf(error):
        return "are NaN or infinite"
    return f"are off by {error:.1e} of their spread, where {TOLERANCES[trial.dtype]:.1e} is allowed"
