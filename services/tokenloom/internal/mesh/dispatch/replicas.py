"""Which of the listed workers can take a call now."""

from collections.abc import Iterable

from tokenloom._errors import TokenloomError
from tokenloom.internal.images import unseen
from tokenloom.internal.mesh.dispatch.call import Call
from tokenloom.internal.mesh.dispatch.links import Links
from tokenloom.internal.reasons import Reason
from tokenloom.internal.resuming import hints
from tokenloom.internal.routing.directory import Directory
from tokenloom.internal.routing.prefixes import adapter_checksum, for_model, generation_checksum
from tokenloom.internal.routing.routes import Route, choose_route
from tokenloom.internal.rpc.failures import broke_off
from tokenloom.v1.model_pb2 import CAPABILITY_BATCH_INVARIANT, CAPABILITY_IMAGES, Model
from tokenloom.v1.registry_pb2 import WORKER_STATE_READY, WORKER_STATE_UNHEALTHY


class Replicas:
    def __init__(self, directory: Directory, links: Links) -> None:
        self._directory = directory
        self._links = links

    def usable(self, route: Route) -> bool:
        return (
            route.worker.state == WORKER_STATE_READY and route.endpoint not in self._links.set_aside
        )

    def available(self, routes: Iterable[Route]) -> list[Route]:
        """The usable routes. With none, the routes that are only silent and may wake."""
        ready = [route for route in routes if route.worker.state == WORKER_STATE_READY]
        return list(filter(self.usable, ready)) or list(filter(self._links.silent_link, ready))

    def why_unusable(self, routes: list[Route]) -> TokenloomError:
        for route in routes:
            if error := self._links.set_aside.get(route.endpoint):
                return error
        message = "no worker for this model is taking requests"
        if any(r.worker.state == WORKER_STATE_UNHEALTHY for r in routes):
            message += ": an engine or upstream server is down, and its worker's log says why"
        return Reason.NO_WORKERS.error(message)

    def successor(self, call: Call) -> Route | None:
        """For a Handoff. A superseded worker has time to finish a call that a move could change."""
        replica = self.awake(call, may_restart=False)
        if not (replica and call.history.token_ids and call.route and call.route.worker.superseded):
            return replica
        model = self._directory.replicas(call.model)[replica]
        is_exact = CAPABILITY_BATCH_INVARIANT in model.capabilities and call.continues_alike_on(
            model
        )
        return replica if is_exact else None

    def choose(self, call: Call, may_restart: bool = True, silent_too: bool = True) -> Route:
        replicas = self._directory.replicas(call.model)
        if call.image_bytes:
            replicas = _seeing(call, replicas)
        tried = call.refused_by | call.failed_upstream
        routes = self.available(replicas) if silent_too else filter(self.usable, replicas)
        untried = {route: replicas[route] for route in routes if route.endpoint not in tried}
        # Whether a model that is not loaded can continue a call shows only once it is loaded.
        stand_ins = [route for route in untried if may_restart and route.worker.stand_in]
        if not (suitable := call.suitable(untried, may_restart) or stand_ins):
            if untried and call.last_error and call.prefers_restart:
                call.interrupted = False  # so that it does not wait
                raise broke_off(call.last_error)
            raise call.last_error or self.why_unusable(list(replicas))
        preferred = _standbys(call, suitable) or _remembering(call, suitable, replicas)
        model = replicas[suitable[0]]
        adapter = adapter_checksum(model) if model.parent else None
        return choose_route(preferred or suitable, for_model(call.prefixes, model), adapter)

    def awake(self, call: Call, may_restart: bool = True) -> Route | None:
        """A replica that is not silent, if there is any."""
        try:
            return self.choose(call, may_restart, silent_too=False)
        except TokenloomError:
            return None


def _seeing(call: Call, replicas: dict[Route, Model]) -> dict[Route, Model]:
    """An older worker is never sent an image, which could be large enough to end its stream."""
    able = {
        route: model
        for route, model in replicas.items()
        if CAPABILITY_IMAGES in model.capabilities or route.worker.stand_in
    }
    if not able:
        raise unseen(call.start.spec.chat, next(iter(replicas.values())))
    return able


def _remembering(call: Call, routes: list[Route], models: dict[Route, Model]) -> list[Route]:
    """The worker that is likeliest to remember a call with a key, if the call has run before."""
    recall = call.start.recall
    if not (recall.key and call.under_way):
        return []
    if call.started:  # if it has only lost its gateway, its worker is among the routes
        hint = hints.hint_for(call.history.accepted.worker_id, call.history.accepted)
    else:
        hint = recall.worker_hint
    return [hints.best_match(hint, recall.key, {route: models[route] for route in routes})]


def _standbys(call: Call, routes: list[Route]) -> list[Route]:
    """The replicas that hold the call's context. A turn there comes sooner than a long prefill."""
    if not (call.started and any(route.worker.load.standby_for for route in routes)):
        return []
    accepted = call.history.accepted
    checksum = generation_checksum(call.start.spec, accepted)
    standbys = [route for route in routes if checksum in route.worker.load.standby_for]
    # A call that arrives as a resume may have lost only its gateway. Its worker then has the whole
    # context, of which a standby may have only a part.
    writer = [route for route in routes if route.worker.id == accepted.worker_id]
    return writer if standbys and writer and not call.id else standbys
