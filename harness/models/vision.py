"""Tiny random vision-language checkpoints, pictures, and transformers' own answers about them."""

import io
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from queue import SimpleQueue

import numpy as np
import torch
import transformers
from PIL import Image

from harness.engine import configured
from harness.models import vocabulary
from harness.models.checkpoints import randomise
from tokenloom.v1 import generate_pb2 as pb
from tokenloom_worker.engine.loop import Engine
from tokenloom_worker.engine.outputs import Dropped, NeedsImages, Sampled
from tokenloom_worker.runtimes.native.runtime import runner_for, scheduler_for
from tokenloom_worker.runtimes.pipeline.prepare import prepare
from tokenloom_worker.runtimes.pipeline.text_model import TextModel

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"

_TEXT = {
    "hidden_size": 48,
    "intermediate_size": 101,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "bos_token_id": vocabulary.BOS,
    "eos_token_id": vocabulary.EOS,
    "pad_token_id": 0,
}
_TOWER = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2}
_TOWER |= {"num_attention_heads": 2, "patch_size": 4}
_QWEN_TOWER = {"depth": 2, "hidden_size": 32, "num_heads": 2, "patch_size": 4}
_QWEN_TOWER |= {"intermediate_size": 40, "out_hidden_size": 48}
_QWEN3_TOWER = _QWEN_TOWER | {"num_position_embeddings": 16}
_QWEN_PIXELS = {
    "image_processor_type": "Qwen2VLImageProcessor",
    "patch_size": 4,
    "size": {"shortest_edge": 64, "longest_edge": 64 * 600},
}
_QWEN_TOKENS = {
    "image_token": "<|image_pad|>",
    "video_token": "<|video_pad|>",
    "vision_start_token": "<|vision_start|>",
    "vision_end_token": "<|vision_end|>",
}
_GEMMA_TOKENS = {"image_token": "<soft>", "boi_token": "<boi>", "eoi_token": "<eoi>"}
_SLIDING = {"head_dim": 12, "sliding_window": 21, "num_hidden_layers": 4}
_SLIDING |= {"layer_types": ["sliding_attention", "full_attention"] * 2}


def _qwen(text, tower, sections=(2, 2, 2), **rope):
    rope |= {"rope_type": "default", "rope_theta": 100.0, "mrope_section": list(sections)}
    return {
        "text": text | {"rope_parameters": rope},
        "tower": tower,
        "pixels": _QWEN_PIXELS,
        "tokens": _QWEN_TOKENS,
        "shown": "<|vision_start|><|image_pad|><|vision_end|>",
    }


FAMILIES = {
    "idefics3": {
        "text": {"model_type": "llama"},
        "tower": _TOWER | {"image_size": 24},
        "config": {"scale_factor": 2},
        "pixels": {
            "image_processor_type": "Idefics3ImageProcessor",
            "size": {"longest_edge": 48},
            "max_image_size": {"longest_edge": 24},
        },
        "processor": {"image_seq_len": 9},
        "tokens": {
            "image_token": "<image>",
            "fake_image_token": "<fake_token_around_image>",
            "end_of_utterance_token": "<end_of_utterance>",
        },
    },
    "llava": {
        "text": {"model_type": "llama"},
        "tower": _TOWER | {"model_type": "clip_vision_model", "image_size": 24},
        "pixels": {
            "image_processor_type": "CLIPImageProcessor",
            "size": {"shortest_edge": 24},
            "crop_size": {"height": 24, "width": 24},
        },
        "processor": {
            "patch_size": 4,
            "num_additional_image_tokens": 1,
            "vision_feature_select_strategy": "default",
        },
        "tokens": {"image_token": "<image>"},
    },
    "mistral3": {
        "text": {"model_type": "mistral", "head_dim": 12, "sliding_window": None},
        "tower": _TOWER | {"model_type": "pixtral", "image_size": 48},
        "pixels": {"image_processor_type": "PixtralImageProcessor", "size": {"longest_edge": 48}},
        "processor": {"patch_size": 4, "spatial_merge_size": 2},
        "tokens": {"image_token": "[IMG]", "break_token": "[IMG_BREAK]", "end_token": "[IMG_END]"},
    },
    "qwen2_vl": _qwen(
        {}, {"depth": 2, "embed_dim": 32, "num_heads": 2, "patch_size": 4, "hidden_size": 48}
    ),
    "qwen2_5_vl": _qwen({}, _QWEN_TOWER | {"window_size": 16, "fullatt_block_indexes": [1]}),
    "qwen3_vl": _qwen({"head_dim": 12}, _QWEN3_TOWER | {"deepstack_visual_indexes": [0, 1]}),
    "qwen3_5": _qwen(
        {
            "head_dim": 24,
            "layer_types": ["linear_attention", "full_attention", "linear_attention"],
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 4,
            "linear_key_head_dim": 12,
            "linear_value_head_dim": 10,
        },
        _QWEN3_TOWER,
        partial_rotary_factor=0.5,
    ),
    "gemma3": {
        "text": _SLIDING,
        "tower": _TOWER | {"image_size": 24},
        "config": {"mm_tokens_per_image": 36},
        "pixels": {
            "image_processor_type": "Gemma3ImageProcessor",
            "size": {"height": 24, "width": 24},
        },
        "processor": {"image_seq_length": 36},
        "tokens": _GEMMA_TOKENS,
        "shown": "<boi>",
    },
    "gemma4": {
        "text": _SLIDING
        | {
            "global_head_dim": 24,
            "hidden_size_per_layer_input": 14,
            "use_bidirectional_attention": "vision",
        },
        "tower": _TOWER | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 64},
        "pixels": {
            "image_processor_type": "Gemma4ImageProcessor",
            "patch_size": 4,
            "max_soft_tokens": 70,
        },
        "processor": {"image_seq_length": 70},
        "tokens": _GEMMA_TOKENS
        | {f"{name}_token": f"<{name}>" for name in ("audio", "boa", "eoa")},
    },
}

