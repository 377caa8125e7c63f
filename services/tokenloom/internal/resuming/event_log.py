"""A generation's events in their wire form, which takes a few bytes for a token."""

from array import array
from typing import Self

from tokenloom.v1 import generate_pb2 as pb


class EventLog:
    def __init__(self) -> None:
        self._packed = bytearray()
        self._ends = array("I")

    @classmethod
    def read_from(cls, recall: pb.Recall) -> Self:
        log = cls()
        log._packed += recall.events
        log._ends.extend(recall.event_ends)
        return log

    def write_to(self, recall: pb.Recall) -> None:
        recall.events = bytes(self._packed)
        recall.event_ends[:] = self._ends

    @property
    def size_bytes(self) -> int:
        return len(self._packed) + len(self._ends) * self._ends.itemsize

    def __len__(self) -> int:
        return len(self._ends)

    def __getitem__(self, index: int) -> pb.Event:
        """`index` must not be negative."""
        start = self._ends[index - 1] if index else 0
        return pb.Event.FromString(bytes(self._packed[start : self._ends[index]]))

    def append(self, event: pb.Event) -> None:
        self._packed += event.SerializeToString()
        self._ends.append(len(self._packed))

    def cut(self, count: int) -> None:
        """Keeps the first `count` events."""
        del self._ends[count:]
        del self._packed[self._ends[-1] if self._ends else 0 :]
