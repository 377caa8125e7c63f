"""Authenticates an HTTP request or a gRPC call, and keeps its key for the code that serves it."""

from contextvars import ContextVar
from dataclasses import dataclass, field

from tokenloom.internal.reasons import Reason
from tokenloom.internal.rpc.callers import current_caller
from tokenloom_gateway.keys.key import Key, digest_of
from tokenloom_gateway.keys.keyring import Keyring
from tokenloom_gateway.keys.usage import Usage
from tokenloom_service.rpc.authentication import Authenticator, bearer_tokens

_current: ContextVar["Caller | None"] = ContextVar("authenticated_caller", default=None)


@dataclass
class Caller:
    """One HTTP request or gRPC call that showed a valid key."""

    key: Key
    _keyring: Keyring = field(repr=False)
    _digest: str = field(repr=False)
    # An HTTP request's choices are admitted together. On a gRPC stream, each Start is on its own.
    is_one_request: bool = False
    _admitted: bool = False

    @staticmethod
    def current() -> "Caller | None":
        return _current.get()

    @property
    def usage(self) -> Usage | None:
        """None for a key that has no name."""
        return self._keyring.usage.get(self.key.name)

    def check_limits(self, resumed: bool) -> None:
        """Raises RESOURCE_EXHAUSTED if the key is at a limit."""
        if self.usage and not self._admitted:
            self.usage.check(resumed)

    def admit(self, resumed: bool) -> None:
        self.check_limits(resumed)
        if self.usage:
            self._admitted = self.is_one_request

    def refresh(self) -> Key:
        """The key as the file now has it, since a gRPC stream can stay open for days."""
        if self._admitted:
            return self.key
        if not (key := self._keyring.find(self._digest)):
            raise Reason.INVALID_API_KEY.error("the API key has been removed")
        self.key = key
        current_caller.set(key.caller)
        return key


@dataclass(frozen=True, kw_only=True)
class KeyAuthenticator(Authenticator):
    keyring: Keyring

    @property
    def demands_token(self) -> bool:
        return self.keyring.demands_key

    def check(self, *authorizations: str) -> None:
        """Also makes the caller current. gRPC runs a handler in its interceptor's context."""
        for digest in map(digest_of, bearer_tokens(authorizations)):
            if key := self.keyring.find(digest):
                _current.set(Caller(key, self.keyring, digest))
                current_caller.set(key.caller)
                return
        if self.demands_token:
            raise self.refusal(authorizations)


def current_key_name() -> str:
    return caller.key.name if (caller := _current.get()) else ""


def forget_caller() -> None:
    """Clears the caller: an HTTP request can inherit the last one's context on its connection."""
    _current.set(None)
    current_caller.set("")
