"""Recall.worker_hint, which says in four bytes who writes an answer, and with which model."""

import hashlib
import zlib

from tokenloom.internal.routing.routes import Route
from tokenloom.v1.generate_pb2 import Accepted
from tokenloom.v1.model_pb2 import Model

_MODEL_BITS = 0xFFFF


def hint_for(worker_id: str, model: Accepted | Model) -> int:
    return _short(worker_id) << 16 | _short(model.model_fingerprint + model.numerics_id)


def best_match(hint: int, key: bytes, replicas: dict[Route, Model]) -> Route:
    """The worker itself or, failing that, a replica that gives the same tokens and has room.

    The key breaks ties, so that a failover and every later reconnection choose the same replica.
    """

    def order(route: Route) -> tuple[bool, bool, bool, bytes]:
        differences = hint ^ hint_for(route.worker.id, replicas[route])
        tie_break = hashlib.blake2b(key + route.worker.id.encode(), digest_size=8).digest()
        return bool(differences >> 16), bool(differences & _MODEL_BITS), route.full, tie_break

    return min(replicas, key=order)


def _short(name: str) -> int:
    return zlib.crc32(name.encode()) & 0xFFFF
