"""What a weight format must provide on the CPU."""

from abc import ABC, abstractmethod
from enum import Enum
from typing import Any

import torch

from tokenloom_worker.kernels.cpu.formats.tile_ir import Tile


class RowForm(Enum):
    """Of the activations that a format multiplies."""

    FLOATS = "floats"
    INT16 = "int16"  # see int8.py
    INT8 = "int8"  # see coded/rows.py


class CpuFormat(ABC):
    """A panel holds LANES outputs of a matrix, along the whole depth."""

    storage: torch.dtype  # of a panel's elements
    element: Any  # a Numba type of the same size
    row_form = RowForm.FLOATS
    lookahead = 512  # how many elements ahead a lone pass fetches its own weights
    short_panel = 0  # with at most this many elements, it fetches the next panels instead
    tile_rows = 6  # the most that share a pass over the weights

    @abstractmethod
    def panel_elements(self, depth: int) -> int: ...

    @abstractmethod
    def fill(self, panels: torch.Tensor, columns: torch.Tensor) -> None:
        """Packs `columns`, [panels, LANES, depth], into [panels, panel_elements]."""

    @abstractmethod
    def emit_tile(self, tile: Tile) -> None:
        """Emits the loop that adds a tile's products to its targets, in depth order."""

    @abstractmethod
    def emit_step(self, builder: Any, panel: Any, index: Any) -> Any:
        """Emits the load of a panel's weights at one depth, as LANES floats."""
