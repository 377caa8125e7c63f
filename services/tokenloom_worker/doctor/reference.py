"""Runs a checkpoint in plain transformers, without any of the serving code."""

from dataclasses import dataclass

import numpy as np
import torch
import transformers

from tokenloom_service.findings import CHECKPOINT, SETUP, Finding
from tokenloom_worker.batch import Floats
from tokenloom_worker.checkpoint.config import Kind, trained_positions
from tokenloom_worker.doctor.activations import Activations, watching
from tokenloom_worker.loading.backends import pooling
from tokenloom_worker.loading.checkpoint import Checkpoint
from tokenloom_worker.models.hf.encoders.encoder_decoder import decoder_prefix
from tokenloom_worker.numerics import dtype_name
from tokenloom_worker.text.chat.format import EXAMPLE

_TOKENS = 8
_FLOAT16_MAX = 65504
_HEADROOM = 2  # other prompts may reach higher activations than the example


@dataclass(frozen=True)
class Reference:
    prompt: list[int]
    answer: list[int]  # greedy; empty for an embedding model
    outputs: Floats  # the logits before each token of the answer, or the one embedding
    dtype: torch.dtype
    lossless_dtype: str  # empty after a merge and for quantised GGUF, which serving rounds
    activations: Activations


def run_reference(checkpoint: Checkpoint, max_model_len: int | None) -> Reference:
    model, text = checkpoint.model, checkpoint.text
    with watching(model) as activations:
        if text.chat_format:
            room = max_model_len or trained_positions(model.config) or 2**31
            steps = min(_TOKENS, room - 1)
            prompt = text.chat_format.example_ids[steps - room :]
            answer, outputs = _generate(checkpoint, prompt, steps)
        else:
            prompt, answer = text.tokenizer.encode_prompt(EXAMPLE[0].content), []
            outputs = pooling.encoder_of(checkpoint).embed([prompt])
    gguf = checkpoint.stored.gguf
    rounded = checkpoint.source.adapter or (gguf and gguf.is_quantised)
    stored = "" if rounded else dtype_name(checkpoint.stored.files[0].dtype)
    return Reference(prompt, answer, outputs, model.dtype, stored, activations)


def judge(reference: Reference) -> list[Finding]:
    seen, dtype = reference.activations, dtype_name(reference.dtype)
    if np.isnan(reference.outputs).any() or np.isposinf(reference.outputs).any():
        place = seen.first_non_finite or "the output"
        message = f"plain transformers in {dtype} gives NaN or infinite values, first in {place}"
        if reference.dtype == torch.float16:
            return [Finding("activations", message, "Pass --dtype bfloat16 or float32.", SETUP)]
        remedy = "No server can run it. Check the training or the merge that wrote this layer."
        return [Finding("activations", message, remedy, CHECKPOINT)]
    peak = f"the peak activation is {seen.peak:.6g}, in {seen.peak_place}"
    where = "beyond" if seen.peak > _FLOAT16_MAX else f"{seen.peak / _FLOAT16_MAX:.1%} of"
    risky = seen.peak * _HEADROOM > _FLOAT16_MAX
    remedy = "Never compute this model in float16, as FastChat and TGI do on GPUs." if risky else ""
    return [
        Finding("activations", f"plain transformers in {dtype} gives finite values"),
        Finding("activations", f"{peak}: {where} float16's limit of {_FLOAT16_MAX}", remedy),
    ]


def _generate(checkpoint: Checkpoint, prompt: list[int], steps: int) -> tuple[list[int], Floats]:
    ids, start = torch.tensor([prompt], device=checkpoint.model.device), {}
    if checkpoint.kind == Kind.ENCODER_DECODER:
        prefix = decoder_prefix(checkpoint.model.config, checkpoint.generation_config)
        start = {"decoder_input_ids": ids.new_tensor([prefix]), "decoder_start_token_id": prefix[0]}
    size = checkpoint.vocab_size
    output = checkpoint.model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        logits_processor=transformers.LogitsProcessorList([lambda _, scores: scores[:, :size]]),
        max_new_tokens=steps,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
        **start,
    )
    logits = torch.cat(output.logits).float().cpu().numpy()[:, :size]
    return output.sequences[0, -len(logits) :].tolist(), logits
