"""Says which adapters can share a worker with their base. `serve` asks too, so no torch here."""

import shlex
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from tokenloom_service.findings import CHECKPOINT, SETUP, Fault
from tokenloom_worker.checkpoint.faults import blaming, read_json
from tokenloom_worker.checkpoint.lora import files
from tokenloom_worker.checkpoint.lora.entries import AdapterEntry
from tokenloom_worker.checkpoint.resolve import locate_adapter, locate_text_files
from tokenloom_worker.loading.adapters.text_files import BaseText
from tokenloom_worker.settings import WorkerSettings

_CAUSAL_CLASSES = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")


def why_not_batched(
    entries: Iterable[AdapterEntry], base: WorkerSettings
) -> dict[AdapterEntry, str]:
    """The adapters that must be merged, each with a reason such as "it is a DoRA (use_dora)".

    Downloads the adapters, and the base's small files. Raises a Fault that names a broken adapter.
    """
    if not (entries := list(entries)):
        return {}
    folder = locate_text_files(base.model, base.revision)
    return _unbatched({entry: _folder_of(entry) for entry in entries}, base, folder)


def batched_folders(base: WorkerSettings, base_folder: Path) -> list[tuple[Path, list[str]]]:
    """The folder and names of each of `base.adapters`. Refuses an adapter that must be merged."""
    names = base.adapter_names()
    folders = {entry: _folder_of(entry) for entry in names}
    for entry, reason in _unbatched(folders, base, base_folder).items():
        command = shlex.join(["tokenloom", "worker", entry.model, "--base-model", base.model])
        remedy = f"Merge it in a worker of its own, as `tokenloom serve` does: `{command}`."
        message = f"the adapter {entry.label} cannot be batched, as {reason}"
        raise Fault("adapter", message, remedy, SETUP)
    return [(folders[entry], names[entry]) for entry in names]


def _folder_of(entry: AdapterEntry) -> Path:
    with naming(entry.label):
        return locate_adapter(entry.model, entry.revision)


def _unbatched(
    folders: dict[AdapterEntry, Path], base: WorkerSettings, base_folder: Path
) -> dict[AdapterEntry, str]:
    with_config = base_folder if (base_folder / "config.json").is_file() else None
    text = BaseText(with_config, base.model, bool(base.chat_template))
    base_reason, reasons = _why_base_cannot_batch(base, base_folder), {}
    for entry, folder in folders.items():
        with naming(entry.label):
            reasons[entry] = (
                _why_merged(folder) or base_reason or text.difference(folder, entry.model)
            )
    return {entry: reason for entry, reason in reasons.items() if reason}


@contextmanager
def naming(adapter: str) -> Iterator[None]:
    """Among a hundred adapters, a fault must say whose it is."""
    try:
        yield
    except Fault as fault:
        found = fault.finding
        message, blame = f"the adapter {adapter}: {found.message}", found.blame or CHECKPOINT
        raise Fault(found.check, message, found.remedy, blame, found.names) from fault


def _why_merged(folder: Path) -> str:
    config = files.read_config(folder)
    if reason := config.why_not_plain():
        return reason
    if (folder / "modules.json").exists():
        return "it pools embeddings in its own way (modules.json)"
    if not (path := folder / files.WEIGHTS).exists() and any(folder.glob("adapter_model.*")):
        return f"its weights are not in {files.WEIGHTS}"
    with blaming("files", path), path.open("rb") as file:
        tensors = files.read_header(file, path)
    if not (reason := files.why_not_pairs(tensors)):
        files.pairs_of(tensors, config)
    return reason


def _why_base_cannot_batch(base: WorkerSettings, folder: Path) -> str:
    if base.tensor_parallel > 1:
        return "its base is split by --tensor-parallel"
    # Whether torch finds a card cannot be asked here. Without the driver's device it finds none.
    on_gpu = Path("/dev/nvidiactl").exists() if base.device == "auto" else base.device != "cpu"
    if on_gpu and (base.quantize != "none" or base.engine == "tuned"):
        option = "--engine tuned" if base.engine == "tuned" else f"--quantize {base.quantize}"
        return f"{option} needs the tuned decoder, which batches adapters only on a CPU"
    if (folder / "adapter_config.json").exists() and not (folder / "config.json").exists():
        return "its base is itself an adapter"
    config = read_json(folder / "config.json") if folder.is_dir() else {}
    classes = [str(name) for name in config.get("architectures") or _CAUSAL_CLASSES]
    causal = any(name.endswith(_CAUSAL_CLASSES) for name in classes)
    if not causal or config.get("is_encoder_decoder") or (folder / "modules.json").exists():
        return "its base is not a causal language model"
    return ""
