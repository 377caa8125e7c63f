"""Finds a checkpoint's folder, downloading it if it is on the hub."""

from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError

from tokenloom._process import ServiceError

_SMALL_FILES = ["*.json", "*.jinja", "*.model", "*.txt"]
# Repositories often hold the same weights in several formats. Only the first found is fetched.
_WEIGHT_FILES = ("model*.safetensors", "pytorch_model*.bin")


def resolve(model: str) -> Path:
    folder = Path(model).expanduser()
    if not folder.is_dir():
        if folder.exists() or model.startswith((".", "/", "~")):
            raise ServiceError(f"{model} is not a folder. Give a checkpoint's folder or a hub id.")
        folder = _download(model)
    if not (folder / "config.json").is_file():
        raise ServiceError(f"{model} has no config.json, so it is not a transformers checkpoint")
    return folder


def _download(repo_id: str) -> Path:
    try:
        for weights in _WEIGHT_FILES:
            patterns = [*_SMALL_FILES, weights]
            folder = Path(
                snapshot_download(repo_id, allow_patterns=patterns, ignore_patterns="*/*")
            )
            if any(folder.glob(weights)):
                break
    except GatedRepoError as error:
        remedy = f"Accept its terms at https://huggingface.co/{repo_id}, and set HF_TOKEN."
        raise ServiceError(f"{repo_id} is gated. {remedy}") from error
    except (RepositoryNotFoundError, HFValidationError) as error:
        remedy = "Check the spelling, and set HF_TOKEN if it is private."
        raise ServiceError(f"{repo_id} is neither a folder nor a hub model. {remedy}") from error
    except OSError as error:
        cause = " ".join(str(error).split())
        raise ServiceError(
            f"{repo_id} is not a folder, and downloading it failed: {cause}"
        ) from error
    return folder
