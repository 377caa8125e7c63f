"""text-generation-launcher's flags and variables, on `tokenloom serve`."""

from collections.abc import Collection, Mapping, Sequence

from tokenloom.internal.rpc.transport import MAX_REQUEST_BYTES
from tokenloom_cli.compat import rules
from tokenloom_cli.compat.rules import Rule, Translation, becomes, pointless, refused
from tokenloom_service.process import ServiceError
from tokenloom_worker.settings import CPU_MAX_RUNNING

_NO_LIMIT = "the limits are tokenloom's own, which /info gives"
_SCHEDULED = "prompts are read in chunks, between the steps of running streams"
_LOOPBACK = "note: listening on this machine only. Add --hostname 0.0.0.0 to open it to others."


def _limit_requests(translation: Translation, flag: str, value: str) -> None:
    running = min(int(value), translation.options.get("max_running", CPU_MAX_RUNNING))
    translation.options |= {"max_running": running, "max_waiting": int(value) - running}


def _limit_payload(translation: Translation, flag: str, value: str) -> None:
    why = f"the limit is {MAX_REQUEST_BYTES} bytes"
    (refused if int(value) > MAX_REQUEST_BYTES else pointless)(why).apply(translation, flag, value)


def _quantize(translation: Translation, flag: str, value: str) -> None:
    rule = refused("use int8 or int4, or quantise the checkpoint first")
    if value in ("awq", "compressed-tensors", "gptq", "marlin"):
        rule = pointless("the checkpoint says so")
    elif value in ("none", "int8", "int4", "bitsandbytes", "eetq"):  # ours, and TGI's of 8 bits
        rule = becomes("quantize", lambda name: name if name in ("none", "int4") else "int8")
    rule.apply(translation, flag, value)


def _cache_dtype(translation: Translation, flag: str, value: str) -> None:
    eight_bits = refused("on a CPU, use int8; a GPU's cache has the weights' dtype")
    rule = eight_bits if value.startswith("fp8") else becomes("kv_cache_dtype")
    rule.apply(translation, flag, value)


_RULES: dict[str, Rule] = {
    "--model-id": becomes("model"),
    "--lora-adapters": becomes("lora_adapters", repeats=True),
    "--tokenizer-config-path": becomes("chat_template"),
    "--huggingface-hub-cache": Rule(lambda t, _, path: t.environment.update(HF_HUB_CACHE=path)),
    "--hostname": becomes("host"),
    "-p": becomes("port"),
    "--api-key": becomes("api_keys"),
    "--cors-allow-origin": becomes("cors_origins", repeats=True),
    "--max-total-tokens": becomes("max_model_len"),
    "--max-batch-size": becomes("max_running", int),
    "--max-concurrent-requests": Rule(_limit_requests),
    "--graceful-termination-timeout -g": becomes("grace_period"),
    "--payload-limit": Rule(_limit_payload),
    "--quantize": Rule(_quantize),
    "--prometheus-port": becomes("metrics_port"),
    "--json-output": Rule(lambda t, *_: t.options.update(log_format="json"), switch=True),
    "--otlp-service-name": Rule(lambda t, _, name: t.environment.update(OTEL_SERVICE_NAME=name)),
    "--num-shard": becomes("tensor_parallel", int),
    "--sharded": becomes("sharded", str.lower),  # settled last, since it depends on the number
    "--rope-scaling": refused("set rope_scaling in the checkpoint's config.json"),
    "--rope-factor": refused("set rope_scaling in the checkpoint's config.json"),
    "--kv-cache-dtype": Rule(_cache_dtype),
    "--weights-cache-override": refused("give the folder as --model-id"),
    "--ngrok": refused("run ngrok beside it", switch=True),
    "--max-input-tokens --max-input-length": pointless("a prompt may fill the context"),
    "--usage-stats": pointless("nothing is ever reported"),
    "--env -e": pointless("run `tokenloom doctor`", switch=True),
    "--disable-custom-kernels": pointless("the kernels are chosen by the model", switch=True),
    "--disable-grammar-support": pointless("grammars cost nothing until used", switch=True),
    "--enable-prefill-logprobs": pointless("they are always available", switch=True),
    **rules.all_pointless(
        {
            "cuda-graphs": "graphs cover every batch size",
            "master-addr master-port shard-uds-path": "ranks find each other by themselves",
            "max-best-of max-stop-sequences max-top-n-tokens max-client-batch-size": _NO_LIMIT,
            "max-batch-prefill-tokens max-waiting-tokens waiting-served-ratio": _SCHEDULED,
            "max-batch-total-tokens cuda-memory-fraction": "--kv-cache-gb sizes the cache",
            "validation-workers": "workers tokenize on threads of their own",
            "ngrok-authtoken ngrok-edge": "what it sets up is not used",
            "watermark-gamma watermark-delta": "a request for a watermark is refused",
        }
    ),
}
# Our own flags of the same names need only their variables.
_SHARED = {
    "--revision": becomes("revision"),
    "--dtype": becomes("dtype"),
    "--speculate": becomes("speculate"),
    "--port": becomes("port"),
    "--otlp-endpoint": becomes("otlp_endpoint"),
    "--trust-remote-code": becomes("trust_remote_code", switch=True),
}
# Containers set HOSTNAME to their own name, and shells ENV to a file.
_NO_VARIABLE = ("--hostname", "--env", "-p", "-g", "-e")


