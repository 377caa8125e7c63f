"""LoRA adapters on a transformers model, through peft's mixed batches."""

import itertools
import re
import warnings
import weakref
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from transformers.pytorch_utils import Conv1D

from tokenloom_worker.batch import Chunk, Floats, ForeignNetwork, Network
from tokenloom_worker.checkpoint.lora.files import Factor, Pair, Shapes, bare_name, may_be_adapted
from tokenloom_worker.kv_cache import KvCache
from tokenloom_worker.models.hf.torch_step import torch_step

_NO_ADAPTER = "__base__"  # as peft calls it


def adaptable_shapes(model: Any) -> Shapes:
    return {bare_name(name): shape for name, shape in _linears(model).items()}


class PeftAdapter:
    """Its factors leave the model with the last reference to this object."""

    def __init__(self, name: str) -> None:
        self.name = name


class MixedBatches(ForeignNetwork):
    """Runs another network on `model`, and tells peft's layers which adapter each token has."""

    def __init__(self, network: Network, model: Any, modules: Collection[str]) -> None:
        import peft  # takes seconds

        assert isinstance(network, ForeignNetwork)
        self.batches = network.batches
        self._network: Network = network
        self._device: torch.device = model.device
        self._serial = itertools.count()
        self._names = [_NO_ADAPTER]  # for each token of the step, or one for all
        self._shape = torch.Size()  # of the running layer's input
        # The layers are wrapped once, for an adapter that no token ever names. Loading a real one
        # then changes no module that the engine's thread may be running.
        wanted = [name for name in _linears(model) if bare_name(name) in modules]
        config = peft.LoraConfig(r=1, target_modules="|".join(map(re.escape, wanted)))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about the order of a Conv1D's axes
            peft.inject_adapter_in_model(config, model, "unused", low_cpu_mem_usage=True)
        model.requires_grad_(False).eval()
        self._layers = {bare_name(name): model.get_submodule(name) for name in wanted}
        for layer in self._layers.values():
            layer.register_forward_pre_hook(self._name_rows, with_kwargs=True)
            layer.register_forward_hook(self._restore_shape)

    @property
    def cache(self) -> KvCache:
        return self._network.cache

    def allocate_cache(self, blocks: int, window_blocks: int | None = None, slots: int = 1) -> None:
        self._network.allocate_cache(blocks, window_blocks, slots)

    def forward(self, chunks: Sequence[Chunk]) -> Floats:
        names = [c.adapter.name if c.adapter else _NO_ADAPTER for c in chunks for _ in c.token_ids]
        self._names = names if len(set(names)) > 1 else names[:1]
        return self._network.forward(chunks)

    def final_states(self) -> Floats:
        return self._network.final_states()

    def load(self, pairs: Mapping[str, Pair]) -> PeftAdapter:
        adapter = PeftAdapter(name := f"adapter{next(self._serial)}")
        weakref.finalize(adapter, _remove, [self._layers[module] for module in pairs], name)
        with torch_step(self._device, by_default=False):
            for module, (a, b, scale) in pairs.items():
                layer = self._layers[module]
                layer.lora_A[name], layer.lora_B[name] = self._linear(a), self._linear(b)
                layer.lora_dropout[name], layer.scaling[name] = torch.nn.Identity(), scale
        return adapter

    def _linear(self, factor: Factor) -> torch.nn.Linear:
        weight = torch.from_numpy(_widened(factor)).to(self._device)
        linear = torch.nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
        linear.weight = torch.nn.Parameter(weight, requires_grad=False)
        return linear

    def _name_rows(self, _: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        """peft names each entry of a batch, and a step is one entry that holds all its tokens."""
        x, *others = arguments
        self._shape = x.shape
        if len(self._names) == 1:
            return arguments, options | {"adapter_names": self._names * len(x)}
        return (x.reshape(-1, x.shape[-1]), *others), options | {"adapter_names": self._names}

    def _restore_shape(self, _: Any, __: Any, output: torch.Tensor) -> torch.Tensor:
        return output if len(self._names) == 1 else output.view(*self._shape[:-1], -1)


def _widened(factor: Factor) -> Floats:
    """To float32, as peft loads it. Uses numpy: here, torch would start a second thread pool."""
    if factor.dtype == "BF16":
        return (factor.bits.astype(np.uint32) << 16).view(np.float32)
    return factor.bits.view(f"<f{factor.bits.itemsize}").astype(np.float32)


def _remove(layers: list[Any], name: str) -> None:
    for layer in layers:
        for held in (layer.lora_A, layer.lora_B, layer.lora_dropout, layer.scaling):
            if name in held:
                del held[name]


def _linears(model: Any) -> Shapes:
    """By full name. Each quantiser has a class of its own."""
    shapes = {}
    for name, module in model.named_modules():
        if isinstance(module, Conv1D):
            shapes[name] = module.nf, module.nx
        elif hasattr(module, "in_features") and hasattr(module, "out_features"):
            shapes[name] = module.out_features, module.in_features
    return {name: shape for name, shape in shapes.items() if may_be_adapted(name)}
