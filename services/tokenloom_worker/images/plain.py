"""Rewrites an image for another engine, which may know no WebP, EXIF or transparency."""

from io import BytesIO

from tokenloom_worker.images import decoding

_JPEG_QUALITY = 95
_MAX_LOSSLESS_PIXELS = 2**22


def as_plain_file(data: bytes, field: str) -> bytes:
    """An upright, opaque PNG or JPEG. A file that is one already stays as it is."""
    image = decoding.open_checked(data, field)
    is_plain = image.format in ("PNG", "JPEG") and image.mode in ("RGB", "L")
    is_plain &= not image.has_transparency_data and decoding.orientation(image) == 1
    if is_plain and _is_whole(data, field):
        return data
    pixels, file = decoding.decode(data, field), BytesIO()
    # A photo as a PNG would be many times larger, and take seconds to write.
    if image.format == "JPEG" or image.width * image.height > _MAX_LOSSLESS_PIXELS:
        pixels.save(file, "JPEG", quality=_JPEG_QUALITY)
    else:
        pixels.save(file, "PNG", compress_level=1)
    return file.getvalue()


def _is_whole(data: bytes, field: str) -> bool:
    """Cheaper than decoding. An engine may fill a file's missing part in, and tell nobody."""
    image = decoding.open_checked(data, field)
    try:
        if image.format == "PNG":
            image.verify()
        else:
            image.draft("L", (1, 1))  # an eighth of each side
            image.load()
    except Exception:  # Pillow raises many types
        return False
    return True