def translate(
    arguments: Sequence[str], environment: Mapping[str, str], our_valued_flags: Collection[str]
) -> Translation:
    if "--help" in arguments:
        return Translation("serve", ["--help"])
    given, rest = rules.parse(_RULES, arguments, our_valued_flags, abbreviations=False)
    translation = Translation("serve", rest)
    names_a_model = environment.get("TOKENLOOM_MODEL") or any(w[:1] != "-" for w in rest)
    # Variables such as PORT and REVISION count only where this is clearly the launcher's line.
    if "--model-id" in given or (environment.get("MODEL_ID") and not names_a_model):
        variables = {k: v for k, v in _from_variables(environment).items() if k not in given}
        rules.apply_all(_SHARED | _RULES, variables, translation)
        model = {"model": translation.options.pop("model")} if "--model-id" in variables else {}
        # TGI claims no second port.
        translation.defaults = {"port": 3000, "grpc_port": 0} | translation.options
        translation.options = model
        hosts = [word for word in (*given, *rest) if word.startswith("--host")]
        if not (hosts or environment.get("TOKENLOOM_HOST")):
            translation.notes.append(_LOOPBACK)
    _settle_shards(rules.apply_all(_RULES, given, translation), environment)
    return translation


def _settle_shards(translation: Translation, environment: Mapping[str, str]) -> None:
    sharded = translation.options.pop("sharded", translation.defaults.pop("sharded", None))
    count = (translation.defaults | translation.options).get("tensor_parallel")
    if sharded not in (None, "true", "false"):
        raise ServiceError(f"--sharded cannot be {sharded!r}: it is true or false")
    if sharded and count and (sharded == "true") != (count > 1):
        raise ServiceError(f"--sharded {sharded} contradicts --num-shard {count}")
    if sharded == "true" and not count:
        if len(cards := environment.get("CUDA_VISIBLE_DEVICES", "").split(",")) < 2:
            raise ServiceError("--sharded true needs --num-shard, or CUDA_VISIBLE_DEVICES")
        translation.defaults["tensor_parallel"] = len(cards)


def _from_variables(environment: Mapping[str, str]) -> dict[str, str]:
    given = {}
    for key, rule in (_SHARED | _RULES).items():
        for flag in set(key.split()).difference(_NO_VARIABLE):
            value = environment.get(flag[2:].upper().replace("-", "_"), "")
            if value and not (rule.switch and value.lower() in ("false", "0")):
                given[key] = value
    return given
