"""The outputs that `numerics.VERSION` stands for. To record a new version's, or a new case:

    python -m tests.worker.numerics.outputs

It never replaces a recorded output. The inputs are the same on every processor: weights come from
NumPy's frozen generator, and RoPE's frequencies are whole powers of two.
"""

import ast
import hashlib
import json
from functools import partial
from pathlib import Path

import numpy as np
import torch

from harness.models.checkpoints import tiny_model, tuned
from harness.models.encoded import product, random_blocks
from tokenloom_worker import numerics
from tokenloom_worker.batch import Chunk
from tokenloom_worker.checkpoint.files import DTYPES
from tokenloom_worker.checkpoint.lora.files import Factor, Pair
from tokenloom_worker.checkpoint.quant.encodings import Encoding
from tokenloom_worker.engine.sampling.sampler import sample
from tokenloom_worker.engine.sequence import SamplingParams, Sequence
from tokenloom_worker.kernels.cpu.formats.cached import CACHE_FORMATS
from tokenloom_worker.kernels.formats import WeightFormat
from tokenloom_worker.kernels.interface import Linear
from tokenloom_worker.models.adapters import Targets, adaptable_shapes
from tokenloom_worker.models.families import decoder_spec

RECORDED = Path(__file__).with_name("recorded.json")
ENCODED = Encoding.__members__
GPU_CODE = "the GPU kernels' code"


def rope(theta=2.0**16, rope_type="default", **values):
    return {"rope_type": rope_type, "rope_theta": theta, **values}


def stored_buffers(model):
    return sorted(pair for pair in model.named_buffers() if pair[0] in model.state_dict())


def logits(family, weight_format="float32", cache_dtype="float32", tokens=40, **options):
    model = tiny_model(family, **{"head_dim": 16, "rope_parameters": rope()} | options)
    random = np.random.RandomState(0)
    for _, weight in sorted(model.named_parameters()) + stored_buffers(model):
        weight.copy_(torch.from_numpy(random.randint(-999, 1000, weight.shape) / 4096))
    limits = {"step_tokens": 640, "context": 640, "cache_dtype": cache_dtype}
    graph = tuned(model, format_of=WeightFormat.named(weight_format), **limits)
    ids = random.randint(0, 250, tokens).tolist()
    rows = graph.forward([Chunk(ids, 0, range(40), True, wants_all_logits=True)])
    assert np.isfinite(rows).all()
    return rows.tobytes()


def encoded_product(encoding):
    linear = Linear(random_blocks(encoding, 40, 512), None, WeightFormat.named(encoding.label))
    x = np.random.RandomState(0).randint(-999, 1000, (7, 512)) / 1024
    return product([linear], x).numpy().tobytes()


def adapted_logits():
    """A row with no adapter, and then factors of each width and of several ranks."""
    model, random = tiny_model(head_dim=16, rope_parameters=rope()), np.random.RandomState(0)
    for _, weight in sorted(model.named_parameters()):
        weight.copy_(torch.from_numpy(random.randint(-999, 1000, weight.shape) / 4096))

    def factor(dtype, *shape):
        values = torch.from_numpy(random.randint(-99, 100, shape) / 512).to(DTYPES[dtype])
        return Factor(values.view(torch.uint8).numpy().view(f"<u{values.itemsize}"), dtype)

    shapes = adaptable_shapes(spec := decoder_spec(model.config))
    graph = tuned(model, targets=(targets := Targets(spec, shapes, most_rank=19)))
    ids = random.randint(0, 250, 12).tolist()
    chunks = [Chunk(ids, 0, [0], True)]
    for block, (dtype, rank) in enumerate({"F32": 19, "BF16": 8, "F16": 3}.items(), 1):
        pairs = {
            name: Pair(factor(dtype, rank, inputs), factor(dtype, outputs, rank), 1.7)
            for name, (outputs, inputs) in shapes.items()
        }
        chunks.append(Chunk(ids, 0, [block], True, adapter=targets.load(pairs)))
    return graph.forward(chunks).tobytes()


def draws(**params):
    """Flat logits, so that a small change in a probability changes some token."""
    rows = (np.random.RandomState(0).randint(-2000, 2000, (300, 3000)) / 1024).astype(np.float32)
    params = SamplingParams(**{"max_tokens": len(rows), "temperature": 0.7, "seed": 7} | params)
    sequence = Sequence(range(500), params, credit=len(rows))
    for row in rows:
        sequence.token_ids.append(sample(row, sequence))
    return sequence.token_ids.tobytes()


