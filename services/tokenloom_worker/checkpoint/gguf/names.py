"""What the names of GGUF files say, and which of a folder's or a repository's files is meant."""

import re
from collections.abc import Iterable
from pathlib import Path

from tokenloom_service.findings import SETUP, Fault

_PART = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>(?!00000)\d{5})\.gguf")
# Image encoders, importance matrices and draft heads, which are published beside the models.
_NOT_A_MODEL = re.compile(r"mmproj|(^|/)(imatrix|mtp-|eagle3-|\._)|\.imatrix\.gguf$", re.IGNORECASE)
_USUAL_TAGS = ("Q4_K_M", "Q8_0")


def parts_of(name: str) -> list[str]:
    """The names of all of a model's files, given the name of any of them."""
    if not (match := _PART.fullmatch(name)):
        return [name]
    count = int(match["count"])
    return [f"{match['stem']}-{n:05}-of-{count:05}.gguf" for n in range(1, count + 1)]


def names_in(folder: Path) -> list[str]:
    """A split model often has a folder of its own."""
    paths = [*folder.glob("*.gguf"), *folder.glob("*/*.gguf")]
    return [str(path.relative_to(folder)) for path in paths if path.is_file()]


def choose(names: Iterable[str], tag: str, place: str) -> str | None:
    """The first file of the model that `tag` names. None if `names` has no GGUF file.

    A tag is a quantisation, as it stands in a name, or a file's whole name.
    """
    files = {parts_of(name)[0] for name in names if name.endswith(".gguf")}
    if tag.endswith(".gguf") and (first := parts_of(tag)[0]) in files:
        return first
    # If a model is there both whole and split, the whole file sorts last, and so wins.
    models = {_stem(name): name for name in sorted(files) if not _NOT_A_MODEL.search(name)}
    if not models:
        return None
    found = list(models)
    for wanted in [tag] if tag else _USUAL_TAGS:
        if (tagged := _tagged(models, wanted)) or tag:
            found = tagged
            break
    if len(found) == 1:
        return models[found[0]]
    count = "several GGUF models" if found else "no GGUF model"
    message = f"{place} has {count}{tag and f' for {tag!r}'}"
    message += "" if found else ", but has these"
    remedy = f"Choose one, as {place}:QUANTISATION or {place}:FILE.gguf."
    raise Fault("files", message, remedy, SETUP, [models[stem] for stem in found or models])


def _stem(name: str) -> str:
    match = _PART.fullmatch(name)
    return match["stem"] if match else name.removesuffix(".gguf")


def _tagged(stems: Iterable[str], tag: str) -> list[str]:
    """F16 is not BF16, and Q4_K is not Q4_K_M. Unsloth's UD-Q4_K_M yields to a plain Q4_K_M."""
    word = rf"(?<![a-z0-9]){re.escape(tag)}(?!\w)"
    found = [stem for stem in stems if re.search(word, stem, re.IGNORECASE)]
    return [stem for stem in found if re.search(f"(?<!UD-){word}", stem, re.IGNORECASE)] or found
