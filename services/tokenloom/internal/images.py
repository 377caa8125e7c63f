"""A chat's images as files: their limits, kinds and places. Nothing here reads a pixel."""

import binascii
import re
from collections.abc import Iterator

from google.protobuf.message import Message

from tokenloom._errors import TokenloomError
from tokenloom.internal.reasons import Reason
from tokenloom.internal.rpc.failures import check_size, invalid, quoted
from tokenloom.internal.rpc.transport import MAX_IMAGE_BYTES, MAX_IMAGES, MAX_REQUEST_BYTES
from tokenloom.v1.generate_pb2 import Chat, ChatMessage, Image
from tokenloom.v1.model_pb2 import CAPABILITY_IMAGES, Model

_SIGNATURES = {
    "image/png": rb"\x89PNG\r\n\x1a\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/webp": rb"RIFF....WEBP",
    "image/gif": rb"GIF8[79]a",
}
# Files that people take for pictures. They are told what they have sent.
_OTHER_SIGNATURES = {
    "an AVIF": rb"....ftypavi[fs]",
    "a HEIC": rb"....ftyp(he[iv][cxms]|m[is]f1)",
    "a video": rb"....ftyp|\x1aE\xdf\xa3",
    "a PDF": rb"%PDF-",
    "a TIFF": rb"II\*\x00|MM\x00\*",
    "a BMP": rb"BM....\x00\x00",
    "a JPEG XL": rb"\xff\x0a|....JXL ",
    "an HTML": rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype html|html)",
    "an SVG": rb"(\xef\xbb\xbf)?\s*(<[?!].*)?<svg",
}
_SIGNATURE_BYTES = 1024
_DATA_URL = re.compile(r"\s*data:", re.IGNORECASE)
_BASE64_HEADER = re.compile(r"[^,]{0,256};\s*base64,", re.IGNORECASE)
_BASE64_CHARS_PER_CALL = 2**18
_STANDARD_ALPHABET = bytes.maketrans(b"-_", b"+/")
_ROLES = ("user", "tool")


def media_type(data: bytes, field: str) -> str:
    """By the file's first bytes. Refuses a file of another kind, or one that is too large."""
    if len(data) > MAX_IMAGE_BYTES:
        problem = f"is larger than the limit of {MAX_IMAGE_BYTES} bytes"
        raise invalid(field, problem, Reason.IMAGE_TOO_LARGE)
    head = data[:_SIGNATURE_BYTES]
    for name, signature in _SIGNATURES.items():
        if re.match(signature, head, re.DOTALL):
            return name
    found = (
        f"is {kind} file, and not"
        for kind, signature in _OTHER_SIGNATURES.items()
        if re.match(signature, head, re.DOTALL)
    )
    what = next(found, "is not") if data else "is empty, and not"
    raise invalid(field, f"{what} a PNG, JPEG, WebP or GIF image", Reason.INVALID_IMAGE)


def is_data_url(url: str) -> bool:
    return bool(_DATA_URL.match(url))


def to_data_url(data: bytes, field: str) -> str:
    encoded = binascii.b2a_base64(data, newline=False).decode()
    return f"data:{media_type(data, field)};base64,{encoded}"


def from_data_url(url: str, field: str) -> bytes:
    """The declared media type is often wrong, and is not read."""
    if not (header := _BASE64_HEADER.match(url)):
        problem = 'must be a data URL in base64, such as "data:image/png;base64,..."'
        raise invalid(field, problem, Reason.INVALID_IMAGE)
    return from_base64(url[header.end() :], field)


def from_base64(text: str, field: str) -> bytes:
    """Takes either alphabet, line breaks and missing padding. Other threads get the GIL often."""
    pieces, rest = [], b""
    try:
        for start in range(0, len(text), _BASE64_CHARS_PER_CALL):
            chars = text[start : start + _BASE64_CHARS_PER_CALL].encode()
            chars = rest + chars.translate(_STANDARD_ALPHABET, b"= \t\r\n")
            whole = len(chars) // 4 * 4
            pieces.append(binascii.a2b_base64(chars[:whole], strict_mode=True))
            rest = chars[whole:]
        pieces.append(binascii.a2b_base64(rest + b"=" * (-len(rest) % 4), strict_mode=True))
    except ValueError:
        raise invalid(field, "is not valid base64", Reason.INVALID_IMAGE) from None
    return b"".join(pieces)


def image_bytes(chat: Chat) -> int:
    return sum(len(image.data) for message in chat.messages for image in message.images)


def check_sizes(request: Message) -> int:
    """The images in a request's chat have a limit of their own. Returns the whole size."""
    if (size_bytes := request.ByteSize()) > MAX_REQUEST_BYTES:
        if (pictured := image_bytes(getattr(request, "chat", Chat()))) > MAX_IMAGE_BYTES:
            problem = f"may have {MAX_IMAGE_BYTES} bytes of images, not {pictured}"
            raise invalid("messages", problem, Reason.IMAGE_TOO_LARGE)
        check_size(size_bytes - pictured)
    return size_bytes


def count_images(chat: Chat) -> int:
    return sum(len(message.images) for message in chat.messages)


def images_of(chat: Chat) -> Iterator[tuple[str, Image]]:
    """In order, each with the field that names it in an error."""
    for turn, message in enumerate(chat.messages):
        for index, image in enumerate(message.images):
            yield f"messages[{turn}].images[{index}]", image


def parts_of(message: ChatMessage) -> Iterator[str | Image]:
    """A checked message's texts and images, in order. No text is empty."""
    content, done = message.content.encode(), 0
    for image in message.images:
        if text := content[done : image.offset]:
            yield text.decode()
        yield image
        done = image.offset
    if text := content[done:]:
        yield text.decode()


def check_chat(chat: Chat, model: Model) -> None:
    """Checks that `model` sees images, and their count, turns and offsets."""
    if not (count := count_images(chat)):
        return
    if CAPABILITY_IMAGES not in model.capabilities:
        raise unseen(chat, model)
    if count > MAX_IMAGES:
        raise invalid("messages", f"may have {MAX_IMAGES} images, not {count}")
    for turn, message in enumerate(chat.messages):
        if message.images:
            _check_places(message, f"messages[{turn}].images")


def unseen(chat: Chat, model: Model) -> TokenloomError:
    """The refusal of a chat's first image by a model that takes none."""
    field, _ = next(images_of(chat))
    problem = f"is an image, and the model {quoted(model.names[0])} takes only text"
    problem += model.why_no_images and f": {model.why_no_images}"
    return invalid(field, problem, Reason.UNSUPPORTED_PARAMETER)


def check_role(role: str, field: str) -> None:
    if role not in _ROLES:
        problem = f"is an image, which only a user's or a tool's turn may have, not {quoted(role)}"
        raise invalid(field, problem)


def _check_places(message: ChatMessage, field: str) -> None:
    check_role(message.role, f"{field}[0]")
    content, done = message.content.encode(), 0
    for index, image in enumerate(message.images):
        name, offset = f"{field}[{index}].offset", image.offset
        if not done <= offset <= len(content):
            raise invalid(name, f"must be between {done} and {len(content)}, not {offset}")
        if offset < len(content) and content[offset] & 0xC0 == 0x80:  # a continuation byte
            raise invalid(name, "is inside a character. It counts UTF-8 bytes")
        done = offset
