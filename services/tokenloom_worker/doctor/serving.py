"""Checks of a model as a worker serves it."""

import numpy as np

from tokenloom.v1.generate_pb2 import Parameters
from tokenloom.v1.model_pb2 import CAPABILITY_BATCH_INVARIANT
from tokenloom_service.findings import SETUP, Finding
from tokenloom_worker.batch import Floats
from tokenloom_worker.doctor.reference import Reference
from tokenloom_worker.engine.ending import ending_at
from tokenloom_worker.engine.sequence import SamplingParams, Sequence
from tokenloom_worker.loading.loaded import LoadedModel
from tokenloom_worker.models.trial import relative_error, run_alone
from tokenloom_worker.text.decode.transcript import Transcript

_PATIENCE_TOKENS = 200
# Of the outputs' spread: where both sides compute in float32, and where one of them rounds.
_EXACT_TOLERANCE, _ROUNDED_TOLERANCE = 0.01, 0.15
_INT4_TOLERANCE = 0.6  # unrelated logits would differ by 1.4


def compare(model: LoadedModel, reference: Reference) -> Finding:
    size = reference.outputs.shape[1]
    outputs = np.stack([row[:size] for row in _outputs(model, reference)])
    expected = reference.outputs
    if model.scoring and not model.backend.network:
        # One logit has no spread. Both sides get -1 and 1 as further ones, which set the scale.
        outputs, expected = (np.append(rows, [[-1, 1]], axis=1) for rows in (outputs, expected))
    error = relative_error(outputs, expected)
    widened = CAPABILITY_BATCH_INVARIANT in model.info.capabilities and not model.on_gpu
    full_precision = reference.dtype.itemsize == 4 and (
        model.info.dtype == "float32" or (widened and model.info.dtype == reference.lossless_dtype)
    )
    network = model.backend.network
    coarse_cache = widened and network and network.cache.spec.dtype in ("bfloat16", "int8")
    full_precision = full_precision and not coarse_cache
    what = "logits" if model.backend.network or model.scoring else "embeddings"
    figure = f"its {what} differ by {error:.1e} of their spread"
    rounded = _INT4_TOLERANCE if model.info.dtype == "int4" else _ROUNDED_TOLERANCE
    if error < (_EXACT_TOLERANCE if full_precision else rounded):
        return Finding("agreement", f"the serving path agrees with plain transformers: {figure}")
    widen = (
        "Leave --quantize out." if model.info.dtype in ("int8", "int4") else "Pass --dtype float32."
    )
    widen = "Leave --kv-cache-dtype out." if coarse_cache else widen
    remedy = "Report this as a bug." if full_precision else widen
    message = f"the serving path disagrees with plain transformers: {figure}"
    return Finding("agreement", message, remedy, SETUP)


def ends_its_turn(model: LoadedModel, prompt: list[int]) -> Finding:
    assert model.backend.network and model.chat_format
    most = min(_PATIENCE_TOKENS, model.info.context_length - len(prompt))
    ends, stops = model.info.end_token_ids, model.chat_format.stops
    transcript = Transcript(model.tokenizer, Parameters(), end_texts=stops)
    params = SamplingParams(max_tokens=most, ending_ids=frozenset(ends))
    sequence, answer = Sequence(prompt, params, credit=most), ""
    for logits in run_alone(model.backend.network, sequence):
        sequence.token_ids.append(token_id := int(logits[: model.info.vocab_size].argmax()))
        if not np.isfinite(logits[token_id]):
            fault = model.non_finite
            message = f"at token {sequence.generated} of the answer, {fault.message}"
            return Finding("answer", message, fault.remedy, fault.blame)
        answer += transcript.push(token_id, ending_at(token_id, sequence.generated, params)).text
        if transcript.finished:
            break
    if transcript.tokens == most and token_id not in ends:
        remedy = (
            "A base model never does: send max_tokens. For a chat model, pass the --chat-template "
            "that it was trained with, and check that its training examples had an end token."
        )
        message = f"the model does not end its turn within {most} tokens: {answer[:200]!r}"
        return Finding("answer", message, remedy)
    if not answer.strip():
        remedy = "Pass the --chat-template that it was trained with."
        return Finding("answer", "the model ends its turn without a word", remedy)
    return Finding(
        "answer", f"the model ends its turn after {transcript.tokens} tokens: {answer!r}"
    )


def _outputs(model: LoadedModel, reference: Reference) -> list[Floats]:
    prompt = reference.prompt
    if not model.backend.network:
        assert model.backend.encoder  # beside a longer input, so that padding is tried too
        return [model.backend.encoder.embed([prompt, (prompt * 2)[: model.info.context_length]])[0]]
    sequence, rows = Sequence(prompt, SamplingParams(max_tokens=1), credit=1), []
    for token_id, logits in zip(
        reference.answer, run_alone(model.backend.network, sequence), strict=False
    ):
        rows.append(logits.copy())
        sequence.token_ids.append(token_id)
    return rows
