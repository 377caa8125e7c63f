"""Turns an image file into upright RGB pixels. Its header is checked before any is decoded."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from io import BytesIO

from PIL import ExifTags, Image
from PIL.GifImagePlugin import GifImageFile
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile
from PIL.WebPImagePlugin import WebPImageFile

from tokenloom import TokenloomError
from tokenloom.internal.images import media_type
from tokenloom.internal.reasons import Reason
from tokenloom.internal.rpc.failures import invalid

MAX_PIXELS = 2**26  # a 64-megapixel photo fits
MAX_SIDE = 2**15  # and so does a screenshot of a long page

# No other plugin ever sees a caller's bytes. Each opens at the first frame, and MPO is JPEG.
_READERS: dict[str, Callable[[BytesIO], Image.Image]] = {
    "image/png": PngImageFile,
    "image/jpeg": JpegImageFile,
    "image/webp": WebPImageFile,
    "image/gif": GifImageFile,
}
_TURNS = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def decode(data: bytes, field: str) -> Image.Image:
    """The first frame as a viewer shows it: upright, in RGB, over white."""
    image = open_checked(data, field)
    turn = _TURNS.get(orientation(image))
    with _reading(field):
        image.load()
        image = _in_rgb(image)
    image.info = {}  # or a processor might turn it again
    return image if turn is None else image.transpose(turn)


def open_checked(data: bytes, field: str) -> Image.Image:
    """With no pixel decoded yet."""
    reader = _READERS[media_type(data, field)]
    with _reading(field):
        image = reader(BytesIO(data))
    if image.width * image.height > MAX_PIXELS or max(image.size) > MAX_SIDE:
        raise _too_large(field, f"{image.width} x {image.height}")
    return image


def orientation(image: Image.Image) -> int:
    """Viewers show a picture whose EXIF is damaged as it is stored, and so do we."""
    try:
        # PNG's own method would decode the pixels, to look behind them.
        return int(Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1))
    except Exception:
        return 1


def _in_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "I;16":
        image = _in_eight_bits(image)
    if not image.has_transparency_data:
        return image.convert("RGB")
    image, page = image.convert("RGBA"), Image.new("RGB", image.size, "white")
    page.paste(image, mask=image)
    return page


def _in_eight_bits(grey: Image.Image) -> Image.Image:
    """`convert` would clip all but the darkest levels to white."""
    clear = grey.info.pop("transparency", None)
    levels = [255 if level == clear else level >> 8 for level in range(2**16)]
    return grey.convert("I").point(levels, "L")


def _too_large(field: str, pixels: str) -> TokenloomError:
    problem = f"has {pixels} pixels. The limits are {MAX_PIXELS} in all, and {MAX_SIDE} a side"
    return invalid(field, problem, Reason.IMAGE_TOO_LARGE)


@contextmanager
def _reading(field: str) -> Iterator[None]:
    """Pillow raises many types for a bad file, and its messages may quote the file's bytes."""
    try:
        yield
    except Image.DecompressionBombError as error:
        raise _too_large(field, "too many") from error
    except MemoryError:
        raise
    except Exception as error:
        problem = "is an image that is damaged or cut short"
        raise invalid(field, problem, Reason.INVALID_IMAGE) from error
