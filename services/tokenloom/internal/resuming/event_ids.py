"""An event's id: all that is needed to go on after that event, signed, in URL-safe base64.

The fields are a version, the Head, the Place, a hint for each choice, and the signature.
"""

import hashlib
import hmac
import struct
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Sequence
from typing import NamedTuple

_VERSION = b"\x01"
_HEAD, _PLACE = struct.Struct("!16sI6s4s"), struct.Struct("!I8s")
_SIGNATURE_BYTES = 8


class Head(NamedTuple):
    """What all ids of one reply have in common."""

    reply_key: bytes
    created_at: int
    request: bytes  # a hash, and so is `caller`
    caller: bytes


class Place(NamedTuple):
    events: int  # up to this one
    checksum: bytes  # of what they were made from
    hints: Sequence[int]  # one stands for all choices


class EventIds:
    def __init__(self, secret: str) -> None:
        key = hashlib.sha256(b"tokenloom event id\0" + secret.encode()).digest()
        self._signer = hashlib.blake2b(key=key, digest_size=_SIGNATURE_BYTES)

    def write(self, head: Head, place: Place) -> bytes:
        hints = struct.pack(f"!{len(place.hints)}I", *place.hints)
        fields = _VERSION + _HEAD.pack(*head) + _PLACE.pack(place.events, place.checksum) + hints
        signer = self._signer.copy()
        signer.update(fields)
        return urlsafe_b64encode(fields + signer.digest()).rstrip(b"=")

    def read(self, text: str) -> tuple[Head, Place] | None:
        """None for any text that `write` has not made with this secret."""
        try:
            fields = urlsafe_b64decode(text + "==")[len(_VERSION) : -_SIGNATURE_BYTES]
            head = Head(*_HEAD.unpack_from(fields))
            events, checksum = _PLACE.unpack_from(fields, _HEAD.size)
            hints = [
                hint for (hint,) in struct.iter_unpack("!I", fields[_HEAD.size + _PLACE.size :])
            ]
        except (ValueError, struct.error):
            return None
        place = Place(events, checksum, hints)
        genuine = hints and hmac.compare_digest(self.write(head, place), text.encode())
        return (head, place) if genuine else None
