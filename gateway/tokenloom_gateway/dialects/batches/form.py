"""Reads an upload's multipart form as it comes. Its fields may be before or after the file."""

from typing import Any

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from tokenloom.internal.reasons import Reason
from tokenloom.internal.rpc.failures import invalid, quoted
from tokenloom_service.batches import MAX_FILE_BYTES

MAX_OTHER_BYTES = 64 * 1024  # of all in a form but its file
MAX_FILENAME_CHARS = 255

_EXAMPLE = "as from curl -F purpose=batch -F file=@in.jsonl"


def check_file_size(size_bytes: int) -> None:
    if size_bytes > MAX_FILE_BYTES:
        message = f"the file is larger than the limit of {MAX_FILE_BYTES} bytes"
        raise Reason.REQUEST_TOO_LARGE.error(message, "file")


class Form:
    """Its methods raise TokenloomError."""

    def __init__(self, content_type: str) -> None:
        kind, options = parse_options_header(content_type)
        if kind.strip() != b"multipart/form-data" or not options.get(b"boundary"):
            raise invalid("body", f"must be multipart/form-data with a boundary, {_EXAMPLE}")
        self.content = bytearray()  # the file's bytes, until the reader takes them away
        self.size_bytes = 0
        self.filename = ""  # once the file has begun
        self._fields: dict[str, bytearray] = {}
        self._value = bytearray()  # where the present part goes
        self._header, self._disposition = bytearray(), b""
        self._body_bytes, self._has_ended = 0, False
        callbacks: Any = {
            "on_header_field": self._on_header_text,
            "on_header_value": self._on_header_text,
            "on_header_end": self._on_header_end,
            "on_headers_finished": self._on_part,
            "on_part_data": self._on_data,
            "on_end": self._on_end,
        }
        try:
            self._parser = MultipartParser(options[b"boundary"], callbacks)
        except FormParserError as error:
            raise invalid("body", f"is not valid multipart/form-data: {error}") from error

    def feed(self, data: bytes) -> None:
        try:
            self._parser.write(data)
        except FormParserError as error:
            raise invalid("body", f"is not valid multipart/form-data: {error}") from error
        check_file_size(self.size_bytes)
        self._body_bytes += len(data)
        if self._body_bytes - self.size_bytes > MAX_OTHER_BYTES:
            message = f"apart from `file`, the form is larger than the limit of {MAX_OTHER_BYTES}"
            raise Reason.REQUEST_TOO_LARGE.error(f"{message} bytes")

    def fields(self) -> dict[str, Any]:
        """Once the body has ended. A field `a[b]` or `a.b` becomes `b` of the object `a`."""
        if not self._has_ended:
            raise invalid("body", "ends before the form's last boundary")
        if not self.filename:
            raise invalid("file", f"is required, {_EXAMPLE}")
        fields: dict[str, Any] = {}
        for name, value in self._fields.items():
            outer, _, inner = name.removesuffix("]").replace("[", ".").partition(".")
            text = value.decode(errors="replace")
            if inner and isinstance(nested := fields.setdefault(outer, {}), dict):
                nested[inner] = text
            else:
                fields[outer] = text
        return fields

    def _on_header_text(self, data: bytes, start: int, end: int) -> None:
        self._header += data[start:end]  # the name, and then the value

    def _on_header_end(self) -> None:
        if self._header.lower().startswith(name := b"content-disposition"):
            self._disposition = bytes(self._header[len(name) :])
        self._header.clear()

    def _on_part(self) -> None:
        options, self._disposition = parse_options_header(self._disposition)[1], b""
        name = options.get(b"name", b"").decode(errors="replace")
        if name in self._fields or (name == "file" and self.filename):
            raise invalid("body", f"has the field {quoted(name)} twice")
        if name != "file":
            self._value = self._fields[name] = bytearray()
        elif b"filename" not in options:  # probably a path, which would pass for the content
            raise invalid("file", f"must be a file with a name, and not text, {_EXAMPLE}")
        else:
            self._value = self.content
            self.filename = options[b"filename"].decode(errors="replace") or "upload"
            if len(self.filename) > MAX_FILENAME_CHARS or "\0" in self.filename:
                problem = f"may have a name of {MAX_FILENAME_CHARS} characters, and without NUL"
                raise invalid("file", problem)

    def _on_data(self, data: bytes, start: int, end: int) -> None:
        self._value += data[start:end]
        if self._value is self.content:
            self.size_bytes += end - start

    def _on_end(self) -> None:
        self._has_ended = True
