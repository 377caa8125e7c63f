"""Keeps one long call open to each registry, whenever it starts and wherever its name points."""

import random
import socket
import threading
import time
from collections import ChainMap, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import grpc

from tokenloom._errors import TokenloomError
from tokenloom.internal.reasons import Reason
from tokenloom.internal.rpc import addresses, failures
from tokenloom.internal.rpc.security import Security
from tokenloom.v1.registry_pb2_grpc import RegistryServiceStub

# Capped well below a lease period, so that workers are back before a new registry is warm.
_FIRST_RETRY_SECONDS, _LAST_RETRY_SECONDS = 0.05, 1.0
_RESOLVE_SECONDS = 2.0
# An address is kept for this many DNS answers. Otherwise a worker could leave a registry before
# the gateways that watch that registry have found the next one.
_ANSWERS_KEPT = 3


@dataclass
class _Dialer:
    name: str  # the host as the user gave it, which a certificate must match
    stop: threading.Event = field(default_factory=threading.Event)
    channel: grpc.Channel | None = None


class RegistryCalls:
    """Runs `converse(address, stub)` on a thread for each registry, again whenever it ends.

    A name with several addresses is several registries. `on_lost(address, error)` follows each
    ended call, and each failure to resolve a name.
    """

    def __init__(
        self,
        targets: Sequence[str],
        security: Security,
        converse: Callable[[str, RegistryServiceStub], None],
        on_lost: Callable[[str, TokenloomError], None],
    ) -> None:
        self._security = security
        self._converse = converse
        self._on_lost = on_lost
        self._closed = threading.Event()
        self._lock = threading.Lock()
        self._resolved: dict[str, dict[str, str]] = {}  # target, address, host name
        self._dialers: dict[str, _Dialer] = {}
        for target in targets:
            threading.Thread(target=self._follow, args=(target,), daemon=True).start()

    def close(self) -> None:
        self._closed.set()
        self._reconcile()

    def _follow(self, target: str) -> None:
        host, port = addresses.split(target)
        answers: deque[dict[str, str]] = deque(maxlen=_ANSWERS_KEPT)
        while not self._closed.is_set():
            try:
                found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
            except (OSError, UnicodeError) as error:  # known addresses outlast a DNS failure
                self._on_lost(target, Reason.UNREACHABLE.error(f"{target}: {error}"))
            else:
                answers.append({addresses.join(str(entry[4][0]), port): host for entry in found})
                with self._lock:
                    self._resolved[target] = dict(ChainMap(*answers))
                self._reconcile()
            self._closed.wait(_RESOLVE_SECONDS)

    def _reconcile(self) -> None:
        with self._lock:
            wanted = {} if self._closed.is_set() else ChainMap(*self._resolved.values())
            for address in wanted.keys() - self._dialers.keys():
                dialer = self._dialers[address] = _Dialer(wanted[address])
                threading.Thread(target=self._dial, args=(address, dialer), daemon=True).start()
            for address in self._dialers.keys() - wanted.keys():
                dialer = self._dialers.pop(address)
                dialer.stop.set()
                if dialer.channel:
                    dialer.channel.close()

    def _dial(self, address: str, dialer: _Dialer) -> None:
        delay = _FIRST_RETRY_SECONDS
        while True:
            dialled_at = time.monotonic()
            with self._security.open_channel(address, dialer.name) as channel:
                with self._lock:
                    if dialer.stop.is_set():
                        return
                    dialer.channel, stub = channel, RegistryServiceStub(channel)
                error = Reason.UNREACHABLE.error(f"{address} ended the call")
                try:
                    self._converse(address, stub)
                except grpc.RpcError as failure:
                    error = failures.from_rpc(failure, address)
                except ValueError:  # how gRPC reports a channel that was closed under a new call
                    if not dialer.stop.is_set():
                        raise
            if not self._closed.is_set():
                self._on_lost(address, error)
            if time.monotonic() - dialled_at > _LAST_RETRY_SECONDS:
                delay = _FIRST_RETRY_SECONDS
            dialer.stop.wait(delay * random.uniform(0.5, 1))
            delay = min(2 * delay, _LAST_RETRY_SECONDS)
