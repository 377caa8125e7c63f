"""The lines of a batch's input and of its results. `tokenloom batch` reads inputs with this too."""

import codecs
import io
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from tokenloom.internal.reasons import Reason
from tokenloom.internal.rpc.failures import quoted
from tokenloom.internal.rpc.transport import MAX_REQUEST_BYTES
from tokenloom.v1.batch_pb2 import BatchAnswer, BatchError
from tokenloom_service.batches import CHUNK_BYTES, MAX_LINES, line_id

NO_ID = "null"
MAX_ID_BYTES = 512  # as JSON it takes up to three times that, and PostgreSQL indexes 2,700

NO_LINES = BatchError(code="empty_file", message="the input file has no lines")
TOO_MANY_LINES = BatchError(
    code="too_many_lines",
    message=f"the input file has more than the limit of {MAX_LINES} lines: split it",
)

_MAX_MODEL_CHARS = 512
_MAX_PLACES = 1024
# A value takes far more memory than its text. A gateway would refuse bodies with more, too.
_MAX_CONTAINERS, _MAX_COMMAS = 2**17, 2**21 + 2**19
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?')
_OTHER_FORMATS = {codecs.BOM_UTF32_LE: "UTF-32", codecs.BOM_UTF32_BE: "UTF-32", b"\x1f\x8b": "gzip"}
_UTF16 = {codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}
_KEPT_CHARS = MAX_REQUEST_BYTES + len(codecs.BOM_UTF8 + b"\r\n") + 1  # of a line
# JSON allows these in a string, but Python's splitlines and httpx's iter_lines end a line at them.
_LINE_BREAKS = {char.encode(): b"\\u%04x" % ord(char) for char in "\x85\u2028\u2029"}


class BadLine(Exception):
    def __init__(self, code: str, message: str, param: str = "") -> None:
        self.error = BatchError(code=str(code), message=message, param=param)


@dataclass(slots=True)
class Line:
    number: int
    custom_id: str = NO_ID  # as JSON
    model: str = ""
    body: bytes = b""
    places: int = 1  # how many generations it starts
    error: BatchError | None = None


def format_error(start: bytes) -> BatchError | None:
    """For a file that begins with these bytes, if none of its lines could be read."""
    for magic, kind in _OTHER_FORMATS.items():
        if start.startswith(magic):
            message = f"the input file is {kind}: save it as plain UTF-8"
            return BatchError(code="invalid_file_format", message=message)
    return None


def split(file: "io.BufferedReader[Any]", start: bytes) -> Iterator[bytes]:
    """Every further line in UTF-8, and b"" for a blank one. `start` is the file's first bytes.

    Of a line past the limit, only a little more is kept.
    """
    utf16 = _UTF16.get(start[:2])
    readline = partial(_read_utf16_line, file, utf16) if utf16 else file.readline
    while line := readline(_KEPT_CHARS):
        rest = line
        while rest and not rest.endswith(b"\n"):
            rest = readline(CHUNK_BYTES)
        # Files that were joined have a BOM each.
        line = line.removeprefix(codecs.BOM_UTF8).removesuffix(b"\n").removesuffix(b"\r")
        yield b"" if line.isspace() and len(line) <= MAX_REQUEST_BYTES else line


def read_object(raw: bytes) -> dict[str, Any]:
    """Raises BadLine."""
    _check_size(raw)
    if len(raw) > _MAX_CONTAINERS:
        marks = _STRING.sub(b"", raw)
        containers = marks.count(b"[") + marks.count(b"{")
        if containers > _MAX_CONTAINERS or marks.count(b",") > _MAX_COMMAS:
            limit = f"{_MAX_CONTAINERS} arrays and objects, or {_MAX_COMMAS} values"
            raise BadLine(Reason.REQUEST_TOO_LARGE, f"it has more than the limit of {limit}")
    try:
        fields = json.loads(raw.decode())
    except UnicodeDecodeError as error:
        raise BadLine(Reason.INVALID_JSON, f"it is not UTF-8, at byte {error.start + 1}") from None
    except json.JSONDecodeError as error:
        problem = f"it is not valid JSON: {error.msg.removesuffix(' at')} at column {error.colno}"
        raise BadLine(Reason.INVALID_JSON, problem) from None
    except (ValueError, RecursionError):
        problem = "it nests too deeply, or has a number with too many digits"
        raise BadLine(Reason.INVALID_JSON, problem) from None
    if not isinstance(fields, dict):
        raise BadLine(Reason.INVALID_JSON, "it must be a JSON object")
    return fields


