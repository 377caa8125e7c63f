"""The operations that only a CPU has: experts, recurrences, and the small ones between them."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import torch

from tokenloom_worker.kernels.cpu.graph import CpuGraph
from tokenloom_worker.kernels.cpu.ops import experts as moe
from tokenloom_worker.kernels.cpu.ops import (
    linear,
    recurrence,
    rows,
)
from tokenloom_worker.kernels.cpu.ops.attention import indexer as indexing
from tokenloom_worker.kernels.cpu.ops.attention import softmax
from tokenloom_worker.kernels.cpu.ops.linear import Ending, Epilogue
from tokenloom_worker.kernels.cpu.packing import Packed, matrices_of
from tokenloom_worker.kernels.cpu.program import Count, Rows, Tasks
from tokenloom_worker.kernels.interface import (
    Activation,
    Adaptable,
    Experts,
    ImageUse,
    Indexer,
    RecurrenceShape,
    Routing,
)


class FullCpuGraph(CpuGraph):
    def columns(self, x: Rows, first: int, width: int) -> Rows:
        assert first + width <= x.width
        return Rows(x.values[:, first:], x.stride, width)

    def adaptable(self, matrix: Packed, parts: Adaptable) -> Packed:
        return replace(matrix, adaptable=parts)

    def embed_images(self, out: Rows, use: ImageUse) -> None:
        self._images, self._layout.feature_shape = use, (1 + use.early_layers, out.width)
        self._program.add(rows.take_features, rows.Features(out, 0), Tasks(Count.IMAGE_ROWS))

    def add_image_features(self, total: Rows, layer: int) -> None:
        assert layer < self._images.early_layers
        features = rows.Features(total, 1 + layer)
        self._program.add(rows.take_features, features, Tasks(Count.IMAGE_ROWS))

    def copy(self, x: Rows, out: Rows) -> None:
        assert x.width == out.width
        self._program.add(rows.scale_rows, rows.Scaled(x, out, 1), Tasks())

    def add(self, x: Rows, total: Rows, scale: float) -> None:
        assert x.width == total.width
        self._program.add(rows.add_rows, rows.Scaled(x, total, scale), Tasks())

    def scale(self, x: Rows, factor: float, by_position: torch.Tensor | None = None) -> None:
        assert by_position is None or len(by_position) == self._shape.context
        self._program.add(rows.scale_rows, rows.Scaled(x, x, factor, by_position), Tasks())

    def gate(self, x: Rows, gate: Rows, activation: Activation) -> None:
        assert gate.width in (1, x.width)
        self._program.add(rows.gate_rows, rows.Gated(gate, x, activation), Tasks())

    def experts(
        self, x: Rows, scores: Rows, routing: Routing, experts: Experts[Packed], out: Rows
    ) -> None:
        program, chosen = self._program, routing.chosen
        assert scores.width == len(experts.gated) == len(experts.down)
        choices, count = self._choose(scores, routing), program.new_count()
        program.add(moe.sort_by_expert, moe.Sorted(choices, count), Tasks(Count.ONE))

        def multiply(x: Rows, packed: Sequence[Packed], out: Rows, epilogue: Epilogue) -> None:
            assert (packed[0].depth, packed[0].width) == (x.width, out.width)
            x, matrices = self._as_input(x, packed[0], Tasks(repeats=chosen)), matrices_of(packed)
            # A step has at least `chosen` batches, which the threads share out too.
            threads = self._threads // math.gcd(self._threads, chosen)
            task_groups = linear.groups_per_task(matrices.groups, threads)
            product = linear.Product(
                x, out, matrices, epilogue, task_groups, count, choices.batches
            )
            tasks = Tasks(count, size=1, parts=matrices.groups // task_groups)
            program.add(linear.multiply, product, tasks, linear.PRODUCT_SCRATCH_FLOATS)

        program.keep(experts)
        by_expert = self._shared("by expert", x.width, chosen)
        inner = self._shared("within experts", experts.down[0].depth, chosen)
        assert x.stride == by_expert.stride
        gate = Epilogue(Ending.GATE, limit=experts.limit, activation=experts.activation)
        program.add(moe.scatter_rows, moe.Moved(x, by_expert, choices), Tasks())
        multiply(by_expert, experts.gated, inner, gate)
        multiply(inner, experts.down, by_expert, Epilogue())
        program.add(moe.mix_rows, moe.Moved(by_expert, out, choices), Tasks())

    def select(self, x: Rows, layer: int, indexer: Indexer) -> None:
        heads, norm, table = self.cache.heads(layer), indexer.key_norm, indexer.rotations
        assert heads.window == self._shape.context
        masks = self._shared("masks", self._shape.context // indexer.group, 1)
        selection = softmax.Selection(masks, indexer.group, indexer.chosen)
        self._selections[layer] = selection
        index = indexing.Index(
            source=x,
            heads=heads,
            selection=selection,
            dim=len(norm.weight),
            rotations=table,
            pairs=table.shape[2],
            key_weights=norm.weight.clone(),
            epsilon=norm.epsilon,
        )
        self._program.add(indexing.cache_keys, index, Tasks())
        self._program.add(indexing.pool_keys, index, Tasks())
        self._program.add(indexing.select, index, Tasks(size=1), index.scratch_floats)

    def recur(
        self,
        inputs: Rows,
        layer: int,
        out: Rows,
        convolution: torch.Tensor,
        decay_rates: torch.Tensor,
        decay_bias: torch.Tensor,
    ) -> None:
        shape = self._shape.layers[layer]
        assert isinstance(shape, RecurrenceShape)
        state, slots = recurrence.State.of(shape), self.cache.slots(layer)
        by_head = recurrence.convolution_by_head(convolution, state)
        self._program.add(
            recurrence.recur,
            recurrence.Recurrence(inputs, out, state, slots, by_head, decay_rates, decay_bias),
            Tasks(Count.CHUNKS, size=1, parts=state.key_heads),
            state.scratch_floats,
        )

    @cached_property
    def _choices(self) -> dict[tuple[int, int], moe.Choices]:
        return {}

    def _choose(self, scores: Rows, routing: Routing) -> moe.Choices:
        if (key := (scores.width, routing.chosen)) not in self._choices:
            self._choices[key] = moe.Choices.allocate(*key, self._step_tokens)
        fields = {name: value for name, value in vars(routing).items() if name != "chosen"}
        routed = moe.Routed(scores, self._choices[key], **fields)
        scratch_floats = moe.routing_scratch_floats(scores.width)
        self._program.add(moe.choose_experts, routed, Tasks(), scratch_floats)
        return routed.choices
