"""The flags of `vllm serve`, on `tokenloom serve`."""

import json
import os
import re
from collections.abc import Collection, Sequence

from tokenloom_cli.compat import rules
from tokenloom_cli.compat.rules import SEPARATOR, Rule, Translation, becomes, pointless, refused
from tokenloom_service.process import ServiceError
from tokenloom_worker.checkpoint.lora.entries import AdapterEntry, format_adapters

_SHORT = {
    "-tp": "--tensor-parallel-size",
    "-dp": "--data-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-ep": "--enable-expert-parallel",
    "-q": "--quantization",
}
_DTYPES = {"half": "float16", "float": "float32"}
_MULTIPLIERS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}
_IN_THE_CHECKPOINT = (
    *("awq", "awq_marlin", "compressed-tensors", "gguf", "gptq", "gptq_marlin", "marlin"),
    *("mxfp4", "none"),
)
_LOOPBACK = "note: listening on this machine only. Add --host 0.0.0.0 to open it to others."


def _count(text: str) -> int:
    """As vLLM reads it: 32k is 32,000, and 32K is 32,768."""
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?)([kmgKMG]?)", text.strip())):
        raise ValueError("it must be a number, such as 8192 or 32k")
    return int(float(match[1]) * _MULTIPLIERS[match[2]])


def _lora_modules(text: str) -> str:
    entries = []
    for item in filter(None, text.split(SEPARATOR)):
        if item.lstrip().startswith(("{", "[")):
            modules = found if isinstance(found := json.loads(item), list) else [found]
        else:
            modules = [dict(zip(("name", "path"), item.split("=", 1), strict=False))]
        for module in modules:
            if not (isinstance(module, dict) and module.get("name") and module.get("path")):
                raise ValueError("each must be NAME=PATH, or JSON with a name and a path")
            entries.append(AdapterEntry(str(module["path"]), str(module["name"])))
    return format_adapters(entries) or ""


def _commas(text: str) -> str:
    return text.replace(SEPARATOR, ",")


def _quantization(translation: Translation, flag: str, value: str) -> None:
    rule = refused("leave it out if the checkpoint is quantised, or else use --quantize int8")
    if value.lower() in _IN_THE_CHECKPOINT:
        rule = pointless("the checkpoint says how it is quantised")
    rule.apply(translation, flag, value)


def _media_limits(translation: Translation, flag: str, value: str) -> None:
    """JSON, such as {"image": 2} or {"image": {"count": 2}}, or the older image=2,video=0."""
    if value.lstrip().startswith("{"):
        limit = json.loads(value).get("image")
    else:
        limit = dict(item.strip().split("=", 1) for item in value.split(",")).get("image")
    if (count := limit.get("count") if isinstance(limit, dict) else limit) is None:
        pointless("only text and images are taken").apply(translation, flag, value)
    else:
        translation.options["max_images"] = int(count)


def _no_request_log(translation: Translation, *_: str) -> None:
    translation.options["no_request_log"] = True


def _table(why_by_names: dict[str, str], switch: bool) -> dict[str, Rule]:
    return {
        f"--{name}": pointless(why, switch)
        for names, why in why_by_names.items()
        for name in names.split()
    }


