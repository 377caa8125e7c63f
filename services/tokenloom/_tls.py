"""TLS settings for gRPC."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class TLS:
    """Turns TLS on. Files are PEM.

    Attributes:
        ca: The authorities to trust. Default: the system's.
        cert: This end's certificate chain. A client needs one for mutual TLS only.
        key: That certificate's private key, unencrypted.
        server_name: The name to expect in servers' certificates. Default: the host dialled.
    """

    ca: str | Path | None = None
    cert: str | Path | None = None
    key: str | Path | None = None
    server_name: str | None = None
