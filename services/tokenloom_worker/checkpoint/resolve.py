"""Finds a checkpoint's folders, downloading them if they are on the hub."""

from dataclasses import dataclass, replace
from pathlib import Path

from tokenloom_service.findings import SETUP, Fault, Finding
from tokenloom_worker.checkpoint.download import (
    ADAPTER_FILES,
    WEIGHT_FILES,
    Snapshot,
    download,
    download_gguf,
    download_text_files,
)
from tokenloom_worker.checkpoint.faults import read_json
from tokenloom_worker.checkpoint.gguf import names as gguf_names

_GIVE_A_MODEL = (
    "Give a checkpoint's folder, a GGUF file, or a hub id with an optional :QUANTISATION."
)


@dataclass(frozen=True)
class Source:
    # The folder of the full weights. For a GGUF model, this is the file itself, so that no file
    # beside it is ever read.
    folder: Path
    adapter: Path | None = None
    base_name: str = ""  # the adapter's base, as it was named
    findings: tuple[Finding, ...] = ()
    failed_download: Finding | None = None  # the cache is used instead, and may lack files

    @property
    def is_gguf(self) -> bool:
        return self.folder.is_file()

    def first_with(self, *names: str) -> Path:
        """The adapter's folder if it has one of these files, or else the base's folder."""
        if self.adapter and any((self.adapter / name).exists() for name in names):
            return self.adapter
        return self.folder


def resolve(
    model: str, revision: str | None = None, base_model: str | None = None, with_code: bool = False
) -> Source:
    """`with_code` downloads the checkpoint's Python files too."""
    if revision and (local := _split_tag(model)[0]).exists():
        kind = "folder" if local.is_dir() else "file"
        raise _not_found(f"--revision is for hub models, and {model} is a {kind}", "Leave it out.")
    folder, failure = _locate(model, revision or None, with_code)
    is_adapter = (folder / "adapter_config.json").is_file()
    if base_model and not is_adapter:
        raise _not_found(f"--base-model is for adapters, and {model} is not one", "Leave it out.")
    if is_adapter and (base_model or not _has(folder, WEIGHT_FILES)):
        source = _with_base(folder, model, base_model, with_code)
        return replace(source, failed_download=failure or source.failed_download)
    findings = []
    if is_adapter and _has(folder, ADAPTER_FILES):
        message = f"{model} holds full weights and an adapter: they are taken to be its merge"
        remedy = "If they are not, name the adapter's base with --base-model."
        findings.append(Finding("files", message, remedy))
    return Source(_with_config(folder, model), findings=tuple(findings), failed_download=failure)


def locate_adapter(model: str, revision: str | None) -> Path:
    """The adapter's own folder. Its base is not looked for."""
    if revision and Path(model).expanduser().exists():
        raise _not_found(f"a revision is for hub models, and {model} is local", "Leave it out.")
    return _locate(model, revision, with_code=False).folder


def locate_text_files(model: str, revision: str | None) -> Path:
    """Downloads no weights. For a GGUF model, the result holds no config.json or does not exist."""
    path, tag = _split_tag(model)
    if path.exists() or path.suffix == ".gguf" or model.startswith((".", "/", "~")):
        return _locate(model, None, with_code=False).folder
    return Path(model) if tag else download_text_files(model, revision or None, with_code=False)


def _with_base(adapter: Path, name: str, base_model: str | None, with_code: bool) -> Source:
    config = read_json(adapter / "adapter_config.json")
    base = base_model or str(config.get("base_model_name_or_path") or "")
    remedy = "Name its base model's folder or hub id with --base-model."
    if not base:
        raise _not_found(f"{name} is an adapter that names no base model", remedy)
    try:
        revision = None if base_model else config.get("revision")
        if "@" in base and not _split_tag(base)[0].exists():
            base, revision = base.rsplit("@", 1)
        folder, failure = _locate(base, revision, with_code)
        return Source(_with_config(folder, base), adapter, base, failed_download=failure)
    except Fault as fault:
        raise _not_found(f"{name} is an adapter for {base}: {fault}", remedy) from fault


def _with_config(folder: Path, name: str) -> Path:
    if folder.is_file() or (folder / "config.json").is_file():
        return folder
    remedy = "Give the folder that save_pretrained wrote."
    if inner := sorted(str(path.parent) for path in folder.glob("*/*config.json")):
        remedy = f"Perhaps you meant {inner[-1]}."
    raise Fault("files", f"{name} has no config.json, so it is not a checkpoint", remedy)


def _locate(model: str, revision: str | None, with_code: bool) -> Snapshot:
    path, tag = _split_tag(model)
    name = model.removesuffix(f":{tag}")
    if path.is_dir():
        return Snapshot(_within(path, tag, name))
    if not tag and _is_gguf(path):
        return Snapshot(path)
    if not (tag or path.exists()) and path.suffix == ".gguf":
        raise _not_found(
            f"there is no file {model}", "For one on the hub, give ORG/REPO:FILE.gguf."
        )
    if path.exists() or model.startswith((".", "/", "~")):
        raise _not_found(f"{name} is not a folder", _GIVE_A_MODEL)
    return download_gguf(name, tag, revision) if tag else download(name, revision, with_code)


def _split_tag(model: str) -> tuple[Path, str]:
    """The text after a colon chooses among GGUF files, unless the colon is part of a path."""
    name, _, tag = model.rpartition(":")
    if not name or Path(model).expanduser().exists():
        name, tag = model, ""
    return Path(name).expanduser(), tag


def _within(folder: Path, tag: str, name: str) -> Path:
    """The folder, or the GGUF file in it that is meant."""
    if not tag and _has(folder, (*WEIGHT_FILES, "adapter_config.json")):
        return folder
    if first := gguf_names.choose(gguf_names.names_in(folder), tag, name):
        return folder / first
    if tag:
        raise _not_found(f"{name} has no GGUF files", f"Leave :{tag} out.")
    return folder


def _is_gguf(path: Path) -> bool:
    """Ollama keeps its files under their hashes, with no suffix."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return path.suffix == ".gguf" or file.read(4) == b"GGUF"


def _has(folder: Path, patterns: tuple[str, ...]) -> bool:
    return any(any(folder.glob(pattern)) for pattern in patterns)


def _not_found(message: str, remedy: str) -> Fault:
    return Fault("files", message, remedy, SETUP)
