"""Recall.worker_hint, which says in four bytes who writes an answer, and with which model."""

import zlib

from tokenloom.internal.routing.routes import Route
from tokenloom.v1.generate_pb2 import Accepted
from tokenloom.v1.model_pb2 import Model

_MODEL_BITS = 0xFFFF


def hint_for(worker_id: str, model: Accepted | Model) -> int:
    return _short(worker_id) << 16 | _short(model.model_fingerprint + model.numerics_id)


def best_matches(hint: int, replicas: dict[Route, Model]) -> list[Route]:
    """The worker itself or, failing that, the replicas that give the same tokens."""
    own = {route: hint_for(route.worker.id, model) for route, model in replicas.items()}
    return [route for route in own if own[route] >> 16 == hint >> 16] or [
        route for route in own if own[route] & _MODEL_BITS == hint & _MODEL_BITS
    ]


def _short(name: str) -> int:
    return zlib.crc32(name.encode()) & 0xFFFF
