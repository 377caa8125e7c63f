"""Replies as vLLM, SGLang and llama.cpp give them, from a model that knows one answer by heart.

Each engine continues a message only if it is asked in its own way. Otherwise it answers anew.
"""

from tests.support.upstreams.scripted_upstream import DONE

PROMPT, PROMPT_TOKENS = "Fruits:", 7
TOKENS = ["Two", " fruits", ":", "\n", "\n", "1", ".", " Pear", "\n", "2", ".", " ", "李", "!"]
TOKENS += [" And", " no", " more", " END", " of", " it"]
ANSWER = "".join(TOKENS)


def vllm(body):
    asked = body.get("continue_final_message") and body.get("add_generation_prompt") is False
    # The template trims, as Llama 3's does. Under load, a chunk has several tokens.
    return _reply(body, _prefill(body).strip() if asked else "", 16, _usage, tokens_per_chunk=2)


def sglang(body):
    return _reply(body, _prefill(body) if body.get("continue_final_message") else "", 16, _usage)


def llamacpp(body):
    """A build that repeats the message in its first chunk."""
    return _reply(body, _prefill(body), None, _timings, echo=_prefill(body))


def _prefill(body):
    last = body.get("messages", [{"role": "user"}])[-1]
    return last["content"] if last["role"] == "assistant" else ""


def _usage(body, prompt, completion):
    usage = {"usage": {"prompt_tokens": prompt, "completion_tokens": completion}}
    return usage if body["stream_options"].get("continuous_usage_stats") else {}


def _timings(body, prompt, completion):
    timings = {"timings": {"prompt_n": prompt, "predicted_n": completion}}
    return timings if body.get("timings_per_token") else {}


def _reply(body, seen, completion_limit, counts, tokens_per_chunk=1, echo=""):
    def choice(text, finish=None):
        said = {"text": text} if "prompt" in body else {"delta": {"content": text}}
        return {"choices": [said | {"finish_reason": finish}]}

    limit = body.get("max_tokens", completion_limit if "prompt" in body else None)
    seen = body["prompt"].removeprefix(PROMPT) if "prompt" in body else seen
    read = next(n for n in range(len(TOKENS) + 1) if "".join(TOKENS[:n]) == seen)
    written, steps = TOKENS[read:][:limit], []
    for at in range(0, len(written), tokens_per_chunk):
        part = written[at : at + tokens_per_chunk]
        text = (echo if at == 0 else "") + "".join(part)
        steps.append(choice(text) | counts(body, PROMPT_TOKENS + read, at + len(part)))
    usage = {"prompt_tokens": PROMPT_TOKENS + read, "completion_tokens": len(written)}
    finish = "stop" if read + len(written) == len(TOKENS) else "length"
    return [*steps, choice("", finish), {"choices": [], "usage": usage}, DONE]
