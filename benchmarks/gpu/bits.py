"""One token's logits must have the same bits however its step is made up."""

import random
import sys

from benchmarks.gpu.model import random_model
from benchmarks.gpu.sizes import Sizes
from harness import interpreter
from tokenloom_worker.batch import Chunk, blocks_for
from tokenloom_worker.checkpoint.tensors import ModelTensors
from tokenloom_worker.kernels.cuda.graph import CudaGraph
from tokenloom_worker.kernels.formats import WeightFormat
from tokenloom_worker.loading.backends import on_gpu
from tokenloom_worker.models.families import decoder_spec
from tokenloom_worker.models.weights import DecoderWeights
from tokenloom_worker.ranks.group import Ranks


def check_equal_bits(sizes: Sizes) -> None:
    interpreter.multiply_by_rows()
    graph, length = _build(sizes), sizes.prompt_tokens
    ids = random.Random(0).choices(range(sizes.shape["vocab_size"]), k=length)
    blocks = range(blocks_for(length))
    graph.allocate_cache(len(blocks) + max(sizes.batches))
    for start in range(0, length, sizes.step_tokens):
        logits = graph.forward([Chunk(ids[start : start + sizes.step_tokens], start, blocks, True)])
    expected = logits[-1].copy()
    print(f"the last logits of a prompt of {length} tokens, against the same token")

    def tail(tokens: int) -> Chunk:
        return Chunk(ids[-tokens:], length - tokens, blocks, True)

    steps = {f"in a chunk of {tokens}": [tail(tokens)] for tokens in sizes.chunks}
    for count in sizes.batches:
        others = [Chunk([ids[n]], 0, [len(blocks) + n], True) for n in range(count - 1)]
        steps[f"in a batch of {count}"] = [*others, tail(1)]
    # Alone, a context is cut into parts. Beside many as long, it may be left whole.
    steps["beside as many long contexts"] = [tail(1)] * max(sizes.batches)
    failed = False
    for how, chunks in steps.items():
        logits = graph.forward(chunks)[-1]
        equal = logits.tobytes() == expected.tobytes() and (logits == logits).all()  # no NaN
        print(f"  {how}: {'equal' if equal else f'off by {abs(logits - expected).max():.1e}'}")
        failed |= not equal
    sys.exit(failed)


def _build(sizes: Sizes) -> CudaGraph:
    model = random_model(sizes.excerpt(), sizes).cpu()
    spec, form = decoder_spec(model.config), WeightFormat.of(sizes.dtype)
    weights = DecoderWeights(spec, ModelTensors(model), sizes.dtype, lambda _: form)
    return on_gpu.build(weights, sizes.prompt_tokens, sizes.step_tokens, sizes.device, Ranks())