# As many real ones, it takes parts only from the user.
_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.content is string %}{{ m.content }}{% elif m.role == 'user' %}"
    "{% for part in m.content %}{{ part.text if part.type == 'text' else 'SHOWN' }}{% endfor %}"
    "{% endif %}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
)


def save_vision_checkpoint(folder, family):
    """Returns the model."""
    own = FAMILIES[family]
    template = _TEMPLATE.replace("SHOWN", own.get("shown", own["tokens"]["image_token"]))
    tokenizer = vocabulary.pretrained(
        template, extra_special_tokens=own["tokens"], pad_token="<unk>"
    )
    ids = {f"{name}_id": tokenizer.convert_tokens_to_ids(t) for name, t in own["tokens"].items()}
    sizes = {"vocab_size": len(tokenizer)}
    sizes |= {"vocab_size_per_layer_input": len(tokenizer)} if family == "gemma4" else {}
    config = transformers.AutoConfig.for_model(
        family,
        text_config=json.loads(json.dumps(_TEXT | sizes | own["text"])),
        vision_config=dict(own["tower"]),
        **ids | own.get("config", {}),
    )
    torch.manual_seed(0)
    model = randomise(transformers.AutoModelForImageTextToText.from_config(config))
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(own["pixels"]))
    (folder / "processor_config.json").write_text(json.dumps(own.get("processor", {})))
    return model


def picture(seed=0, width=56, height=40):
    """A PNG of noise."""
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def message(*parts, role="user", **fields):
    """Of texts, and the bytes of images."""
    built = pb.ChatMessage(role=role, **fields)
    for part in parts:
        if isinstance(part, str):
            built.content += part
        else:
            built.images.add(data=part, offset=len(built.content.encode()))
    return built


def inputs_in_transformers(processor, parts, template=None):
    """For a user's turn of these texts and images."""
    content = [
        {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"}
        for part in parts
    ]
    text = processor.tokenizer.apply_chat_template(
        [{"role": "user", "content": content}],
        chat_template=template,
        tokenize=False,
        add_generation_prompt=True,
    )
    images = [Image.open(io.BytesIO(part)) for part in parts if isinstance(part, bytes)]
    return processor(images=images, text=[text], add_special_tokens=False, return_tensors="pt")


def greedy_in_transformers(model, inputs, tokens):
    """The ids, and the logprob of each."""
    options = {"output_logits": True, "return_dict_in_generate": True, "eos_token_id": None}
    output = model.generate(**inputs, max_new_tokens=tokens, do_sample=False, **options)
    logprobs = [float(logits[0].log_softmax(0).max()) for logits in output.logits]
    return output.sequences[0, -tokens:].tolist(), logprobs


def answers(model, chats, tokens=12, adapter=None, **limits):
    """For each user's turn, run together: its prompt, and its tokens with their logprobs."""
    text, events = TextModel(model), SimpleQueue()
    spec = {
        "logprobs": {},
        "parameters": {"max_tokens": tokens, "temperature": 0, "ignore_eos": True},
    }
    starts = (pb.Start(spec=spec | {"chat": {"messages": [message(*c)]}}, window=99) for c in chats)
    prepared = {(p := prepare(start, text)).sequence: p for start in starts}
    model = configured(model, **limits)
    engine = Engine(runner_for(model), scheduler_for(model), events.put, events.put)
    drawn = {sequence: [] for sequence in prepared}
    for sequence in prepared:
        sequence.adapter = adapter
        engine.add(sequence)

    def supply(sequence, images):
        files, tower = prepared[sequence].image_files, model.backend.vision.tower
        inputs = {image: text.images.process(files[image.digest]).inputs for image in images}
        engine.supply(sequence, {i: tower.encode(own, nullcontext) for i, own in inputs.items()})

    with ThreadPoolExecutor(1) as thread:  # the tower takes torch's threads from its caller
        while any(len(own) < tokens for own in drawn.values()):
            if isinstance(outputs := events.get(timeout=120), Exception):
                raise outputs
            for sequence, output in outputs:
                assert not isinstance(output, Dropped)
                if isinstance(output, NeedsImages):
                    thread.submit(supply, sequence, output.images).result()
                elif isinstance(output, Sampled):
                    drawn[sequence].append((output.token_id, output.score.logprob))
    engine.thread.stop()
    return [(list(p.accepted.prompt_token_ids), drawn[s]) for s, p in prepared.items()]
