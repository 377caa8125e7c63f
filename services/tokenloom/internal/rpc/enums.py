"""The protos' enum values, as JSON, logs and Python callers get them."""

from typing import Any

from tokenloom.v1.generate_pb2 import FinishReason
from tokenloom.v1.model_pb2 import Capability
from tokenloom.v1.registry_pb2 import StandIn, Worker, WorkerState


def _names(enum: Any) -> dict[int, str]:
    prefix = enum.Name(0).removesuffix("UNSPECIFIED")
    return {number: name.removeprefix(prefix).lower() for name, number in enum.items()}


CAPABILITY_NAMES, FINISH_NAMES, STATE_NAMES = map(_names, (Capability, FinishReason, WorkerState))
_STAND_IN_NAMES = _names(StandIn)


def state_name(worker: Worker) -> str:
    if worker.stand_in:
        return _STAND_IN_NAMES.get(worker.stand_in, "unknown")
    return STATE_NAMES.get(worker.state, "unknown")
