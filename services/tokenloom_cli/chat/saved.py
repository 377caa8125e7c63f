"""Saved chats. Every later release must read each version that is written here."""

import json
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

from tokenloom_cli.chat.attachments import Content
from tokenloom_service.process import ServiceError

Turn = dict[str, Any]  # a role, and its Content

FORMAT, VERSION = "tokenloom-chat", 2
_WITHOUT_IMAGES = 1  # the version of such a chat, which older releases can then read

_KINDS = {dict: "an object", list: "a list", str: "a string"}


def path_of(name: str) -> Path:
    if not (name := name.strip().strip("'\"")):
        raise ServiceError("give a file's name")
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (Path's raises for an unknown user)
    return path if "." in path.name or not path.name else path.with_suffix(".json")


def save(path: Path, turns: list[Turn]) -> bool:
    """Returns whether it replaced a chat. Whatever fails, the old file stays whole."""
    is_text = all(isinstance(turn["content"], str) for turn in turns)
    chat = {"format": FORMAT, "version": _WITHOUT_IMAGES if is_text else VERSION, "messages": turns}
    try:
        if replaces := path.exists():
            _check_replaceable(path, turns)
        with tempfile.TemporaryDirectory(dir=path.resolve().parent) as folder:
            draft = Path(folder, "chat")
            draft.write_text(json.dumps(chat, ensure_ascii=False, indent=2) + "\n", "utf-8")
            if replaces:
                shutil.copymode(path, draft)
            draft.replace(path.resolve())
    except (OSError, ValueError) as error:
        raise ServiceError(f"cannot write {path}: {error}") from error
    return replaces


def _check_replaceable(path: Path, turns: list[Turn]) -> None:
    try:
        load(path)
    except ServiceError as error:
        raise ServiceError(f"will not overwrite it: {error}") from error
    if all(turn["role"] == "system" for turn in turns):
        raise ServiceError(f"will not overwrite {path} with an empty chat")


def load(path: Path) -> list[Turn]:
    try:
        chat = json.loads(path.read_bytes())
        if not isinstance(chat, dict):
            raise ValueError("it is not a JSON object")
        return _from_fastchat(chat) if "template_name" in chat else _own(chat, path)
    except OSError as error:
        raise ServiceError(f"cannot read {path}: {error.strerror}") from error
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ServiceError(f"{path} is not a saved chat: it is not valid JSON: {error}") from error
    except ValueError as error:
        raise ServiceError(f"{path} is not a saved chat: {error}") from error


def _own(chat: dict[str, Any], path: Path) -> list[Turn]:
    if chat.get("format") != FORMAT:
        raise ValueError(f'format must be "{FORMAT}"')
    if _checked(chat.get("version"), int | float, "version") > VERSION:
        raise ServiceError(f"{path} has format version {chat['version']}: upgrade tokenloom")
    turns = []
    for index, turn in enumerate(_checked(chat.get("messages"), list, "messages")):
        _checked(turn, dict, field := f"messages[{index}]")
        role = _checked(turn.get("role"), str, f"{field}.role")
        turns.append({"role": role, "content": _content(turn.get("content"), f"{field}.content")})
    return turns


def _content(content: Any, field: str) -> Content:
    if not isinstance(content, list):
        return str(_checked(content, str, field))
    for index, part in enumerate(content):
        if _checked(part, dict, name := f"{field}[{index}]").get("type") == "text":
            _checked(part.get("text"), str, f"{name}.text")
        else:
            image = _checked(part.get("image_url"), dict, f"{name}.image_url")
            _checked(image.get("url"), str, f"{name}.image_url.url")
    return content


def _checked(value: Any, kind: Any, field: str) -> Any:
    if not isinstance(value, kind):
        raise ValueError(f"{field} must be {_KINDS.get(kind, 'a number')}")
    return value


def _from_fastchat(chat: Any) -> list[Turn]:
    """Its first `offset` messages are a template's example, and an unfinished answer is null."""
    names = _checked(chat.get("roles"), list, "roles")[:2]
    text = _checked(chat.get("system_message") or "", str, "system_message")
    turns = [{"role": "system", "content": text}] if text else []
    offset = _checked(chat.get("offset") or 0, int, "offset")
    for index, pair in enumerate(_checked(chat.get("messages"), list, "messages")[offset:]):
        field = f"messages[{offset + index}]"
        if not isinstance(pair, list) or len(pair) != 2:
            raise ValueError(f"{field} must be a role and a text")
        if len(names) < 2 or names[0] == names[1]:  # its raw template calls both roles ""
            speaker = index % 2
        elif pair[0] in names:
            speaker = names.index(pair[0])
        else:
            raise ValueError(f"{field} must have one of the two roles")
        content = _checked(pair[1] or "", str, f"the text of {field}")
        turns.append({"role": ("user", "assistant")[speaker], "content": content})
    return turns
