"""How many lines of batches this gateway takes, so that interactive requests keep their room."""

from collections.abc import Iterable

from tokenloom.v1.batch_pb2 import BatchOffer
from tokenloom.v1.model_pb2 import CAPABILITY_RESUME, Model
from tokenloom.v1.registry_pb2 import WORKER_STATE_READY, Worker
from tokenloom_gateway.keys.key import Key
from tokenloom_gateway.keys.keyring import Keyring
from tokenloom_gateway.keys.usage import Usage

_USUAL_SLOTS = 64  # of a worker that reports none
_EMBEDDING_CALLS = 8  # for each worker. They have no priority, so others queue behind them
_ANY_NUMBER = 2**20
_TOKENS_PER_LINE = 4096  # a guess, since a line's cost is known only at its end


def offer_of(workers: Iterable[Worker], keyring: Keyring) -> BatchOffer:
    # A removed key is offered too, so that its lines fail by name. One that this process never
    # knew may belong to another mesh on the same database.
    owners = {caller: _places_of(key) for caller, key in keyring.callers.items()}
    return BatchOffer(
        pools=_pools_of(workers), owners=owners if keyring.demands_key else {"": _ANY_NUMBER}
    )


def _pools_of(workers: Iterable[Worker]) -> list[BatchOffer.Pool]:
    """Models on the same workers, such as a base and its adapters, share those workers' slots."""
    replicas: dict[str, list[tuple[Worker, Model]]] = {}
    for worker in sorted(workers, key=lambda worker: worker.id):
        for model in worker.models if worker.state == WORKER_STATE_READY else ():
            replicas.setdefault(model.names[0], []).append((worker, model))
    bases = [name for name, group in replicas.items() if not group[0][1].parent]
    pools: dict[tuple[str, ...], BatchOffer.Pool] = {}
    for name, group in replicas.items():
        if (ids := tuple(worker.id for worker, _ in group)) not in pools:
            pools[ids] = BatchOffer.Pool(
                generations=sum(_slots_of(*replica) for replica in group),
                embedding_calls=_EMBEDDING_CALLS * len(group),
            )
        pools[ids].names.extend(dict.fromkeys(n for _, model in group for n in model.names))
        if bases == [name]:
            pools[ids].names.append("")  # as in a request, no name is the only base
    return list(pools.values())


def _slots_of(worker: Worker, model: Model) -> int:
    slots = worker.load.max_running or _USUAL_SLOTS
    return slots if has_priorities(model) else max(1, slots // 2)


def has_priorities(model: Model) -> bool:
    """An upstream with no tokenizer has none, and its worker refuses any."""
    return CAPABILITY_RESUME in model.capabilities


def leaves_room(key: Key, usage: Usage) -> bool:
    """Whether a line may begin: half of each of a key's limits is for interactive requests."""
    if key.max_concurrent and usage.in_flight >= _half_of(key.max_concurrent):
        return False
    return not key.tokens_per_minute or usage.settle() <= key.tokens_per_minute / 2


def _places_of(key: Key | None) -> int:
    places = _ANY_NUMBER
    if key and key.max_concurrent:
        places = _half_of(key.max_concurrent)
    if key and key.tokens_per_minute:
        places = min(places, _half_of(key.tokens_per_minute // _TOKENS_PER_LINE))
    return places


def _half_of(count: int) -> int:
    return max(1, count // 2)
