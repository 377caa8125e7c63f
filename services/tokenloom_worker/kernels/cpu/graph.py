"""The kernel interface on a CPU: it records operations into a program and runs it."""

import hashlib
import math
import mmap
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tokenloom_worker.batch import BLOCK_TOKENS, Chunk
from tokenloom_worker.kernels.cpu import int8, packing, tiles
from tokenloom_worker.kernels.cpu.attention import attention_scratch_floats
from tokenloom_worker.kernels.cpu.executor import Executor
from tokenloom_worker.kernels.cpu.layout import lay_out
from tokenloom_worker.kernels.cpu.linear import GROUP_COLUMNS, LINEAR_SCRATCH_FLOATS
from tokenloom_worker.kernels.cpu.packing import Packed, aligned_zeros, round_up
from tokenloom_worker.kernels.cpu.program import OPERATION, Heads, Kind, Step
from tokenloom_worker.kernels.cpu.vector import LANES
from tokenloom_worker.kernels.interface import AttentionSpec, Linear, Norm
from tokenloom_worker.kernels.quantize import BLOCK
from tokenloom_worker.kernels.revision import revision
from tokenloom_worker.ranks.group import Ranks

WEIGHT_FORMATS: dict[torch.dtype, type[np.generic]] = {
    torch.bfloat16: tiles.BFLOAT16,
    torch.float16: tiles.FLOAT16,
    torch.float32: tiles.FLOAT32,
    torch.int8: tiles.INT8,
}


@dataclass(frozen=True)
class Buffer:
    values: NDArray[np.float32]  # [rows, width padded with zeros], so no store is ragged
    width: int


