"""`tokenloom doctor --registry`: checks a running mesh from where it is run."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import partial

import grpc

from tokenloom import TokenloomError, __version__
from tokenloom.internal.mesh.mesh import Mesh
from tokenloom.internal.reasons import Reason
from tokenloom.internal.routing.directory import names_of
from tokenloom.internal.rpc import failures
from tokenloom.internal.rpc.security import Security
from tokenloom.internal.rpc.transport import LOCAL_MESH
from tokenloom.internal.upstream import runs_upstream
from tokenloom.v1 import generate_pb2 as pb
from tokenloom.v1 import model_pb2, registry_pb2
from tokenloom.v1.embed_pb2 import EmbedInput, EmbedRequest
from tokenloom.v1.embed_pb2_grpc import EmbedServiceStub
from tokenloom.v1.generate_pb2_grpc import GenerateServiceStub
from tokenloom.v1.model_pb2_grpc import ModelServiceStub
from tokenloom.v1.registry_pb2 import Worker
from tokenloom.v1.registry_pb2_grpc import RegistryServiceStub
from tokenloom_cli.connection import ConnectionSettings
from tokenloom_service.findings import SETUP, Finding
from tokenloom_service.settings import parse_registries

_DIAL_SECONDS, _ANSWER_SECONDS = 5, 120
_PROMPT = "Hello"
_READ_ITS_LOG = (
    "Read that worker's log, and check its upstream, or run `tokenloom doctor` on its model."
)


def examine_mesh(settings: ConnectionSettings) -> Iterator[Finding]:
    addresses = parse_registries(settings.registry)
    security = replace(settings, mesh_token=settings.api_key or settings.mesh_token).security()
    with closing(Mesh(addresses, security, replica_wait=0)) as mesh, ThreadPoolExecutor(16) as pool:
        answers = list(pool.map(partial(_ask_registry, security), addresses))
        reached = [(finding, is_gateway) for finding, is_gateway in answers if not finding.blame]
        # Of the default addresses, one is enough.
        shown = reached if reached and settings.registry == LOCAL_MESH else answers
        yield from (finding for finding, _ in shown)
        if not reached:
            return
        if not (workers := _all_workers(mesh)):
            remedy = (
                "Start one with this --registry, or read its log: it says why it is not listed."
            )
            yield Finding("workers", "no worker is registered", remedy, SETUP)
        elif gateways := [
            a for a, (_, is_gateway) in zip(addresses, answers, strict=True) if is_gateway
        ]:
            yield Finding("workers", "each model is tried through the gateway, and no worker alone")
            yield from map(_state, workers)
            with security.open_channel(gateways[0]) as channel:
                loaded = names_of(worker for worker in workers if not worker.stand_in)
                for model in (model for model in mesh.models() if model.names[0] in loaded):
                    yield _try_model(channel, model, f"{model.names[0]} at {gateways[0]}")
        else:
            for findings in pool.map(partial(_check_worker, security), workers):
                yield from findings
        yield from _compare([worker for worker in workers if not worker.stand_in])


def _all_workers(mesh: Mesh) -> list[Worker]:
    mesh.await_settled()
    return sorted(mesh.workers(), key=lambda worker: worker.address)


def _ask_registry(security: Security, address: str) -> tuple[Finding, bool]:
    """The finding, and whether a gateway answered."""
    with security.open_channel(address) as channel:
        watch = RegistryServiceStub(channel).Watch(registry_pb2.WatchRequest(), _DIAL_SECONDS)
        try:
            is_gateway = next(watch).from_gateway
        except grpc.RpcError as error:
            remedy = "Check that a registry or a gateway's gRPC port is there, and its --host."
            return _refusal("registry", address, failures.from_rpc(error, address), remedy), False
    kind = "gateway" if is_gateway else "registry"
    return Finding("registry", f"the {kind} at {address} answers, and lets us in"), is_gateway


def _check_worker(security: Security, worker: Worker) -> list[Finding]:
    who = f"worker {worker.id} at {worker.address}"
    findings = [_state(worker)]
    if worker.stand_in:  # trying its model would load it
        return findings
    with security.open_channel(worker.address) as channel:
        try:
            request = model_pb2.ListModelsRequest()
            served = ModelServiceStub(channel).ListModels(request, timeout=_DIAL_SECONDS).models
        except grpc.RpcError as error:
            remedy = "Give it --host 0.0.0.0, and an --advertise address that gateways can reach."
            failure = failures.from_rpc(error, worker.address)
            return [*findings, _refusal("address", who, failure, remedy)]
        if list(served) != list(worker.models):
            message = f"another process answers at {worker.address}, which {worker.id} advertises"
            return [*findings, Finding("address", message, "Correct its --advertise.", SETUP)]
        findings.append(Finding("address", f"{who} answers there, and lets us in"))
        if worker.state == registry_pb2.WORKER_STATE_READY:
            findings += [_try_model(channel, model, who) for model in served]
    return findings


def _state(worker: Worker) -> Finding:
    names = ", ".join(model.names[0] for model in worker.models)
    if worker.stand_in == registry_pb2.STAND_IN_FAILED:
        remedy = "A request for it gives the cause. Mend that, and run `tokenloom reload`."
        return Finding("worker", f"{names} could not be loaded", remedy, SETUP)
    if worker.loading.model:
        return Finding("worker", f"{worker.loading.model} is still loading, so it is not tried")
    if worker.stand_in:
        return Finding("worker", f"{names} is not loaded until it is used, so it is not tried")
    message = f"worker {worker.id} runs tokenloom {worker.version} with {names}"
    if worker.state == registry_pb2.WORKER_STATE_UNHEALTHY:
        return Finding("worker", f"{message}, but its engine has stopped", _READ_ITS_LOG, SETUP)
    if worker.state == registry_pb2.WORKER_STATE_DRAINING:
        return Finding("worker", f"{message}, and is leaving", "Start another in its place.")
    return Finding("worker", message)


def _try_model(channel: grpc.Channel, model: model_pb2.Model, who: str) -> Finding:
    name, completes = model.names[0], model_pb2.CAPABILITY_COMPLETION in model.capabilities
    try:
        if not (completes or model_pb2.CAPABILITY_CHAT in model.capabilities):
            wanted = EmbedRequest(model=name, inputs=[EmbedInput(text=_PROMPT)])
            vector = EmbedServiceStub(channel).Embed(wanted, _ANSWER_SECONDS).embeddings[0]
            return Finding("generation", f"{who} gives an embedding of {len(vector.values)} values")
        parameters = pb.Parameters(max_tokens=8, temperature=0)
        spec = pb.GenerationSpec(model=name, prompt=_PROMPT, parameters=parameters)
        if not completes:  # an upstream server may only chat
            spec.chat.messages.add(role="user", content=_PROMPT)
        done = GenerateServiceStub(channel).Complete(pb.CompleteRequest(spec=spec), _ANSWER_SECONDS)
    except grpc.RpcError as error:
        return _refusal("generation", who, failures.from_rpc(error, who), _READ_ITS_LOG)
    verb = "continues" if completes else "answers"
    return Finding("generation", f"{who} {verb} {_PROMPT!r} with {done.answer.text!r}")


def _refusal(check: str, who: str, error: TokenloomError, remedy: str) -> Finding:
    if error.code == grpc.StatusCode.UNAUTHENTICATED:
        remedy = "Give every service and this command one --mesh-token; a gateway needs --api-key."
        return Finding("token", f"{who} refuses us: {error}", remedy, SETUP)
    if error.reason == Reason.UNREACHABLE:
        remedy += " With TLS, every side needs the --mesh-ca options."
    return Finding(check, f"{who} failed: {error}", remedy, SETUP)


def _compare(workers: list[Worker]) -> Iterator[Finding]:
    if versions := _differing(((w, w.version) for w in workers), also=__version__):
        message = f"releases differ; this command is {__version__}"
        yield Finding("versions", message, "Finish the upgrade when you can.", None, versions)
    replicas: dict[str, list[tuple[Worker, model_pb2.Model]]] = defaultdict(list)
    for worker in workers:
        for model in worker.models:
            replicas[model.names[0]].append((worker, model))
    for name, group in replicas.items():
        # Only a worker that has loaded the checkpoint itself knows its weights.
        own = [(w, m) for w, m in group if not runs_upstream(m)]
        if own:
            yield _compare_replicas(name, own)
        outside = [m for _, m in group if runs_upstream(m)]
        if in_text := sum(model_pb2.CAPABILITY_RESUME not in m.capabilities for m in outside):
            count = f"{in_text} worker{'s' * (in_text > 1)} with --upstream and no tokenizer"
            yield Finding("replicas", f"{name} has {count}, where not every stream resumes")


def _compare_replicas(name: str, group: list[tuple[Worker, model_pb2.Model]]) -> Finding:
    def differing(value: Callable[[model_pb2.Model], str]) -> list[str]:
        return _differing((worker, value(model)) for worker, model in group)

    if odd := differing(lambda model: model.model_fingerprint):
        message = f"replicas of {name} differ in fingerprint, so streams cannot move between them"
        remedy = "Give them the same files, --revision and --chat-template, or each its own --name."
        return Finding("replicas", message, remedy, SETUP, odd)
    if odd := differing(lambda model: f"{model.numerics_id} ({model.dtype})"):
        message = f"replicas of {name} differ in numerics, so a stream that moves may change"
        return Finding("replicas", message, "Run one release with one --dtype.", None, odd)
    alike = f"{len(group)} replicas, with one fingerprint and the same numerics"
    return Finding("replicas", f"{name} has {alike if len(group) > 1 else 'one worker'}")


def _differing(values: Iterable[tuple[Worker, str]], also: str | None = None) -> list[str]:
    """A line for each worker, unless all have the same value."""
    pairs = list(values)
    same = len({value for _, value in pairs} | ({also} if also else set())) <= 1
    return [] if same else [f"{w.id} at {w.address}: {value}" for w, value in pairs]
