"""Checks that adapters fit their base, and describes each as a model of its own."""

from collections.abc import Sequence

from tokenloom.v1.model_pb2 import CAPABILITY_IMAGES, Model
from tokenloom_service.findings import Fault
from tokenloom_worker.checkpoint.faults import blaming
from tokenloom_worker.checkpoint.lora.files import Shapes
from tokenloom_worker.loading.adapters.batching import naming
from tokenloom_worker.loading.adapters.stored import StoredAdapter
from tokenloom_worker.loading.fingerprint import short_digest
from tokenloom_worker.loading.loaded import ServedAdapter

_WRONG_BASE = "Serve it on the model that it was trained on."


def targets_of(adapters: Sequence[StoredAdapter], base: Shapes) -> set[str]:
    """The modules that any of them changes."""
    for adapter in adapters:
        with naming(adapter.names[0]):
            _check(adapter, base)
    return {module for adapter in adapters for module in adapter.shapes}


def describe(adapter: StoredAdapter, base: Model) -> ServedAdapter:
    info = Model()
    info.CopyFrom(base)
    info.names[:], info.parent = adapter.names, base.names[0]
    info.model_fingerprint = short_digest(f"{base.model_fingerprint} lora {adapter.digest}")
    if adapter.changes_the_tower and CAPABILITY_IMAGES in info.capabilities:
        info.capabilities.remove(CAPABILITY_IMAGES)
        info.why_no_images = "it changes the vision tower. Merge it with peft's merge_and_unload"
    return ServedAdapter(info, adapter.size, adapter.read)


def _check(adapter: StoredAdapter, base: Shapes) -> None:
    own = adapter.shapes
    with blaming("adapter", "adapter_config.json", "Mend it, or copy it again.", we_parse=True):
        missing = [m for m in base if m not in own and adapter.config.targets(adapter.prefix + m)]
    misshapen = [
        f"{module} is {list(shape)}, not {list(base[module])}"
        for module, shape in own.items()
        if base.get(module, shape) != shape
    ]
    for message, names in (
        ("it was made for matrices of other shapes", misshapen),
        ("the base model has no place for some of it", [m for m in own if m not in base]),
        ("it lacks weights that its config calls for", missing),
    ):
        if names:
            raise Fault("adapter", message, _WRONG_BASE, names=names)
