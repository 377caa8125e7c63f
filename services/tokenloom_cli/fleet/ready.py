"""What `serve` prints once it is ready."""

import json
import shlex
import socket
from collections.abc import Collection
from typing import Any

from tokenloom.internal.rpc import addresses
from tokenloom.v1 import model_pb2 as pb
from tokenloom_cli.fleet.served import Served
from tokenloom_cli.processes.supervisor import Child
from tokenloom_gateway.settings import GatewaySettings
from tokenloom_registry.settings import RegistrySettings
from tokenloom_store.database.location import locate
from tokenloom_store.settings import StoreSettings

_NAMED_MODELS = 12
_QUESTION = "Why is the sky blue?"
# A model gets the first of these that it can do.
_EXAMPLES: dict[int, tuple[str, dict[str, Any]]] = {
    pb.CAPABILITY_CHAT: (
        "/v1/chat/completions",
        {"messages": [{"role": "user", "content": _QUESTION}], "max_tokens": 100},
    ),
    pb.CAPABILITY_RERANK: (
        "/v1/rerank",
        {"query": _QUESTION, "documents": ["Whales sing.", "Air scatters blue light."]},
    ),
    pb.CAPABILITY_CLASSIFY: ("/classify", {"input": "I love it."}),
    pb.CAPABILITY_COMPLETION: ("/v1/completions", {"prompt": "The sky is", "max_tokens": 100}),
    pb.CAPABILITY_EMBED: ("/v1/embeddings", {"input": _QUESTION}),
}


def ready_message(
    gateway: Child,
    models: Collection[Served],
    storage: StoreSettings | None,
    registry: RegistrySettings,
) -> str:
    settings: GatewaySettings = gateway.settings
    http = addresses.local_address(settings.host, gateway.ports["port"])
    url = f"{'https' if settings.tls_cert else 'http'}://{http}/v1"
    grpc = addresses.local_address(settings.host, gateway.ports["grpc_port"])
    names = [m[0] for served in models if not served.failure for m in served.deployment.models]
    lines = ["", f"tokenloom is ready at {url} (gRPC at {grpc}), serving {_listed(names)}", ""]
    if names:
        path, body = _example(models, names[0])
        target = shlex.quote(url.removesuffix("/v1") + path)
        key = ' -H "Authorization: Bearer $API_KEY"' if settings.demands_key else ""
        lines += [f"  curl {target}{key} -d {shlex.quote(json.dumps(body))}", ""]
    lines += [f"{s.deployment.name} is NOT served: {s.failure}" for s in models if s.failure]
    if idle := [s.deployment.name for s in models if s.deployment.idle_seconds and not s.failure]:
        lines.append(f"Loaded when asked for: {_listed(idle)}")
    lines.append(f"A browser can watch it and chat at {url.removesuffix('v1')}ui")
    if storage:
        location = locate(storage.database)
        lines.append(f"Responses, files and batches are kept for {storage.retention} in {location}")
    else:
        lines.append("Nothing is stored")
    return "\n".join([*lines, _how_to_join(registry), ""])


def _example(models: Collection[Served], first_name: str) -> tuple[str, dict[str, Any]]:
    """A route and a body for the first loaded model. What an idle one can do is not yet known."""
    listings = (replica.listing for served in models for replica in served.replicas)
    known = (model for worker in listings if worker for model in worker.models)
    suiting = ((m.names[0], able) for m in known for able in _EXAMPLES if able in m.capabilities)
    name, capability = next(suiting, (first_name, pb.CAPABILITY_CHAT))
    path, fields = _EXAMPLES[capability]
    return path, {"model": name, **fields}


def _listed(names: list[str]) -> str:
    more = len(names[_NAMED_MODELS:])
    return (", ".join(names[:_NAMED_MODELS]) or "no model") + f" and {more} more" * bool(more)


def _how_to_join(registry: RegistrySettings) -> str:
    host = socket.gethostname() if addresses.is_wildcard(registry.host) else registry.host
    command = f"tokenloom worker MODEL --registry {addresses.join(host, registry.port)}"
    if addresses.is_loopback(registry.host):
        who, command = "Further workers on this machine", f"{command} --port 0"
    else:
        who, command = "Further workers", f"{command} --host 0.0.0.0"
        command += " --insecure" * (not (registry.mesh_token or registry.mesh_mutual_tls))
    needs = ["TOKENLOOM_MESH_TOKEN"] * bool(registry.mesh_token)
    needs += ["TLS options"] * bool(registry.mesh_tls)
    given = f", given the same {' and '.join(needs)}," if needs else ""
    return f"{who}{given} can join with: {command}"
