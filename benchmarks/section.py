"""What each section is given, and what it returns."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeVar

T = TypeVar("T")
Table = list[dict[str, str]]  # rows, each from a column's heading to its cell
Size = Literal["smoke", "usual", "thorough"]

CORES = len(os.sched_getaffinity(0))
MIB = 2**20


@dataclass(frozen=True)
class Setup:
    llama_cpp: Path  # a built checkout
    inputs: Path
    size: Size

    def sized(self, usual: T, smoke: T, thorough: T | None = None) -> T:
        return {"smoke": smoke, "usual": usual, "thorough": thorough or usual}[self.size]

    def program(self, name: str) -> Path:
        return self.llama_cpp / "build" / "bin" / name

    def gguf(self, model: str, kind: str) -> Path:
        return self.inputs / f"{model}-{kind}.gguf"


def figure(value: float) -> str:
    """To three significant digits, or to a whole number if it has more."""
    return f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:#.3g}"


def ratio(value: float) -> str:
    return f"**{value:.2f}**"
