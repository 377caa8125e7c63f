"""The kernel interface on a GPU: it records launches, and replays them as CUDA graphs.

Kernels read the number of rows from the device, so one graph serves a whole bucket of sizes.
What they lack is asserted here. `backends/choice.py` sends a model that needs it to transformers.
"""

import bisect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from triton import next_power_of_2

from tokenloom_worker.batch import BLOCK_TOKENS, Chunk, Floats
from tokenloom_worker.kernels.cuda import attention, linear, rows
from tokenloom_worker.kernels.cuda.cache import AttentionShape, CudaCache
from tokenloom_worker.kernels.cuda.device import Device
from tokenloom_worker.kernels.cuda.layout import Layout, Sections
from tokenloom_worker.kernels.cuda.linear import Matrix, padded
from tokenloom_worker.kernels.formats import WeightFormat
from tokenloom_worker.kernels.interface import (
    Activation,
    Linear,
    Norm,
    Rotations,
    biases_of,
)
from tokenloom_worker.kernels.quantize import BLOCK
from tokenloom_worker.ranks.group import Ranks

Launch = Callable[[int], object]  # takes the most rows that there can be


@dataclass
class Buffer:
    values: torch.Tensor  # [rows, width padded with zeros]
    width: int


class CudaGraph:
    """`dtype` is that of the activations and the cache, and of all weights but int8."""

    def __init__(
        self,
        shape: AttentionShape,
        dtype: torch.dtype,
        step_tokens: int,
        device: Device,
        ranks: Ranks,
    ) -> None:
        self.device, self.ranks = device, ranks
        self._shape, self.dtype, self._step_tokens = shape, dtype, step_tokens
        self.cache = CudaCache(shape, dtype, device.torch)
        self._zeros = partial(torch.zeros, device=device.torch)
        # By the id of the host's table, which is kept so that the id stays its own.
        self._rotations: dict[int, tuple[Rotations, torch.Tensor]] = {}
        group, lanes = shape.query_heads // shape.kv_heads, max(16, next_power_of_2(shape.head_dim))
        # Tiles depend on the model alone, and fit in 99 KB.
        roomy = lanes * dtype.itemsize <= 256
        queries = max(64 if roomy else 16, next_power_of_2(group))
        self._keys_per_tile = 64 if roomy else 16
        self._heads = {"KV_HEADS": shape.kv_heads, "GROUP": group, "DIM": shape.head_dim}
        self._tile = {"LANES": lanes, "QUERIES": queries}
        programs = max(2, 2 * device.multiprocessors // shape.kv_heads)
        self._layout = Layout(step_tokens, shape.context, queries // group, programs)
        self._flat = self._zeros(self._layout.size, dtype=torch.int32)
        self._step: Sections[torch.Tensor] = Sections._make(
            self._flat[start:] for start in self._layout.starts
        )
        cells = self._layout.part_rows * shape.query_heads
        self._parts = self._zeros(cells, lanes), self._zeros(cells, 2)
        self.sampled = self._zeros(step_tokens, dtype=torch.int32)  # where pending tokens are
        # Kernels skip a bucket's idle rows, but a split model's joins move them all.
        small = (16, 32, 64) if ranks.count == 1 else (1, 2, 4, 8, 16, 32, 64)
        sizes = (*small, *range(128, step_tokens, 128))
        self._buckets = [*(n for n in sizes if n < step_tokens), step_tokens]
        self._wholes: dict[int, Buffer] = {}  # by the id of their part
        self._body: list[Launch] = []
        self._replays: list[Callable[[], object]] = []

    def rows(self, width: int) -> Buffer:
        return Buffer(self._zeros(self._step_tokens, padded(width), dtype=self.dtype), width)

    def pack(self, weight_format: WeightFormat, *parts: Linear) -> Matrix:
        weight = torch.cat([part.weight.to(self.device.torch) for part in parts])
        bias = torch.cat(biases).to(weight.device) if (biases := biases_of(parts)) else None
        return linear.pack(weight, bias, len(weight), self._is_int8(weight_format))

    def pack_gated(self, weight_format: WeightFormat, gate: Linear, up: Linear) -> Matrix:
        def in_turn(pair: Sequence[torch.Tensor]) -> torch.Tensor:
            return torch.stack([t.to(self.device.torch) for t in pair], dim=1).flatten(0, 1)

        bias = in_turn(biases) if (biases := biases_of((gate, up))) else None
        return linear.pack(
            in_turn((gate.weight, up.weight)), bias, len(gate.weight), self._is_int8(weight_format)
        )

    def embed(self, table: Matrix, out: Buffer, scale: float) -> None:
        assert scale == 1
        self._vocab_size = table.width
        out.values = out.values.float()  # the residual stream, which every layer adds to
        step, width = self._step, out.values.shape[1]
        tensors = (step.token_ids, self.sampled, table.weights, table.scales, out.values, step.rows)
        if self.ranks.count > 1:  # rank 0 alone samples
            self._body.append(lambda _: self.ranks.share(self.sampled))
        self._body.append(lambda n: rows.embed[n,](*tensors, width, next_power_of_2(width), BLOCK))

    def joined(self, part: Buffer, width: int) -> Buffer:
        if self.ranks.count == 1:
            return part
        self._body.append(partial(self._join, part, whole := self._whole_of(part, width)))
        return whole

    def rms_norm(self, x: Buffer, norm: Norm, out: Buffer) -> None:
        self._body.append(self._norm(x, None, norm, out, self._step.rows))

    def add_norm(self, x: Buffer, norm: Norm, total: Buffer, scale: float) -> None:
        raise AssertionError("no kernel adds a norm")

    def linear(self, x: Buffer, matrix: Matrix, out: Buffer) -> None:
        self._body.append(self._product(x, matrix, out, self._step.rows, "plain"))

    def add_linear(self, x: Buffer, matrix: Matrix, total: Buffer, scale: float) -> None:
        assert scale == 1
        self._body.append(self._product(x, matrix, total, self._step.rows, "add"))

    def gated_linear(self, x: Buffer, matrix: Matrix, out: Buffer, activation: Activation) -> None:
        assert activation == Activation.SILU
        self._body.append(self._product(x, matrix, out, self._step.rows, "gated"))

    def rotate_and_cache(
        self, qkv: Buffer, layer: int, norms: tuple[Norm, Norm] | None, rotations: Rotations | None
    ) -> None:
        assert rotations is not None
        if id(rotations) not in self._rotations:
            on_device = torch.from_numpy(rotations).to(self.device.torch).contiguous()
            self._rotations[id(rotations)] = rotations, on_device
        _, table = self._rotations[id(rotations)]
        step, weights = self._step, [*map(self._weight, norms)] if norms else [None, None]
        self._body.append(
            lambda n: rows.rotate_and_cache[n, self._shape.kv_heads](
                *(qkv.values, step.positions, step.slots, table, *weights),
                *(*self.cache.slots[layer], step.rows, norms[0].epsilon if norms else 0.0),
                STRIDE=qkv.values.shape[1],
                HEADS=next_power_of_2(self._heads["GROUP"] + 1),
                LANES=self._tile["LANES"] // 2,
                **self._heads,
                num_warps=2,
            )
        )

    def attend(
        self,
        qkv: Buffer,
        layer: int,
        out: Buffer,
        scale: float,
        softcap: float | None,
        sinks: torch.Tensor | None = None,
    ) -> None:
        assert softcap is None and sinks is None
        step, grid = self._step, (2 * self.device.multiprocessors,)
        window, in_base_2 = self._shape.windows[layer] or 2**30, math.log2(math.e) * scale
        # The two kernels must round alike, so the compiler may fuse nothing in either.
        shared = self._heads | self._tile | {"OUT_STRIDE": out.values.shape[1]}
        shared |= {"num_warps": 4, "num_stages": 2, "enable_fp_fusion": False}

        def launch(_: int) -> None:
            attention.attend[self._shape.kv_heads, self._layout.programs](
                *(qkv.values, *self.cache.slots[layer], step.positions, step.blocks, step.items),
                *(step.queues, *self._parts, out.values, window, in_base_2),
                STRIDE=qkv.values.shape[1],
                KEYS=self._keys_per_tile,
                PAGE=BLOCK_TOKENS,
                SPLIT=attention.SPLIT,
                **shared,
            )
            attention.merge[grid](step.merges, step.merge_count, *self._parts, out.values, **shared)

        self._body.append(launch)

    def output(
        self, x: Buffer, norm: Norm, head: Matrix, scale: float, softcap: float | None
    ) -> None:
        assert scale == 1 and softcap is None
        step, width = self._step, x.values.shape[1]
        # A row may be wanted twice: for its logits, and as a state.
        self._normed = Buffer(self._zeros(2 * self._step_tokens, width, dtype=self.dtype), x.width)
        self._logits = Buffer(self._zeros(self._step_tokens, padded(head.width)), head.width)
        self._gather = self._norm(x, step.gathered, norm, self._normed, step.output_rows)
        self._head = self._product(self._normed, head, self._logits, step.logit_rows, "plain")
        self._own_logits = self._logits
        if self.ranks.count > 1:
            self._logits = self._whole_of(self._own_logits, self._vocab_size)

    def allocate_cache(self, blocks: int, window_blocks: int | None = None, slots: int = 1) -> None:
        self.ranks.everywhere(CudaGraph._allocate_cache, self, blocks)

    def launch(self, chunks: Sequence[Chunk], sampled_at: Mapping[object, int]) -> None:
        """Queues a step. `logits` and `states` are its results, for work that is queued next."""
        step, flat = self._layout.describe(chunks, sampled_at)
        # Kernels use raw pointers, so a scheduler's bug must stop here and not corrupt memory.
        assert len(step.token_ids) <= self._step_tokens and max(step.token_ids) < self._vocab_size
        assert max(step.positions) < self._shape.context
        blocks = flat[self._layout.starts[-1] :]
        assert blocks.min() >= 0 and blocks.max() < len(self.cache)
        wanted, outputs = step.logit_rows[0], step.output_rows[0]
        self.ranks.everywhere(CudaGraph._queue, self, flat, len(step.token_ids), wanted, outputs)
        self.logits = self._logits.values[:wanted, : self._logits.width]
        self.states = self._normed.values[wanted:outputs, : self._normed.width]

    def forward(self, chunks: Sequence[Chunk]) -> Floats:
        self.launch(chunks, {})
        return self.device.fetch(self.logits)()[0]

    def final_states(self) -> Floats:
        return self.device.fetch(self.states.float())()[0]

    def _allocate_cache(self, blocks: int) -> None:
        """Graphs hold the cache's address, so they are captured here, on a step with no rows."""
        self._replays = []
        self.cache.allocate(blocks)
        self._flat.zero_()
        for bucket in self._buckets:
            self._replays.append(self.device.capture(partial(self._run_body, bucket)))
            self.device.capture(partial(self._head, bucket))  # only to compile it

    def _queue(self, flat: NDArray[np.int32], tokens: int, wanted: int, outputs: int) -> None:
        self.device.select()
        self.device.send(flat, into=self._flat)
        self._replays[bisect.bisect_left(self._buckets, tokens)]()
        if outputs:
            self._gather(outputs)
        if wanted:
            self._head(self._buckets[bisect.bisect_left(self._buckets, wanted)])
            if self.ranks.count > 1:
                self._join(self._own_logits, self._logits, wanted)

    def _whole_of(self, part: Buffer, width: int) -> Buffer:
        if id(part) not in self._wholes:
            self.ranks.prepare_to_join(part.values)
            values = part.values.new_zeros(self._step_tokens, padded(width))
            self._wholes[id(part)] = Buffer(values, width)
        return self._wholes[id(part)]

    def _join(self, part: Buffer, whole: Buffer, count: int) -> None:
        self.ranks.join(part.values[:count, : part.width], whole.values[:count, : whole.width])

    def _run_body(self, most_rows: int) -> None:
        for launch in self._body:
            launch(most_rows)

    def _is_int8(self, weight_format: WeightFormat) -> bool:
        assert weight_format in (WeightFormat.INT8, WeightFormat.of(self.dtype))
        return weight_format == WeightFormat.INT8

    def _weight(self, norm: Norm) -> torch.Tensor:
        return norm.weight.to(self.device.torch, torch.float32, copy=True)

    def _norm(
        self, x: Buffer, gathered: torch.Tensor | None, norm: Norm, out: Buffer, count: torch.Tensor
    ) -> Launch:
        arguments = (x.values, gathered, self._weight(norm), out.values, count, norm.epsilon)
        sizes = (x.width, x.values.shape[1], next_power_of_2(x.width))
        return lambda n: rows.rms_norm[n,](*arguments, *sizes, num_warps=8)

    def _product(
        self, x: Buffer, matrix: Matrix, out: Buffer, count: torch.Tensor, epilogue: str
    ) -> Launch:
        assert (matrix.weights.shape[1], matrix.width) == (x.values.shape[1], out.width)
        large = self.device.large_tiles
        return lambda n: linear.multiply(x.values, matrix, out.values, count, n, large, epilogue)