def gpu_code():
    """No card need be at hand, so the code stands for its outputs. Comments do not count."""
    worker, sources = Path(numerics.__file__).parent, []
    sampler = worker / "engine/sampling/device_sampler.py"
    for path in [*sorted(worker.glob("kernels/cuda/*.py")), sampler]:
        tree = ast.parse(path.read_text())
        for node in ast.walk(tree):
            if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
                node.value.value = None  # a docstring
        nodes = (
            n for top in tree.body if "Import" not in type(top).__name__ for n in ast.walk(top)
        )
        sources += (_essence(node) for node in nodes)
    return "\n".join(sources).encode()


def _essence(node):
    """`ast.dump` differs between releases of Python."""
    fields = ("id", "attr", "arg", "name", *(["value"] if isinstance(node, ast.Constant) else []))
    return " ".join([type(node).__name__, *(repr(getattr(node, f, "")) for f in fields)])


SLIDING = {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]}
STRETCHED = {"factor": 4.0, "original_max_position_embeddings": 64}
CASES = {
    **{f.label: partial(logits, "llama", f.label) for f in WeightFormat if f.name not in ENCODED},
    **{encoding.label: partial(encoded_product, encoding) for encoding in Encoding},
    **{
        f"{dtype} cache": partial(logits, "llama", cache_dtype=dtype, tokens=600)
        for dtype in CACHE_FORMATS
    },
    "llama3 rope": partial(
        logits,
        "llama",
        rope_parameters=rope(2.0**16, "llama3", low_freq_factor=1, high_freq_factor=4, **STRETCHED),
    ),
    "yarn rope": partial(logits, "llama", rope_parameters=rope(2.0**16, "yarn", **STRETCHED)),
    "mistral": partial(logits, "mistral", sliding_window=9),
    "qwen2": partial(logits, "qwen2"),
    "qwen3": partial(logits, "qwen3"),
    "gemma2": partial(logits, "gemma2", **SLIDING),
    "gemma3": partial(
        logits,
        "gemma3_text",
        rope_parameters={"sliding_attention": rope(2.0**8), "full_attention": rope()},
        **SLIDING,
    ),
    "granite": partial(
        logits, "granite", embedding_multiplier=12.0, residual_multiplier=0.22, logits_scaling=6.0
    ),
    "smollm3": partial(logits, "smollm3", no_rope_layer_interval=2, pad_token_id=0),
    **{
        family: partial(logits, family)
        for family in ("glm4_moe", "gpt_oss", "ministral", "mixtral", "phi3", "qwen3_moe")
    },
    **{family: partial(logits, family) for family in ("qwen3_5", "qwen3_next", "qwen4")},
    "olmo": partial(logits, "olmo2"),
    "ministral3": partial(
        logits,
        "ministral3",
        rope_parameters=rope(original_max_position_embeddings=8, llama_4_scaling_beta=0.1),
    ),
    "gemma4": partial(
        logits,
        "gemma4",
        global_head_dim=32,
        rope_parameters={"sliding_attention": rope(2.0**8), "full_attention": rope()},
    ),
    "adapters": adapted_logits,
    "draws": draws,
    "draws of another choice": partial(draws, choice_index=3),
    "top_k": partial(draws, top_k=50),
    "top_p and min_p": partial(draws, top_p=0.8, min_p=0.05),
    "typical_p": partial(draws, typical_p=0.7),
    "penalties": partial(
        draws, repetition_penalty=1.3, presence_penalty=0.4, frequency_penalty=0.2
    ),
    "bias, greedy": partial(draws, temperature=0, logit_bias=dict.fromkeys(range(99), 0.01)),
    GPU_CODE: gpu_code,
}


def digest(case):
    return hashlib.sha256(CASES[case]()).hexdigest()[:16]


def recorded():
    return json.loads(RECORDED.read_text()).get(str(numerics.VERSION), {})


if __name__ == "__main__":
    known = recorded()
    outputs = {case: known.get(case) or digest(case) for case in CASES}
    RECORDED.write_text(json.dumps({numerics.VERSION: outputs}, indent=2) + "\n")
