"""Checksums of an input's beginnings, so that routing can find its cache without a tokenizer."""

import zlib
from array import array
from collections.abc import Iterable
from typing import NamedTuple

from tokenloom.internal.rpc.transport import MAX_IMAGES, MAX_MESSAGES
from tokenloom.v1.generate_pb2 import Accepted, GenerationSpec
from tokenloom.v1.model_pb2 import Model

# About one block of tokens: nothing shorter is ever cached.
SHORTEST_USEFUL_BYTES = 64
# A conversation's previous request ends among its last few turns.
_RECENT_TURNS = 8
# These bound the work for an input that has not been validated yet.
_MAX_IDS = 2**17
_MAX_CHARS = 2**20
_NAMING_IDS = 4096
_IMAGE_SAMPLE_BYTES = 2**14
_IMAGE_TOKENS = 256  # a usual image costs as much as so many words of four bytes


class Prefix(NamedTuple):
    length: int
    checksum: int


def prefixes_of(spec: GenerationSpec) -> list[Prefix]:
    """Shortest first: at doubling lengths, and after the turns where a chat request can end."""
    data, turn_ends = bytearray(), []
    if spec.HasField("chat"):
        for message in spec.chat.messages[:MAX_MESSAGES]:
            if message.images:  # first, so that another question about them begins alike
                data += b"".join(_stand_in_for(image.data) for image in message.images[:MAX_IMAGES])
                turn_ends.append(len(data))
            data += f"{message.role}\0{message.content[:_MAX_CHARS]}\0".encode()
            if message.role != "assistant":
                turn_ends.append(len(data))
            if len(data) > _MAX_CHARS:
                break
    else:
        ids = array("i", spec.prompt_token_ids.ids[:_MAX_IDS])
        data += spec.prompt[:_MAX_CHARS].encode() or ids.tobytes()
    doublings = range((len(data) // SHORTEST_USEFUL_BYTES).bit_length())
    lengths = {SHORTEST_USEFUL_BYTES << n for n in doublings}.union(turn_ends[-_RECENT_TURNS:])
    prefixes, done, checksum = [], 0, zlib.crc32(spec.cache_salt.encode())
    for length in sorted(lengths):
        done, checksum = length, zlib.crc32(data[done:length], checksum)
        prefixes.append(Prefix(length, checksum))
    return prefixes


def _stand_in_for(image: bytes) -> bytes:
    sample = image[:_IMAGE_SAMPLE_BYTES] + image[-_IMAGE_SAMPLE_BYTES:]
    return zlib.crc32(sample, len(image)).to_bytes(4) * _IMAGE_TOKENS


def adapter_checksum(model: Model) -> int:
    """Names an adapter in Load.loaded_adapters."""
    return zlib.crc32(model.names[0].encode())


def for_model(prefixes: list[Prefix], model: Model) -> list[Prefix]:
    """An adapter shares no cached block with its base or with another adapter."""
    if not model.parent:
        return prefixes
    own = adapter_checksum(model)
    return [Prefix(length, checksum ^ own) for length, checksum in prefixes]


def generation_checksum(spec: GenerationSpec, accepted: Accepted) -> int:
    """Names a generation in Load.standby_for. Every worker computes the same checksum."""
    ids = accepted.prompt_token_ids
    name = f"{len(ids)} {accepted.parameters.seed} {spec.choice_index} {spec.cache_salt}"
    return zlib.crc32(array("i", ids[-_NAMING_IDS:]).tobytes(), zlib.crc32(name.encode()))


class RecentPrefixes:
    """The checksums most recently added."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self.checksums: dict[int, None] = {}

    def add(self, prefixes: Iterable[Prefix]) -> None:
        for _, checksum in prefixes:
            self.checksums.pop(checksum, None)
            self.checksums[checksum] = None
        while len(self.checksums) > self._capacity:
            del self.checksums[next(iter(self.checksums))]