_RULES: dict[str, Rule] = {
    "--model": becomes("model"),
    "--served-model-name": becomes("name", _commas, several=True),
    "--lora-modules": becomes("adapters", _lora_modules, several=True),
    "--tensor-parallel-size": becomes("tensor_parallel", int),
    "--data-parallel-size": becomes("workers", int),
    "--api-server-count": becomes("processes", int),
    "--max-num-seqs": becomes("max_running", int),
    "--kv-cache-memory-bytes": becomes("kv_cache_gb", lambda size: _count(size) / 2**30),
    "--limit-mm-per-prompt": Rule(_media_limits),
    "--quantization": Rule(_quantization),
    "--download-dir": Rule(lambda t, _, path: t.environment.update(HF_HUB_CACHE=path)),
    "--allowed-origins": becomes("cors_origins", rules.json_list),
    "--ssl-certfile": becomes("tls_cert"),
    "--ssl-keyfile": becomes("tls_key"),
    "--disable-log-requests --no-enable-log-requests": Rule(_no_request_log, switch=True),
    "--disable-uvicorn-access-log": Rule(_no_request_log, switch=True),
    "--pipeline-parallel-size": refused("use --tensor-parallel-size", unless=["1"]),
    "--cpu-offload-gb": refused("the weights must fit on the devices", unless=["0"]),
    "--seed": refused("send a seed with each request", unless=["0"]),
    "--generation-config": refused("the checkpoint's defaults apply", unless=["auto"]),
    "--override-generation-config": refused("edit the checkpoint's generation_config.json"),
    "--default-chat-template-kwargs": refused("send chat_template_kwargs with each request"),
    "--hf-overrides": refused("edit the checkpoint's config.json"),
    "--load-format": refused(
        "the files decide", unless=["auto", "safetensors", "pt", "gguf", "hf"]
    ),
    "--speculative-config": refused("--speculate guesses from the context, with no draft model"),
    "--ssl-ca-certs": refused("to demand callers' certificates, use --tls-client-ca"),
    "--ssl-cert-reqs": refused("use --tls-client-ca", unless=["0"]),
    "--root-path": refused("let the proxy strip its prefix"),
    "--uds": refused("give --host and --port"),
    "--middleware": refused("put a proxy in front"),
    "--allow-credentials": refused("cookies are not used; send a key", switch=True),
    "--no-enable-prefix-caching": refused("send a cache_salt to share no prefix", switch=True),
    "--enable-sleep-mode": refused("use --idle-timeout", switch=True),
    **_table(
        {
            "enable-lora": "adapters need no switch",
            "enable-prefix-caching enable-chunked-prefill": "that is always on",
            "enable-prompt-tokens-details enable-request-id-headers": "they are always sent",
            "enable-auto-tool-choice": "tools work with every chat model",
            "enforce-eager async-scheduling": "the engine chooses how a step runs",
            "enable-expert-parallel disable-custom-all-reduce": "--tensor-parallel does the split",
            "enable-log-requests disable-log-stats": "each request gets one line in the log",
        },
        switch=True,
    ),
    **_table(
        {
            "gpu-memory-utilization swap-space block-size": "--kv-cache-gb sizes the cache",
            "max-num-batched-tokens": "the size of a step follows what steps cost",
            "max-loras max-cpu-loras max-lora-rank lora-dtype": "any adapters share a batch",
            "tool-call-parser reasoning-parser": "the model's format is found from its template",
            "tokenizer-mode config-format chat-template-content-format": "the files decide",
            "task runner": "the checkpoint decides whether it generates or embeds",
            "distributed-executor-backend": "ranks find each other by themselves",
            "max-logprobs": "the limit is tokenloom's own",
            "allowed-methods allowed-headers": "allowed origins may use every route and header",
            "uvicorn-log-level max-log-len": "logs hold no prompts, and have one level",
        },
        switch=False,
    ),
}
# TGI has this flag too, with one value, which MODEL may follow.
_ON_ITS_OWN_LINE = {"--api-key": becomes("api_keys", _commas, several=True)}


def translate(arguments: Sequence[str], our_valued_flags: Collection[str]) -> Translation:
    """What is left in `rest` is ours or TGI's."""
    if "--help" in arguments:
        return Translation("serve", ["--help"])
    words = _respelt(arguments, our_valued_flags)
    given, rest = rules.parse(_RULES, words, our_valued_flags, abbreviations=False)
    table = _RULES | _ON_ITS_OWN_LINE if given else _RULES
    if given:
        given, rest = rules.parse(table, words, our_valued_flags, abbreviations=False)
    translation = Translation("serve", [])
    translation.rest = [word for each in rest for word in _in_our_terms(each, translation.notes)]
    hosts = [word for word in rest if word.startswith(("--host", "--config"))]
    if given and not (hosts or os.environ.get("TOKENLOOM_HOST")):
        translation.notes.append(_LOOPBACK)
    return rules.apply_all(table, given, translation)


def _respelt(arguments: Sequence[str], ours: Collection[str]) -> list[str]:
    """vLLM takes underscores in a flag's name, and has short flags that argparse would cut up."""
    words: list[str] = []
    for word in arguments:
        flag, equals, value = word.partition("=")
        if "--" not in words and not (words and words[-1] in ours):
            flag = flag.replace("_", "-") if flag.startswith("--") else _SHORT.get(flag, flag)
        words.append(flag + equals + value)
    return words


def _in_our_terms(word: str, notes: list[str]) -> list[str]:
    """For flags that are ours too, but for which vLLM knows further values."""
    flag, _, value = word.partition("=")
    if flag == "--dtype":
        return [f"{flag}={_DTYPES[value]}" if value in _DTYPES else word]
    if flag == "--max-model-len" and value.lower() in ("-1", "auto"):
        notes.append(f"note: {flag} {value} is the default: the longest that fits")
        return []
    if flag == "--max-model-len" and value[-1:].isalpha():
        try:
            return [f"{flag}={_count(value)}"]
        except ValueError as error:
            raise ServiceError(f"{flag} cannot be {value!r}: {error}") from error
    return [word]
