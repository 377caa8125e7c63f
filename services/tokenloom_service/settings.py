"""Options that several commands share. The command line is generated from these classes."""

import enum
import re
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, ClassVar, Literal

from tokenloom import TLS
from tokenloom.internal.rpc import addresses
from tokenloom.internal.rpc.security import Security, clean_token
from tokenloom.internal.rpc.transport import DEFAULT_REGISTRY
from tokenloom_service.process import ServiceError
from tokenloom_service.rpc import token_file
from tokenloom_service.rpc.authentication import Authenticator


class Scope(enum.Flag):
    """Where an option applies. Unless this says otherwise: on its service's command and `serve`."""

    SERVICE = 0
    MODEL = enum.auto()  # also on `doctor` and `chat`, which load a model themselves
    OWN_ENGINE = enum.auto()  # refused beside --upstream
    SAME_ANSWERS = enum.auto()  # changes no answer, so `chat` may still use a running mesh
    SET_BY_SERVE = enum.auto()  # not on `serve`, which works the value out


class Group(enum.StrEnum):
    """The headings of --help, in their order."""

    MODEL = "Model"
    REPLICAS = "Replicas"
    NETWORK = "Network"
    ENGINE = "Engine"
    MEMORY = "Memory"
    UPSTREAM = "Outside engine"
    LIMITS = "Queues and time limits"
    STORAGE = "Storage"
    WORKLOAD = "Workload"
    SECURITY = "Access"
    TLS = "TLS"
    MONITORING = "Monitoring"


def option(
    default: Any,
    help: str,
    *,
    group: Group | None = None,
    scope: Scope = Scope.SERVICE,
    secret: bool = False,
    **typer_options: Any,
) -> Any:
    metadata = {"scope": scope, "typer": {"help": help, "rich_help_panel": group, **typer_options}}
    return field(default=default, repr=not secret, metadata=metadata)


def option_names(settings: Any, scope: Scope = Scope.SERVICE) -> list[str]:
    """The options of a settings class that have every flag of `scope`, in their order."""
    return [f.name for f in fields(settings) if f.metadata and scope in f.metadata["scope"]]


def port_option(default: int, help: str, service: str) -> Any:
    # Kubernetes sets <SERVICE>_PORT itself, hence LISTEN.
    variable = f"TOKENLOOM_{service}_LISTEN_PORT"
    help += " 0 picks a free one."
    return option(
        default, help, group=Group.NETWORK, metavar="PORT", min=0, max=65535, envvar=variable
    )


def registry_option() -> Any:
    help = "The registries. A DNS name stands for all of its addresses."
    return option(
        DEFAULT_REGISTRY,
        help,
        group=Group.NETWORK,
        scope=Scope.SET_BY_SERVE,
        metavar="HOST:PORT,...",
    )


def host_option() -> Any:
    return option("127.0.0.1", "The address to listen on.", group=Group.NETWORK, metavar="HOST")


def reader_timeout_option() -> Any:
    help = "A generation fails once its caller has read nothing for this long."
    return option(300.0, help, group=Group.LIMITS, min=1)


def grace_option() -> Any:
    return option(30.0, "How long generations may go on after SIGTERM.", group=Group.LIMITS, min=0)


def security_option(default: Any, help: str, **options: Any) -> Any:
    return option(default, help, group=Group.SECURITY, **options)


def tls_option(default: Any, help: str, **options: Any) -> Any:
    return option(default, help, group=Group.TLS, **options)


def monitoring_option(default: Any, help: str, **options: Any) -> Any:
    return option(default, help, group=Group.MONITORING, **options)


@dataclass(frozen=True, kw_only=True)
class Monitored:
    """Any service."""

    metrics_port: int | None = monitoring_option(
        None,
        "Serve /metrics on this port, with no key. 0 picks a free one.",
        min=0,
        max=65535,
        envvar="TOKENLOOM_METRICS_LISTEN_PORT",
        metavar="PORT",
    )
    log_format: Literal["text", "json"] = monitoring_option(
        "text", "json writes one object on each line."
    )


@dataclass(frozen=True, kw_only=True)
class Traced(Monitored):
    """A service that requests pass through."""

    otlp_endpoint: str | None = monitoring_option(
        None, "Send traces to this collector, as OTLP over gRPC.", metavar="URL"
    )
    no_request_log: bool = monitoring_option(False, "Do not log a line for each request.")

    def collector(self) -> str | None:
        if self.otlp_endpoint and not re.fullmatch(r"https?://[\w.:\[\]-]+/?", self.otlp_endpoint):
            raise ServiceError("--otlp-endpoint must be http://HOST:PORT, or https:// for TLS")
        return self.otlp_endpoint