class CpuGraph:
    """`dtype` is that of the packed matrices: the model's own, or int8."""

    def __init__(
        self,
        attention: AttentionSpec,
        dtype: torch.dtype,
        step_tokens: int,
        threads: int,
        ranks: Ranks,
    ) -> None:
        self.ranks = ranks
        self._dtype = dtype
        self._step_tokens = step_tokens
        self._threads = threads
        self._quantised_rows: dict[int, Buffer] = {}  # by width
        self._rotations = np.ascontiguousarray(attention.rotations)
        padded_dim = round_up(attention.head_dim, LANES)
        head_floats = (attention.head_dim + padded_dim) * BLOCK_TOKENS
        self._heads = Heads(
            query_heads=attention.query_heads,
            kv_heads=attention.kv_heads,
            head_dim=attention.head_dim,
            padded_dim=padded_dim,
            head_floats=head_floats,
            block_floats=attention.layers * attention.kv_heads * head_floats,
            cache=0,
            rotations=self._rotations.ctypes.data,
        )
        self._cache = np.empty((0, self._heads.block_floats), np.float32)
        self._wholes: dict[int, Buffer] = {}  # by the id of their part
        self._program = np.empty(0, OPERATION)  # what follows the last join
        self._stages: list[tuple[NDArray[np.void], Buffer, Buffer]] = []  # a program, then a join
        self._operands: list[object] = []  # owns the memory that the program points into
        scratch_floats = attention_scratch_floats(self._heads, len(self._rotations))
        self._executor = Executor(
            threads, WEIGHT_FORMATS[dtype], max(scratch_floats, LINEAR_SCRATCH_FLOATS)
        )

    def rows(self, width: int, per_token: int = 1) -> Buffer:
        # One vector more, so that the rows of a tile do not compete for a set of the cache.
        stride = round_up(width, math.lcm(GROUP_COLUMNS, BLOCK)) + LANES
        floats = aligned_zeros(per_token * self._step_tokens * stride)
        return Buffer(floats.reshape(-1, stride), width)

    def pack(self, *parts: Linear) -> Packed:
        return packing.pack(parts, self._dtype)

    def pack_gated(self, gate: Linear, up: Linear) -> Packed:
        return packing.pack_gated(gate, up, self._dtype)

    def embed(self, table: Packed, out: Buffer) -> None:
        self._vocab_size = table.width
        self._record(Kind.EMBED, out, out, weights=table.panels, panel_stride=table.panels.shape[1])

    def joined(self, part: Buffer, width: int) -> Buffer:
        if self.ranks.count == 1:
            return part
        self._stages.append((self._program, part, whole := self._whole_of(part, width)))
        self._program = np.empty(0, OPERATION)
        return whole

    def rms_norm(self, x: Buffer, norm: Norm, out: Buffer) -> None:
        self._record(Kind.RMS_NORM, x, out, weights=_floats(norm), epsilon=norm.epsilon)

    def linear(self, x: Buffer, matrix: Packed, out: Buffer) -> None:
        self._record_product(Kind.LINEAR, x, matrix, out)

    def add_linear(self, x: Buffer, matrix: Packed, total: Buffer) -> None:
        self._record_product(Kind.ADD_LINEAR, x, matrix, total)

    def gated_linear(self, x: Buffer, matrix: Packed, out: Buffer) -> None:
        self._record_product(Kind.GATED_LINEAR, x, matrix, out)

    def rotate_and_cache(self, qkv: Buffer, layer: int, norms: tuple[Norm, Norm] | None) -> None:
        fields: dict[str, Any] = {}
        if norms:
            query, key = norms
            fields.update(weights=_floats(query), key_weights=_floats(key), epsilon=query.epsilon)
        self._record(Kind.ROTATE_AND_CACHE, qkv, qkv, layer=layer, **fields)

    def attend(self, qkv: Buffer, layer: int, window: int | None, out: Buffer) -> None:
        self._record(Kind.ATTEND, qkv, out, layer=layer, window=window or len(self._rotations))

    def output(self, x: Buffer, norm: Norm, head: Packed) -> None:
        self._normed = self.rows(x.width, per_token=2)  # for its logits, and as its state
        self._logits = self._own_logits = self.rows(head.width)
        self._record(Kind.GATHER_NORM, x, self._normed, weights=_floats(norm), epsilon=norm.epsilon)
        self._record_product(Kind.LINEAR, self._normed, head, self._logits, outputs_only=True)
        if self.ranks.count > 1:
            self._logits = self._whole_of(self._own_logits, self._vocab_size)

    @property
    def numerics(self) -> str:
        # RoPE's frequencies come from torch, whose last bit can depend on the processor.
        rotations = hashlib.sha256(self._rotations[1].tobytes()).hexdigest()
        return f"cpu {revision('cpu')} {self._dtype} {rotations}"

    @property
    def block_bytes(self) -> int:
        return self._heads.block_floats * 4

    def allocate_cache(self, blocks: int) -> None:
        self.ranks.everywhere(CpuGraph._allocate_cache, self, blocks)

    def _allocate_cache(self, blocks: int) -> None:
        # Anonymous pages are backed by memory only once they are written.
        pages = mmap.mmap(-1, blocks * self.block_bytes, flags=mmap.MAP_PRIVATE)
        if hasattr(mmap, "MADV_HUGEPAGE"):
            with suppress(OSError):  # a kernel without huge pages
                pages.madvise(mmap.MADV_HUGEPAGE)
        self._cache = np.frombuffer(pages, np.float32).reshape(blocks, -1)
        self._heads = self._heads._replace(cache=self._cache.ctypes.data)

    def forward(self, chunks: Sequence[Chunk]) -> NDArray[np.float32]:
        step = self._step = lay_out(chunks, self._heads, self._threads)
        # Kernels use raw pointers, so a scheduler's bug must stop here and not corrupt memory.
        assert len(step.token_ids) <= self._step_tokens
        assert step.positions.max() < len(self._rotations)
        assert step.token_ids.min() >= 0 and step.token_ids.max() < self._vocab_size
        assert step.blocks.min() >= 0 and step.blocks.max() < len(self._cache)
        self.ranks.everywhere(CpuGraph._run, self, step)
        return self._logits.values[: step.logit_rows, : self._logits.width]

    def final_states(self) -> NDArray[np.float32]:
        rows = slice(self._step.logit_rows, len(self._step.output_rows))
        return self._normed.values[rows, : self._normed.width].copy()

    def _run(self, step: Step) -> None:
        for program, part, whole in self._stages:
            self._executor.run(program, self._heads, step)
            self._join(part, whole, len(step.token_ids))
        self._executor.run(self._program, self._heads, step)
        if self.ranks.count > 1 and step.logit_rows:
            self._join(self._own_logits, self._logits, step.logit_rows)

    def _whole_of(self, part: Buffer, width: int) -> Buffer:
        if id(part) not in self._wholes:
            self.ranks.prepare_to_join(torch.from_numpy(part.values))
            self._wholes[id(part)] = self.rows(width)
        return self._wholes[id(part)]

    def _join(self, part: Buffer, whole: Buffer, rows: int) -> None:
        self.ranks.join(*(torch.from_numpy(b.values[:rows, : b.width]) for b in (part, whole)))

    def _record_product(
        self, kind: Kind, x: Buffer, matrix: Packed, out: Buffer, outputs_only: bool = False
    ) -> None:
        assert (matrix.depth, matrix.width) == (x.width, out.width)
        if self._dtype == torch.int8:
            floats, x = x, self._rows_for_int16(x.width)
            self._record(Kind.QUANTIZE, floats, x, outputs_only=outputs_only)
        shape = {"groups": matrix.groups, "panel_stride": matrix.panels.shape[1]}
        self._record(
            kind,
            x,
            out,
            weights=matrix.panels,
            bias=matrix.bias,
            outputs_only=outputs_only,
            **shape,
        )

    def _rows_for_int16(self, width: int) -> Buffer:
        if width not in self._quantised_rows:
            floats = round_up(width, BLOCK) // BLOCK * int8.ROW_BLOCK_FLOATS
            self._quantised_rows[width] = Buffer(self.rows(floats).values, width)
        return self._quantised_rows[width]

    def _record(self, kind: Kind, source: Buffer, target: Buffer, **fields: Any) -> None:
        op = np.zeros(1, OPERATION)
        op["kind"], op["source_width"] = kind, source.width
        op["source"], op["source_stride"] = source.values.ctypes.data, source.values.shape[1]
        op["target"], op["target_stride"] = target.values.ctypes.data, target.values.shape[1]
        for name, value in fields.items():
            op[name] = value.data_ptr() if isinstance(value, torch.Tensor) else value or 0
        self._operands.append((source, target, fields))
        self._program = np.append(self._program, op)


def _floats(norm: Norm) -> torch.Tensor:
    return norm.weight.to(torch.float32, copy=True)
