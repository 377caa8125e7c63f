"""The requirements that we know of and do not meet. Any other field passes, and is named."""

from typing import Any

from tokenloom.internal.reasons import Reason
from tokenloom.internal.rpc.failures import invalid

# Fields of OpenAI, Anthropic, vLLM, llama.cpp and TGI, each with the values that ask for nothing.
# A field that a route's body declares is never looked up here.
HARMLESS_VALUES: dict[str, tuple[Any, ...]] = {
    "add_generation_prompt": (True,),
    "best_of": (1,),
    "function_call": ("none", "auto"),
    "length_penalty": (1,),
    "modalities": (["text"],),
    "n": (1,),
    "num_beams": (1,),
    "repeat_penalty": (1,),
    "response_format": ({"type": "text"},),
    "skip_special_tokens": (True,),
    "tool_choice": ("none", "auto"),
    "tool_prompt": ("",),
    "top_n_sigma": (-1, 0),
    "add_special_tokens": (True,),
    "do_sample": (),
    "max_tokens_per_query": (0,),
    "normalize": (),
    "prompt_logprobs": (),
    "prompt_name": (),
    "random_seed": (),
}
# Likewise, where any empty or false value asks for nothing.
HARMLESS_WHEN_EMPTY = frozenset(
    """
    adapter_id allowed_token_ids audio background bad_words chat_template chat_template_kwargs
    choice continue_final_message conversation documents
    dry_multiplier dynatemp_range echo extra_body functions grammar guided_choice guided_grammar
    guided_json guided_regex input_type instruction instructions json_schema logits_processors
    logprobs lora max_completion_tokens max_length max_new_tokens max_output_tokens
    min_new_tokens mirostat moderation n_predict no_repeat_ngram_size options output_config
    parameters previous_response_id prompt prompt_embeds regex stop_sequence
    stop_sequences stop_words structured_outputs suffix system text tools top_a top_logprobs
    truncate truncate_prompt_tokens use_beam_search watermark
    xtc_probability
    """.split()  # noqa: SIM905
)
# A hint is never refused. With these values it is not named as ignored either.
NEUTRAL_HINTS: dict[str, tuple[Any, ...]] = {
    "cache_prompt": (True,),
    "repeat_last_n": (-1,),
    "separate_reasoning": (True,),
    "store": (False,),
    "stream_reasoning": (True,),
    "truncation": ("disabled",),
    "verbosity": ("medium",),
    "watermarking": (False,),
}
INSTEAD = {
    "conversation": "previous_response_id, on /v1/responses",
    "previous_response_id": "/v1/responses",
    "functions": "tools",
    "prompt_logprobs": "echo and logprobs on /v1/completions",
}


def asks_for_nothing(name: str, value: Any) -> bool:
    if name in HARMLESS_WHEN_EMPTY:
        return not value
    return value in HARMLESS_VALUES.get(name, ()) or value in NEUTRAL_HINTS.get(name, ())


def refuse_unsupported(name: str) -> None:
    """For a field that the route does not declare, and whose value asks for something."""
    if name in HARMLESS_VALUES or name in HARMLESS_WHEN_EMPTY:
        advice = f": use {INSTEAD[name]}" if name in INSTEAD else ""
        problem = f"is not supported on this route{advice}"
        raise invalid(name, problem, Reason.UNSUPPORTED_PARAMETER)