def parse(number: int, raw: bytes, endpoint: str, default_model: str) -> Line:
    line = Line(number)
    try:
        fields = read_object(raw)
        line.custom_id = _custom_id(fields.get("custom_id"))
        body = _body(fields, endpoint)
        if default_model and body.get("model") in (None, ""):
            body["model"] = default_model
        # The gateway's route refuses a lone surrogate, and names its field.
        text = json.dumps(body, ensure_ascii=False, separators=(",", ":"))
        _check_size(encoded := text.encode(errors="surrogatepass"))
        line.body, model = encoded, body.get("model")
        if isinstance(model, str) and len(model) <= _MAX_MODEL_CHARS and model.isprintable():
            line.model = model
        line.places = _places(body)
    except BadLine as bad:
        line.error = bad.error
    return line


def result(
    batch_id: str, line: Line, error: BatchError | None, answer: BatchAnswer | None = None
) -> bytes:
    """A line of the output file or, with an `error`, of the error file."""
    response, problem = b"null", None
    if answer and answer.body:
        body = answer.body
        for char, escape in _LINE_BREAKS.items():
            body = body.replace(char, escape)
        parts = answer.http_status, json.dumps(answer.request_id).encode(), body
        response = b'{"status_code":%d,"request_id":%b,"body":%b}' % parts
    if error:
        message = f"line {line.number}: {error.message}"
        problem = {"code": error.code, "message": message, "param": error.param or None}
    return b'{"id":"%b","line":%d,"custom_id":%b,"response":%b,"error":%b}\n' % (
        line_id(batch_id, line.number).encode(),
        line.number,
        line.custom_id.encode(),
        response,
        json.dumps(problem, separators=(",", ":")).encode(),
    )


def _read_utf16_line(file: "io.BufferedReader[Any]", encoding: str, max_chars: int) -> bytes:
    """Like readline, in UTF-8. A TextIOWrapper would read ahead, and lose the line's offset."""
    line, newline = bytearray(), "\n".encode(encoding)
    to_newline = re.compile(b"(?s:..)*?" + newline)
    while len(line) < 2 * max_chars and not line.endswith(newline) and (ahead := file.peek()):
        match = to_newline.match(ahead)
        line += file.read(match.end() if match else len(ahead) + len(ahead) % 2)
    del line[len(line) // 2 * 2 :]  # the file was cut in a character
    return line.decode(encoding, "surrogatepass").encode(errors="surrogatepass")


def _check_size(data: bytes) -> None:
    if len(data) > MAX_REQUEST_BYTES:
        problem = f"it is longer than the limit of {MAX_REQUEST_BYTES} bytes"
        raise BadLine(Reason.REQUEST_TOO_LARGE, problem)


def _custom_id(value: object) -> str:
    if value is None or value == "":
        raise _invalid("custom_id", "is required")
    if not isinstance(value, str):
        raise _invalid("custom_id", "must be a string")
    if not value.isprintable() and re.search(r"[\x00-\x1f\x7f\ud800-\udfff]", value):
        raise _invalid("custom_id", "must not hold control characters or lone surrogates")
    if len(value.encode()) > MAX_ID_BYTES:
        raise _invalid("custom_id", f"is longer than the limit of {MAX_ID_BYTES} bytes")
    return json.dumps(value)


def _body(fields: dict[str, Any], endpoint: str) -> dict[str, Any]:
    """`method` and `url` have one possible value each, so they may be left out."""
    method, url, body = fields.get("method"), fields.get("url"), fields.get("body")
    if method is not None and str(method).upper() != "POST":
        raise _invalid("method", f"must be POST, not {quoted(str(method))}")
    if url is not None and url != endpoint:
        raise _invalid("url", f"must be the batch's endpoint, {endpoint}, not {quoted(str(url))}")
    if not isinstance(body, dict):
        raise _invalid("body", "is required" if body is None else "must be an object")
    for name in ("stream", "background"):
        if body.get(name):
            problem = f"body.{name} is not supported in a batch"
            raise BadLine(Reason.UNSUPPORTED_PARAMETER, problem, f"body.{name}")
    return body


def _places(body: dict[str, Any]) -> int:
    """An estimate, of a body that its route has yet to check."""
    n, prompt = body.get("n"), body.get("prompt")
    is_several = isinstance(prompt, list) and prompt and not isinstance(prompt[0], int)
    places = (n if isinstance(n, int) else 1) * (len(body["prompt"]) if is_several else 1)
    return max(1, min(places, _MAX_PLACES))


def _invalid(field: str, problem: str) -> BadLine:
    return BadLine(Reason.INVALID_VALUE, f"{field} {problem}", field)
