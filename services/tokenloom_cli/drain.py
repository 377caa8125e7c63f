"""`tokenloom drain`."""

import time
from collections.abc import Sequence
from contextlib import ExitStack

import grpc

from tokenloom import Client
from tokenloom.internal.routing.directory import is_leaving, names_of
from tokenloom.internal.rpc import addresses, failures
from tokenloom.internal.rpc.enums import state_name
from tokenloom.v1.registry_pb2 import Worker
from tokenloom.v1.worker_pb2 import DrainRequest, DrainResponse
from tokenloom.v1.worker_pb2_grpc import WorkerServiceStub
from tokenloom_cli.connection import ConnectionSettings
from tokenloom_service.process import ServiceError

_CALL_SECONDS = 10
_POLL_SECONDS = 0.1
_FIRST_PROGRESS_SECONDS, _PROGRESS_SECONDS = 1, 5  # a hand-over takes less than the first


class _Drain:
    def __init__(self, channel: grpc.Channel, address: str, retire: bool) -> None:
        self._stub, self._address = WorkerServiceStub(channel), address
        try:
            reply = self._stub.Drain(
                DrainRequest(until_finished=True, retire=retire), _CALL_SECONDS
            )
        except grpc.RpcError as error:
            raise failures.from_rpc(error, address) from error
        self.replaced = reply.replaced
        self._progress_at = time.monotonic() + _FIRST_PROGRESS_SECONDS
        _say(f"{address} is draining {reply.generations} generations")
        if self.replaced:
            _say(
                "`tokenloom serve` is restarting it: a new worker is starting now. To remove a "
                "model, take it out of the --config file and run `tokenloom reload`"
            )

    def is_over(self) -> bool:
        try:  # asking again changes nothing, and fails once the worker has gone
            reply = self._stub.Drain(DrainRequest(until_finished=True), _CALL_SECONDS)
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
                raise ServiceError(f"{self._address} has stopped answering") from error
            _say(f"{self._address} has left")
            return True
        if reply.generations and time.monotonic() >= self._progress_at:
            self._progress_at = time.monotonic() + _PROGRESS_SECONDS
            _say(f"{self._address} is waiting for {_unfinished(reply)}")
        return False


def drain(name: str, settings: ConnectionSettings, wait: bool) -> None:
    """Returns once the workers have left. With `wait`, `serve` must have replaced them too."""
    with ExitStack() as stack:
        if _is_address(name) and not wait:  # which needs no registry
            client, targets, is_model = None, [name], False
        else:
            client = stack.enter_context(settings.connect())
            targets, is_model = _targets(name, client)
        drains = []
        for address in targets:
            before = client.workers() if client and wait else []
            channel = stack.enter_context(settings.security().open_channel(address))
            drains.append(begun := _Drain(channel, address, retire=is_model))
            # One that was leaving already has its successor, or gets none.
            is_news = not any(w.address == address and is_leaving(w) for w in before)
            if client and wait and begun.replaced and is_news:  # one at a time, so the rest serve
                _await_over([drains.pop()])
                _await_successor(address, before, client)
        _await_over(drains)


def _is_address(name: str) -> bool:
    try:
        return "/" not in name and bool(addresses.split(name))
    except ValueError:
        return False


def _targets(name: str, client: Client) -> tuple[list[str], bool]:
    """The addresses, and whether `name` is a model's."""
    if _is_address(name):
        return [name], False
    workers = client.workers()
    found = [worker for worker in workers if worker.id == name]
    if is_model := not found:
        if name not in names_of(workers):
            ids = ", ".join(worker.id for worker in workers) or "none"
            models = ", ".join(sorted({w.models[0].names[0] for w in workers if w.models}))
            raise ServiceError(
                f"no worker has the id or the model {name!r}; the registered ones are: {ids}"
                f"{models and f', with {models}'}"
            )
        found = _serving(name, workers)
    real = [worker for worker in found if not worker.stand_in]
    if not real:
        _say(f"{name} is {state_name(found[0])}, and has no worker to drain")
    if is_model and (others := {m.names[0] for w in real for m in w.models if name not in m.names}):
        _say(f"the same workers serve {', '.join(sorted(others))}")
    return [worker.address for worker in real], is_model


def _serving(name: str, workers: Sequence[Worker]) -> list[Worker]:
    """As in a request, a model's main name goes before another's alias."""
    mains = {model.names[0] for w in workers for model in w.models if name in model.names}
    if name not in mains and len(mains) > 1:
        raise ServiceError(f"{name!r} is ambiguous; name one of: {', '.join(sorted(mains))}")
    main = name if name in mains else mains.pop()
    return [w for w in workers if any(model.names[0] == main for model in w.models)]


def _await_over(drains: list[_Drain]) -> None:
    while drains := [each for each in drains if not each.is_over()]:
        time.sleep(_POLL_SECONDS)


def _await_successor(address: str, before: Sequence[Worker], client: Client) -> None:
    known = {worker.id for worker in before}
    names = names_of(worker for worker in before if worker.address == address)
    _say("waiting for its replacement to be ready. If that cannot load, serve's log says why")
    while True:
        for worker in client.workers():
            is_new = worker.id not in known and not is_leaving(worker)
            if is_new and not (names and names.isdisjoint(names_of([worker]))):
                _say(f"{worker.address} has taken its place")
                return
        time.sleep(_POLL_SECONDS)


def _unfinished(reply: DrainResponse) -> str:
    count = f"{reply.generations} generation{'s' * (reply.generations > 1)}"
    if not reply.unfinished:
        return f"{count}, for its --grace-period at most: its release cannot wait longer"
    named = (f"request {each.request_id} at {each.tokens} tokens" for each in reply.unfinished)
    more = ", ..." * (reply.generations > len(reply.unfinished))
    return f"{count} that no replica has taken: {', '.join(named)}{more}"


def _say(line: str) -> None:
    print(line, flush=True)
