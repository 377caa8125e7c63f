"""Files as phones and screens make them, and files that must be refused."""

from io import BytesIO
from unittest.mock import Mock

import pytest
from PIL import Image, ImageOps

from tests.support.pictures import RED, claiming, encoded, saved
from tokenloom import TokenloomError
from tokenloom.internal import images
from tokenloom.internal.requests import chat_start
from tokenloom.internal.routing.prefixes import prefixes_of
from tokenloom.v1 import generate_pb2 as pb
from tokenloom.v1.model_pb2 import CAPABILITY_IMAGES, Model
from tokenloom_gateway.keys.key import Key
from tokenloom_gateway.keys.meter import Meter
from tokenloom_worker.images.decoding import decode, open_checked
from tokenloom_worker.images.plain import as_plain_file

WHITE, GREY, PURE_RED = (255, 255, 255), (128, 128, 128), (255, 0, 0)


def new(mode, colour):
    return Image.new(mode, (16, 8), colour)


def animated(kind):
    return saved(new("RGB", "red"), kind, save_all=True, append_images=[new("RGB", "blue")])


def exif(orientation):
    (tags := Image.Exif())[274] = orientation
    return tags


FILES = {
    "jpeg": (saved(new("RGB", "red"), "JPEG", progressive=True), PURE_RED),
    "cmyk": (saved(new("CMYK", (0, 255, 255, 0)), "JPEG"), PURE_RED),
    "grey": (saved(new("L", 128), "JPEG"), GREY),
    "damaged exif": (saved(new("RGB", "red"), "JPEG", exif=b"Exif\0\0nonsense"), PURE_RED),
    "one bit": (saved(new("1", 1)), WHITE),
    "16 bits": (saved(new("I;16", 0x8080)), GREY),
    "16 bits, clear": (saved(new("I;16", 300), transparency=300), WHITE),
    "half clear": (saved(new("RGBA", (0, 0, 0, 127))), GREY),
    "grey, clear": (saved(new("LA", (0, 0))), WHITE),
    "a clear colour": (saved(new("RGB", "red"), transparency=PURE_RED), WHITE),
    "palette": (saved(new("RGB", "red").quantize()), PURE_RED),
    "palette, clear": (saved(new("RGB", "red").quantize(), "GIF", transparency=0), WHITE),
    "webp, clear": (saved(new("RGBA", (0, 0, 0, 0)), "WEBP"), WHITE),
    **{f"frames of {kind}": (animated(kind), PURE_RED) for kind in ("GIF", "WEBP", "PNG", "MPO")},
}


@pytest.mark.parametrize("name", FILES)
def test_it_looks_as_a_viewer_shows_it(name):
    data, colour = FILES[name]

    rewritten = Image.open(BytesIO(as_plain_file(data, "it")))

    assert rewritten.format in ("PNG", "JPEG", "MPO")  # which is a JPEG with more after its end
    for image in (decode(data, "it"), rewritten.convert("RGB")):
        assert (image.mode, image.size) == ("RGB", open_checked(data, "it").size)
        assert image.getpixel((3, 3)) == pytest.approx(colour, abs=3)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("orientation", range(10))
def test_it_is_turned_as_its_exif_says(kind, orientation):
    data = saved(Image.frombytes("RGB", (8, 4), bytes(range(96))), kind, exif=exif(orientation))
    upright = ImageOps.exif_transpose(Image.open(BytesIO(data)))

    image = decode(data, "it")

    assert (image.tobytes(), image.size) == (upright.tobytes(), upright.size)
    assert not image.getexif()


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "is empty"),
        (b"hello", "is not a PNG, JPEG, WebP or GIF"),
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "HEIC"),
        (b'\xef\xbb\xbf<?xml version="1.0"?>\r\n<svg xmlns=""/>', "SVG"),
        (b"<!DOCTYPE html><svg/>", "HTML"),
        *((saved(new("RGB", "red"), kind), kind) for kind in ("PDF", "TIFF", "BMP")),
        (RED[:20], "damaged"),
        (saved(Image.effect_noise((64, 64), 50), "JPEG")[:-900], "cut short"),
        (saved(Image.effect_noise((64, 64), 50))[:-900], "cut short"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("read", [decode, as_plain_file])
def test_another_file_is_refused_by_name(data, words, read):
    with pytest.raises(TokenloomError, match=words) as refusal:
        read(data, "it")

    assert (refusal.value.reason, refusal.value.field) == ("invalid_image", "it")


def test_a_plain_file_goes_to_an_engine_as_it_is():
    for data in (RED, FILES["jpeg"][0], FILES["grey"][0]):
        assert as_plain_file(data, "it") is data


def test_a_bomb_is_refused_by_its_header_and_a_phones_photo_is_not():
    assert open_checked(claiming(8064, 6048), "it").size == (8064, 6048)
    for size in [(9000, 9000), (40_000, 1), (2**31 - 1, 2**31 - 1)]:
        with pytest.raises(TokenloomError, match=f"{size[0]} x {size[1]} pixels") as refusal:
            decode(claiming(*size), "it")
        assert refusal.value.reason == "image_too_large"


def test_base64_as_tools_write_it():
    data = bytes(range(256)) * 2000 + b"\xff"  # several pieces
    text = encoded(data)
    wrapped = "\r\n".join(text[at : at + 76] for at in range(0, len(text), 76)) + "\n"

    for form in (text, wrapped, text.rstrip("=").replace("+", "-").replace("/", "_")):
        assert images.from_data_url(f"DATA:image/jpg;name=a;base64,{form}", "it") == data
    for bad in (f"b'{text}'", "AAAAA", "鲸"):
        with pytest.raises(TokenloomError, match="base64"):
            images.from_base64(bad, "it")


@pytest.mark.parametrize(
    ("role", "offsets", "words"),
    [
        ("assistant", [0], "only a user's or a tool's"),
        ("user", [5], "between 0 and 4"),
        ("user", [3, 0], "between 3 and 4"),
        ("tool", [1], "inside a character"),
        ("user", [0] * 257, "256 images"),
    ],
)
def test_an_image_out_of_place_is_refused(role, offsets, words):
    turn = {"role": role, "content": "鲸a", "images": [{"offset": at} for at in offsets]}

    with pytest.raises(TokenloomError, match=words):
        images.check_chat(pb.Chat(messages=[turn]), Model(capabilities=[CAPABILITY_IMAGES]))


def test_questions_about_one_image_begin_alike_for_routing():
    def prefixes(*content):
        return set(prefixes_of(chat_start([{"role": "user", "content": content}], {}).spec))

    first = prefixes("What?", RED)

    assert max(first & prefixes("Why?", RED)).length >= 1024
    assert not first & prefixes("What?", FILES["jpeg"][0])


def test_a_key_is_not_charged_for_an_images_bytes():
    usage = Mock(in_flight=0, prompt_tokens=0, adjustment=0)
    start = chat_start([{"role": "user", "content": [RED + bytes(2**20)]}], {})

    Meter(start, Key(caller=""), usage, str).accepted(pb.Accepted())  # as by an outside engine

    assert 1024 <= usage.adjustment < 1100
