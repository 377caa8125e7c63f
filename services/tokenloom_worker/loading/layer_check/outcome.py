"""A comparison's result. Its JSON is both the process's output and part of the record."""

import json
from dataclasses import asdict, dataclass
from enum import StrEnum


class Verdict(StrEnum):
    AGREES = "agrees"
    DIFFERS = "differs"
    UNKNOWN = "unknown"


@dataclass(frozen=True)
class Outcome:
    verdict: Verdict
    detail: str  # the layers and their error, or why they could not be compared

    def to_json(self, **more: object) -> str:
        return json.dumps(asdict(self) | more)

    @classmethod
    def from_json(cls, text: str) -> "Outcome":
        fields = json.loads(text)
        return cls(Verdict(fields["verdict"]), str(fields["detail"]))
