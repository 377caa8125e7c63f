"""Fetches a checkpoint from the hub into the cache, and leaves no partial file behind."""

import glob
import os
import re
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

import psutil
from filelock import FileLock
from huggingface_hub import constants, errors, model_info, snapshot_download
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils.tqdm import tqdm

from tokenloom_service.findings import SETUP, Fault, Finding
from tokenloom_worker import progress
from tokenloom_worker.checkpoint import faults
from tokenloom_worker.checkpoint.faults import one_line, read_json
from tokenloom_worker.checkpoint.gguf import names as gguf_names

MODEL_FILES = ("model.safetensors", "pytorch_model.bin")
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
# Repositories often hold the same weights in several formats. Only the first found is fetched.
WEIGHT_FILES = ("model*.safetensors", "pytorch_model*.bin")

_SMALL_FILES = ["*.json", "*.jinja", "*.model", "*.spm", "*.tiktoken", "*.txt"]
# The hub's client gives each process's partial file a new name, so no download can be resumed.
_PARTIAL = re.compile(r"(?P<etag>[^.]+)\.[0-9a-f]{8}\.incomplete")
_ABANDONED_SECONDS = 600
_DISK_CAUSES = (faults.FULL_DISK, faults.READ_ONLY, faults.NO_ACCESS)
_REMEDY_BY_STATUS = {
    403: "Check that HF_TOKEN may read it, and that no proxy or mirror forbids the file.",
    429: "Wait and start again, or set HF_TOKEN for a higher limit.",
}


class Snapshot(NamedTuple):
    folder: Path  # or a GGUF model's first file
    failure: Finding | None = None  # why the download failed. The cached snapshot may lack files


def download(repo_id: str, revision: str | None, with_code: bool) -> Snapshot:
    """If the download fails, falls back on a cached snapshot that has all its weights."""

    def cached(folder: Path) -> Path | None:
        return folder if _has_weights(folder) else _cached_gguf(repo_id, "", folder)

    return _download(repo_id, revision, partial(_fetch, repo_id, revision, with_code), cached)


def download_gguf(repo_id: str, tag: str, revision: str | None) -> Snapshot:
    """Fetches only the files of the model that `tag` names."""

    def fetch() -> Path:
        if path := _fetch_gguf(repo_id, tag, revision):
            return path
        raise _failed(f"{repo_id} has no GGUF files", f"Leave :{tag} out.")

    return _download(repo_id, revision, fetch, partial(_cached_gguf, repo_id, tag))


def download_text_files(repo_id: str, revision: str | None, with_code: bool) -> Path:
    """Fetches all but the weights. If the download fails, falls back on a cached snapshot."""
    fetch = partial(_fetch_small_files, repo_id, revision, with_code)
    return _download(repo_id, revision, fetch, _if_it_has_a_config).folder


def _download(
    repo_id: str,
    revision: str | None,
    fetch: Callable[[], Path],
    find_cached: Callable[[Path], Path | None],
) -> Snapshot:
    try:
        _remove_abandoned_files(repo_id)
        with _removing_own_files_on_signals():
            return Snapshot(fetch())
    except Fault:
        raise
    except errors.GatedRepoError as error:
        remedy = f"Accept its terms at https://huggingface.co/{repo_id}, and set HF_TOKEN."
        raise _failed(f"{repo_id} is gated", remedy) from error
    except errors.RevisionNotFoundError as error:
        remedy = "Give --revision a branch, a tag or a commit."
        raise _failed(f"{repo_id} has no revision {revision!r}", remedy) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        remedy = "Check the spelling, and set HF_TOKEN if it is private."
        raise _failed(f"{repo_id} is neither a folder nor a hub model", remedy) from error
    except Exception as error:  # the network, HF_HUB_OFFLINE, or the cache's disk
        (cause, remedy), folder = _explain(error), _cached(repo_id, revision)
        if found := folder and find_cached(folder):
            if found.is_file():  # a GGUF model needs no other file
                return Snapshot(found)
            message = f"{repo_id} is taken from the cache, which may lack files: {cause}"
            return Snapshot(folder, Finding("files", message, remedy))
        state = "is only partly cached" if folder else "is neither a folder nor cached"
        raise _failed(f"{repo_id} {state}, and cannot be downloaded: {cause}", remedy) from error


def shards_listed(index: Path) -> list[Path]:
    """Empty if there is no such index."""
    with faults.blaming("files", index, we_parse=True):
        names = read_json(index).get("weight_map", {}).values()
        return sorted({index.parent / name for name in names})


