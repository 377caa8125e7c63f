"""The programs of `python -m fastchat.serve`, as commands."""

import os
from collections.abc import Sequence
from urllib.parse import urlsplit

from tokenloom.internal.rpc import addresses
from tokenloom_cli.compat import rules
from tokenloom_cli.compat.rules import Rule, Translation, becomes, pointless, refused
from tokenloom_service.process import ServiceError

_DEFAULT_MODEL = "lmsys/vicuna-7b-v1.5"
_TEMPLATES = {"one_shot": "zero_shot", "qwen-7b-chat": "chatml", "TinyLlama": "zephyr"}
_STYLES = {"simple": "plain", "rich": "markdown"}
_MESH_TLS = "give the mesh TLS with --mesh-ca, --mesh-cert and --mesh-key, and plain addresses"
_QUANTISED = "serve a quantised checkpoint in transformers' format"
_UPSTREAM = "start {}'s own server, and run `tokenloom worker MODEL --upstream URL`"


def _host_and_port(address: str) -> tuple[str, int]:
    url = urlsplit(address.strip() if "://" in address else f"http://{address.strip()}")
    if url.scheme != "http":
        raise ValueError(_MESH_TLS)
    if not url.hostname:
        raise ValueError("it has no host")
    return url.hostname, url.port or 80


def _controller(address: str) -> str:
    return addresses.local_address(*_host_and_port(address))


def _advertise(translation: Translation, flag: str, address: str) -> None:
    host, port = _host_and_port(address)
    if addresses.is_wildcard(host):
        pointless("a worker is listed where the registry sees it").apply(translation, flag, address)
    else:
        translation.options["advertise"] = addresses.join(host, port)


def _ssl(translation: Translation, flag: str, _: str) -> None:
    for option, variable in (("tls_cert", "SSL_CERTFILE"), ("tls_key", "SSL_KEYFILE")):
        if not os.environ.get(variable):
            raise ServiceError(f"{flag} needs {variable}")
        translation.options[option] = os.environ[variable]


_SERVER = {
    "--host": becomes("host"),
    "--port": becomes("port"),
    "--ssl": refused(_MESH_TLS, switch=True),
}
_MODEL = {
    "--model-path": becomes("model"),
    "--revision": Rule(lambda t, _, value: value == "main" or t.options.update(revision=value)),
    "--dtype": becomes("dtype"),
    "--conv-template": becomes("chat_template", lambda name: _TEMPLATES.get(name, name)),
    "--device": becomes("device"),
    "--num-gpus": becomes("tensor_parallel", lambda count: max(1, int(count))),
    "--gpus": Rule(lambda t, _, cards: t.environment.update(CUDA_VISIBLE_DEVICES=cards)),
    "--max-gpu-memory": pointless("--kv-cache-gb sizes the cache"),
    "--cpu-offloading": refused("the weights must fit on the devices", switch=True),
    "--load-8bit": Rule(lambda t, *_: t.options.update(quantize="int8"), switch=True),
    "--gptq-ckpt": refused(_QUANTISED),
    "--awq-ckpt": refused(_QUANTISED),
    "--gptq-wbits": refused(_QUANTISED, unless=["16"]),
    "--awq-wbits": refused(_QUANTISED, unless=["16"]),
    "--enable-exllama": refused(_QUANTISED, switch=True),
    "--enable-xft": refused("the CPU kernels are tokenloom's own", switch=True),
    **{
        flag: pointless("what it sets up is not used", switch=flag.endswith(("order", "8bit")))
        for flag in (
            *("--gptq-groupsize", "--gptq-act-order", "--awq-groupsize", "--xft-dtype"),
            *("--exllama-max-seq-len", "--exllama-gpu-split", "--exllama-cache-8bit"),
            "--xft-max-seq-len",
        )
    },
}
_CONTROLLER = _SERVER | {"--dispatch-method": pointless("requests go by load and cached prefixes")}
_WORKER = {
    **_SERVER,
    **_MODEL,
    "--worker-address": Rule(_advertise),
    "--controller-address": becomes("registry", _controller),
    "--model-names": becomes("name"),
    "--limit-worker-concurrency": becomes("max_running"),
    "--stream-interval": pointless("every token is sent at once"),
    "--debug": pointless("run `tokenloom doctor`"),
    "--no-register": refused("name a --controller-address where none runs", switch=True),
    "--embed-in-truncate": refused('send "truncate": true with a request', switch=True),
    "--seed": refused("send a seed with each request"),
}
_API_SERVER = {
    **_SERVER,
    "--ssl": Rule(_ssl, switch=True),
    "--controller-address": becomes("registry", _controller),
    "--api-keys": becomes("api_keys"),
    "--allowed-origins": becomes("cors_origins", rules.json_list),
    "--allowed-methods": pointless("allowed origins may use every route"),
    "--allowed-headers": pointless("allowed origins may send any header"),
    "--allow-credentials": refused("cookies are not used; send a key", switch=True),
}
_CLI = {
    **_MODEL,
    "--conv-system-msg": becomes("system"),
    "--temperature": becomes("temperature"),
    "--repetition_penalty": becomes("repetition_penalty"),
    "--max-new-tokens": becomes("max_tokens"),
    "--style": becomes("style", lambda name: _STYLES.get(name, name)),
    "--no-history": becomes("no_history", switch=True),
    "--multiline": pointless("Alt+Enter always starts a new line", switch=True),
    "--mouse": pointless("the terminal keeps the mouse", switch=True),
    "--judge-sent-end": pointless("the model decides where it ends", switch=True),
    "--debug": pointless("`tokenloom doctor` shows the prompt", switch=True),
}
# Our command, the flags, and FastChat's defaults where ours differ.
PROGRAMS: dict[str, tuple[str, dict[str, Rule], dict[str, object]]] = {
    "controller": ("registry", _CONTROLLER, {"insecure": True}),
    "model_worker": ("worker", _WORKER, {"insecure": True, "model": _DEFAULT_MODEL}),
    "openai_api_server": ("gateway", _API_SERVER, {"grpc_port": 0}),
    "cli": ("chat", _CLI, {"model": _DEFAULT_MODEL, "temperature": 0.7, "max_tokens": 512}),
}
INSTEAD = {
    "multi_model_worker": "run `tokenloom serve A B`, or one `tokenloom worker` for each model",
    "vllm_worker": _UPSTREAM.format("vLLM"),
    "sglang_worker": _UPSTREAM.format("SGLang"),
}


def translate(program: str, arguments: Sequence[str]) -> Translation:
    if program in INSTEAD:
        raise ServiceError(f"there is no {program}: {INSTEAD[program]}")
    command, flags, defaults = PROGRAMS[program]
    given, rest = rules.parse(flags, arguments, (), abbreviations=True)
    translation = rules.apply_all(flags, given, Translation(command, rest, defaults=dict(defaults)))
    variables = ("TOKENLOOM_MESH_TOKEN", "TOKENLOOM_MESH_TOKEN_FILE")
    guarded = any(map(os.environ.get, variables)) or any("--mesh-token" in word for word in rest)
    if defaults.get("insecure") and not guarded:
        translation.notes.append(
            f"warning: as in FastChat, anyone who can reach this {program} can use it or join. "
            f"`tokenloom {command}` with --mesh-token closes it."
        )
    return translation
