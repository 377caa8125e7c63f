"""The token and the TLS credentials that a caller presents."""

import ssl
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import grpc

from tokenloom._tls import TLS
from tokenloom.internal.rpc.transport import CHANNEL_OPTIONS


class Security:
    """What a caller presents. Raises ValueError if the token or the files are unusable."""

    def __init__(self, token: str | None = None, tls: TLS | None = None) -> None:
        self.metadata = (("authorization", f"Bearer {clean_token(token)}"),) if token else ()
        self._server_name = tls.server_name if tls else None
        self._credentials = None
        if tls:
            ca, cert, key = read_pem_files(tls)
            self._credentials = grpc.ssl_channel_credentials(ca, key, cert)

    def open_channel(self, address: str, host_name: str | None = None) -> grpc.Channel:
        """`host_name` is the name that was resolved to `address`, if one was."""
        if self._credentials:
            name = self._server_name or host_name
            override = [("grpc.ssl_target_name_override", name)] if name else []
            channel = grpc.secure_channel(address, self._credentials, [*CHANNEL_OPTIONS, *override])
        else:
            channel = grpc.insecure_channel(address, CHANNEL_OPTIONS)
        return grpc.intercept_channel(channel, _Bearer(self.metadata)) if self.metadata else channel

    def open_async_channel(
        self, address: str, options: Sequence[tuple[str, Any]]
    ) -> grpc.aio.Channel:
        """Each call on it must pass `metadata`."""
        options = [*CHANNEL_OPTIONS, *options]
        if not self._credentials:
            return grpc.aio.insecure_channel(address, options)
        if self._server_name:
            options = [*options, ("grpc.ssl_target_name_override", self._server_name)]
        return grpc.aio.secure_channel(address, self._credentials, options)


def clean_token(token: str) -> str:
    token = token.strip()  # a token read from a file ends in a newline
    if not (token and token.isascii() and token.isprintable()):
        raise ValueError("a token or key must be printable ASCII, and not blank")
    return token


def read_pem_files(tls: TLS) -> Iterable[bytes | None]:
    """The authority, the certificate and its key."""
    # gRPC would report a bad file as a failed bind or handshake, so the ssl module checks first.
    if bool(tls.cert) != bool(tls.key):
        raise ValueError("a TLS certificate and its key go together")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        if suspect := tls.ca:
            context.load_verify_locations(tls.ca)
        if tls.cert:
            suspect = f"{tls.cert} with the key {tls.key}"
            context.load_cert_chain(tls.cert, tls.key, password="")
    except OSError as error:
        raise ValueError(f"cannot use {suspect} for TLS: {error.strerror}") from error
    return [Path(path).read_bytes() if path else None for path in (tls.ca, tls.cert, tls.key)]


class _Bearer(
    grpc.UnaryUnaryClientInterceptor,
    grpc.UnaryStreamClientInterceptor,
    grpc.StreamStreamClientInterceptor,
):
    """gRPC's own call credentials are sent over TLS only."""

    def __init__(self, metadata: Sequence[tuple[str, str]]) -> None:
        self._metadata = metadata

    def _intercept(self, continuation: Any, client_call_details: Any, request: Any) -> Any:
        metadata = (*(client_call_details.metadata or ()), *self._metadata)
        return continuation(client_call_details._replace(metadata=metadata), request)

    intercept_unary_unary = intercept_unary_stream = _intercept
    intercept_stream_stream = _intercept  # type: ignore[assignment]