def _fetch_snapshot(repo_id: str, revision: str | None, **patterns: Any) -> Path:
    """Log lines stand in for the hub's progress bars, which need a terminal of their own."""
    counters: list[Any] = []

    class Counter(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            options["disable"] = True
            super().__init__(*arguments, **options)  # type: ignore[no-untyped-call]
            if options.get("unit") == "B":  # for the bytes received, or for those written
                counters.append(self)

        def update(self, n: float | None = 1) -> None:
            self.n += n or 0

    def state() -> str:
        if not (total := min((counter.total or 0 for counter in counters), default=0)):
            return "no answer from the hub"
        return progress.in_bytes(max(counter.n for counter in counters), total)

    with progress.reporting(f"downloading {repo_id}", state):
        return Path(snapshot_download(repo_id, revision=revision, tqdm_class=Counter, **patterns))


def _fetch_small_files(repo_id: str, revision: str | None, with_code: bool) -> Path:
    fetch = partial(_fetch_snapshot, repo_id, revision)
    small = [*_SMALL_FILES, *(["*.py"] if with_code else [])]
    folder = fetch(allow_patterns=small, ignore_patterns="*/*")
    if (folder / "chat_template.jinja").exists():  # there may be another, for tools
        fetch(allow_patterns="additional_chat_templates/*")
    return folder


def _fetch(repo_id: str, revision: str | None, with_code: bool) -> Path:
    """The weights are fetched last, so a snapshot with weights has the other files too."""
    fetch = partial(_fetch_snapshot, repo_id, revision)
    folder = _fetch_small_files(repo_id, revision, with_code)
    with faults.blaming("pooling", folder / "modules.json", we_parse=True):
        modules = read_json(folder / "modules.json", list)  # sentence-transformers' pooling
        parts = [f"{module['path']}/*" for module in modules if module.get("path")]
    if parts:
        fetch(allow_patterns=parts)
    for weights in WEIGHT_FILES:
        fetch(allow_patterns=[weights, *ADAPTER_FILES], ignore_patterns="*/*")
        if any(folder.glob(weights)):
            break
    if not _has_weights(folder):
        # Offline, the hub's client may return a partial snapshot. This call raises the cause.
        return _fetch_gguf(repo_id, "", revision) or folder
    return folder


def _fetch_gguf(repo_id: str, tag: str, revision: str | None) -> Path | None:
    """None if the repository has no GGUF files."""
    info = model_info(repo_id, revision=revision, timeout=constants.DEFAULT_REQUEST_TIMEOUT)
    if not (first := gguf_names.choose([f.rfilename for f in info.siblings or ()], tag, repo_id)):
        return None
    parts = [glob.escape(name) for name in gguf_names.parts_of(first)]
    return _fetch_snapshot(repo_id, revision, allow_patterns=parts) / first


def _cached(repo_id: str, revision: str | None) -> Path | None:
    """The snapshot's folder. The hub's client would need a file's name, which GGUF leaves open."""
    cache = Path(constants.HF_HUB_CACHE) / repo_folder_name(repo_id=repo_id, repo_type="model")
    commit = revision or constants.DEFAULT_REVISION
    with suppress(OSError):
        if (ref := cache / "refs" / commit).is_file():
            commit = ref.read_text()
        if (folder := cache / "snapshots" / commit).is_dir():
            return folder
    return None


def _cached_gguf(repo_id: str, tag: str, folder: Path) -> Path | None:
    names = set(gguf_names.names_in(folder))
    whole = [name for name in names if names.issuperset(gguf_names.parts_of(name))]
    with suppress(Fault):  # the download's failure is the better explanation
        if first := gguf_names.choose(whole, tag, repo_id):
            return folder / first
    return None


def _if_it_has_a_config(folder: Path) -> Path | None:
    configs = (folder / name for name in ("config.json", "adapter_config.json"))
    return folder if any(map(Path.is_file, configs)) else None


def _has_weights(folder: Path) -> bool:
    """Whether all the files of one format are there."""
    for name in (*MODEL_FILES, *ADAPTER_FILES):
        shards = shards_listed(folder / f"{name}.index.json")
        if (folder / name).is_file() or (shards and all(map(Path.is_file, shards))):
            return True
    return False


def _explain(error: Exception) -> tuple[str, str]:
    """The cause and the remedy."""
    links = faults.chain(error)
    if any(isinstance(link, errors.OfflineModeIsEnabled) for link in links):
        return "HF_HUB_OFFLINE is set", "Unset it for one start, or copy the files into the cache."
    cause, shown = faults.outside_cause(error) or (faults.NETWORK, links[-1])
    if cause in _DISK_CAUSES:
        remedy = (
            f"Make room in {constants.HF_HUB_CACHE} and let this user write there, or set HF_HOME."
        )
        return one_line(shown), remedy
    if refusal := next((link for link in links if isinstance(link, errors.HfHubHTTPError)), None):
        reply = refusal.response
        # Not the whole URL: a file's may be signed.
        asked = f"{reply.url.host}{unquote(reply.url.path)}"
        said = f" ({refusal.server_message[:200]!r})" if refusal.server_message else ""
        remedy = _REMEDY_BY_STATUS.get(reply.status_code, "Start again when the hub has recovered.")
        return f"HTTP {reply.status_code} {reply.reason_phrase} from {asked}{said}", remedy
    return one_line(shown), cause.remedy


def _failed(message: str, remedy: str) -> Fault:
    return Fault("files", message, remedy, SETUP)


@contextmanager
def _removing_own_files_on_signals() -> Iterator[None]:
    """A signal still ends the process at once. Only the main thread can set a handler."""
    numbers = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM)
    before = {
        number: signal.signal(number, _remove_own_files_and_die)
        for number in (numbers if threading.current_thread() is threading.main_thread() else ())
        if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler)
    }
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _remove_own_files_and_die(number: int, _: object) -> None:
    try:
        for file in psutil.Process().open_files():  # so another process's file is never removed
            if _PARTIAL.fullmatch((path := Path(file.path)).name):
                path.unlink(missing_ok=True)
    finally:
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)
        os._exit(128 + number)  # a container's first process is not ended by its own signal


def _remove_abandoned_files(repo_id: str) -> None:
    """Removes the partial files of a process that was killed outright.

    A live download holds the file's lock. Some shared file systems grant every lock, so the file
    must also have stopped growing.
    """
    cache, name = Path(constants.HF_HUB_CACHE), repo_folder_name(repo_id=repo_id, repo_type="model")
    for path in cache.glob(f"{name}/blobs/*.incomplete"):
        with suppress(OSError, NotImplementedError):  # filelock's Timeout is an OSError
            match = _PARTIAL.fullmatch(path.name)
            if match and time.time() - path.stat().st_mtime > _ABANDONED_SECONDS:
                with FileLock(cache / ".locks" / name / f"{match['etag']}.lock", timeout=0):
                    path.unlink()