@dataclass(frozen=True, kw_only=True)
class MeshAccess:
    """How a process proves itself to registries and workers."""

    mesh_token: str | None = security_option(
        None, "The secret that registries and workers demand.", secret=True, metavar="TOKEN"
    )
    mesh_token_file: Path | None = security_option(
        None, "A file that holds the mesh token. A service creates a missing file."
    )
    mesh_ca: Path | None = tls_option(None, "Use TLS in the mesh, trusting this authority.")
    mesh_cert: Path | None = tls_option(None, "Use TLS in the mesh, with this certificate.")
    mesh_key: Path | None = tls_option(None, "The key of --mesh-cert.")
    mesh_server_name: str | None = tls_option(
        None, "The name in every mesh certificate, if it is not the host dialled.", metavar="NAME"
    )

    creates_token_file: ClassVar[bool] = True

    def __post_init__(self) -> None:
        self._read_token_file("mesh_token")

    def _read_token_file(self, name: str) -> None:
        """Exchanges the token's file for the token, so that copies and children get just that."""
        if (path := getattr(self, f"{name}_file")) is None:
            return
        flag = f"--{name.replace('_', '-')}"
        if getattr(self, name):
            raise ServiceError(f"give {flag} or {flag}-file, not both")
        try:
            if self.creates_token_file:
                token_file.create_if_missing(path)
            object.__setattr__(self, name, token_file.read(path))
        except OSError as error:
            raise ServiceError(f"{flag}-file {path}: {error.strerror}") from error
        except ValueError as error:
            problem = "it must hold one line of printable ASCII, saved as UTF-8"
            raise ServiceError(f"{flag}-file {path}: {problem}") from error
        object.__setattr__(self, f"{name}_file", None)

    @property
    def mesh_tls(self) -> TLS | None:
        if not (self.mesh_ca or self.mesh_cert or self.mesh_key):
            if self.mesh_server_name:
                raise ServiceError("--mesh-server-name is for TLS: give --mesh-ca or --mesh-cert")
            return None
        name = self.mesh_server_name
        return TLS(ca=self.mesh_ca, cert=self.mesh_cert, key=self.mesh_key, server_name=name)

    def security(self) -> Security:
        try:
            return Security(self.mesh_token, self.mesh_tls)
        except ValueError as error:
            raise ServiceError(str(error)) from error


@dataclass(frozen=True, kw_only=True)
class StoreAccess(MeshAccess):
    """A store, or a gateway that calls one."""

    store_token: str | None = security_option(
        None,
        "The secret that the store demands. Default: the mesh token, which workers have too.",
        scope=Scope.SET_BY_SERVE,
        secret=True,
        metavar="TOKEN",
    )
    store_token_file: Path | None = security_option(
        None,
        "A file that holds the store's token. A missing file is created.",
        scope=Scope.SET_BY_SERVE,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self._read_token_file("store_token")


@dataclass(frozen=True, kw_only=True)
class MeshServer(Monitored, MeshAccess):
    """A registry, a worker or a store."""

    host: str = host_option()
    mesh_mutual_tls: bool = tls_option(
        False, "Demand a certificate signed by --mesh-ca from every caller."
    )
    insecure: bool = security_option(
        False, "Listen beyond loopback with neither --mesh-token nor --mesh-mutual-tls."
    )

    def authenticator(self) -> Authenticator:
        guarded = self.mesh_token or self.mesh_mutual_tls
        if not (guarded or self.insecure or addresses.is_loopback(self.host)):
            raise ServiceError(
                f"refusing to listen on {self.host}, where anyone could join or use the mesh. "
                "Give --mesh-token or --mesh-mutual-tls, or --insecure on a network that you trust."
            )
        if self.mesh_mutual_tls and not self.mesh_tls:
            raise ServiceError("--mesh-mutual-tls needs --mesh-ca, --mesh-cert and --mesh-key")
        self.security()  # checks the token and the files
        tokens = [clean_token(self.mesh_token)] if self.mesh_token else []
        return Authenticator(tokens, tls=self.mesh_tls, mutual_tls=self.mesh_mutual_tls)


def parse_registries(registry: str) -> list[str]:
    try:
        return addresses.parse_list(registry)
    except ValueError as error:
        raise ServiceError(f"--registry: {error}") from error
