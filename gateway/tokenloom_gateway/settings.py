"""The gateway's options. This module stays light, for `--help`."""

import re
from dataclasses import dataclass
from pathlib import Path

from yarl import URL

from tokenloom import TLS
from tokenloom.internal.rpc.security import clean_token
from tokenloom.internal.rpc.transport import DEFAULT_REPLICA_WAIT
from tokenloom_gateway.keys.callers import KeyAuthenticator
from tokenloom_gateway.keys.keyring import Keyring
from tokenloom_service.process import ServiceError
from tokenloom_service.settings import (
    Group,
    Scope,
    StoreAccess,
    Traced,
    grace_option,
    host_option,
    option,
    port_option,
    reader_timeout_option,
    registry_option,
    security_option,
    tls_option,
)


@dataclass(frozen=True, kw_only=True)
class GatewaySettings(Traced, StoreAccess):
    registry: str = registry_option()
    store: str | None = option(
        None,
        "The store's replicas. Default: nothing is stored.",
        scope=Scope.SET_BY_SERVE,
        metavar="HOST:PORT,...",
        group=Group.STORAGE,
    )
    host: str = host_option()
    port: int = port_option(8000, "The HTTP port.", "GATEWAY")
    grpc_port: int = port_option(50051, "The gRPC port.", "GATEWAY_GRPC")
    processes: int = option(
        1,
        "Gateway processes, which share the ports. Each can use one core.",
        min=1,
        max=256,
        group=Group.NETWORK,
    )
    default_model: str | None = option(
        None,
        "The model for HTTP requests that name none. Default: the only one.",
        metavar="NAME",
        group=Group.MODEL,
    )
    sse_ping_interval: float = option(
        5.0,
        "A stream gets a comment line after this much silence. 0 is off.",
        min=0,
        group=Group.LIMITS,
    )
    replica_wait: float = option(
        DEFAULT_REPLICA_WAIT,
        "How long a stream that has lost its worker waits for another.",
        min=0,
        group=Group.LIMITS,
    )
    reader_timeout: float = reader_timeout_option()
    grace_period: float = grace_option()
    api_keys: str | None = security_option(
        None, "Keys, one of which every caller must send.", secret=True, metavar="KEY,..."
    )
    keys_file: str | None = security_option(
        None, "Named keys and their limits, as YAML. Edits need no restart.", metavar="FILE"
    )
    cors_origins: str | None = security_option(
        None, "Web origins that may call the API, or * for all.", metavar="ORIGIN,..."
    )
    image_hosts: str | None = security_option(
        None, "Hosts from which images' URLs are fetched. Default: none.", metavar="HOST[:PORT],..."
    )
    tls_cert: Path | None = tls_option(None, "Serve HTTP and gRPC over TLS, with this certificate.")
    tls_key: Path | None = tls_option(None, "The key of --tls-cert.")
    tls_client_ca: Path | None = tls_option(
        None, "Demand a certificate signed by this authority from every caller."
    )

    @property
    def demands_key(self) -> bool:
        return self.api_keys is not None or self.keys_file is not None

    def origins(self) -> list[str]:
        listed = (self.cors_origins or "").split(",")
        return [origin.strip().rstrip("/").lower() for origin in listed if origin.strip()]

    def image_addresses(self) -> set[tuple[str, int]]:
        """Each host and port of --image-hosts."""
        entries = (self.image_hosts or "").replace(",", " ").split()
        return {address for entry in entries for address in _addresses_of(entry)}

    def authenticator(self) -> KeyAuthenticator:
        """Reads --keys-file."""
        keys = []
        if self.api_keys is not None:  # a blank list is a mistake, and must not open the gateway
            try:
                keys = [clean_token(key) for key in self.api_keys.strip(", \n").split(",")]
            except ValueError as error:
                raise ServiceError(f"--api-keys: {error}") from error
        tls = TLS(ca=self.tls_client_ca, cert=self.tls_cert, key=self.tls_key)
        return KeyAuthenticator(
            keyring=Keyring(keys, self.keys_file),
            token_name="API key",
            tls=None if tls == TLS() else tls,
            mutual_tls=bool(self.tls_client_ca),
        )


def _addresses_of(entry: str) -> list[tuple[str, int]]:
    """A host with neither a scheme nor a port stands for both usual ports."""
    try:
        if not re.fullmatch(r"(https?://)?([\w.-]+|\[[\da-fA-F:.]+])(:\d+)?/?", entry):
            raise ValueError("give HOST or HOST:PORT, with no path and no wildcard")
        url = URL(entry if "://" in entry else f"//{entry}")
        return [(url.raw_host or "", port) for port in ([url.port] if url.port else [80, 443])]
    except ValueError as error:
        raise ServiceError(f"--image-hosts {entry}: {error}") from error
