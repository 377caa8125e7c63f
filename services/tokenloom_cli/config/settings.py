"""The options that only `serve` has. This module stays light, for `--help`."""

from dataclasses import dataclass

from tokenloom_service.durations import parse_seconds
from tokenloom_service.process import ServiceError
from tokenloom_service.settings import Group, option, port_option

_NEVER = ("", "never", "none", "no", "off", "false")


@dataclass(frozen=True, kw_only=True)
class Scaling:
    """How many workers a model has, and when."""

    workers: int = option(1, "Replicas of each model.", min=1, group=Group.REPLICAS)
    idle_timeout: str | None = option(
        None,
        "Load a model at its first request, and unload it after this long unused, such as 10m.",
        metavar="TIME",
        group=Group.REPLICAS,
    )

    def idle_seconds(self) -> float | None:
        if (text := (self.idle_timeout or "").strip().lower()) in _NEVER:
            return None
        if (seconds := parse_seconds(text, needs_unit=False)) is None:
            raise ServiceError("--idle-timeout must be seconds, a time such as 10m or 2h, or off")
        return seconds or None


@dataclass(frozen=True, kw_only=True)
class Joining:
    """Where the registry listens, for workers that `serve` did not start."""

    registry_host: str = option(
        "127.0.0.1",
        "The address at which further workers can join.",
        group=Group.NETWORK,
        metavar="HOST",
    )
    registry_port: int = port_option(
        0, "The port at which further workers can join.", "SERVE_REGISTRY"
    )
