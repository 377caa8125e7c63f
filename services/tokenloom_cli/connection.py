"""How `status`, `drain`, `chat` and `doctor` reach a running mesh."""

from dataclasses import dataclass

from tokenloom import Client
from tokenloom.internal.rpc.transport import LOCAL_MESH
from tokenloom_service.process import ServiceError
from tokenloom_service.settings import Group, MeshAccess, option, parse_registries, security_option


@dataclass(frozen=True, kw_only=True)
class ConnectionSettings(MeshAccess):
    registry: str = option(
        LOCAL_MESH,
        "Registries, or a gateway's gRPC port.",
        metavar="HOST:PORT,...",
        group=Group.NETWORK,
    )
    api_key: str | None = security_option(
        None, "A gateway's API key, used in place of --mesh-token.", secret=True, metavar="KEY"
    )

    creates_token_file = False  # a new token would match no running mesh

    def connect(self) -> Client:
        registries = parse_registries(self.registry)
        try:
            return Client(registries, token=self.api_key or self.mesh_token, tls=self.mesh_tls)
        except ValueError as error:
            raise ServiceError(str(error)) from error
