"""From an image's file to the pixels that a person sees in it."""

import io
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from PIL import ExifTags, Image, UnidentifiedImageError

from saltgate.engine.errors import InvalidRequestError
from saltgate.engine.vision.processor import Size

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")  # Pillow has many more, whose decoders are less well tried
_DAMAGE = (OSError, SyntaxError, ValueError, EOFError, IndexError, TypeError, struct.error)
_TURNS: dict[object, Image.Transpose] = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SIDEWAYS = {_TURNS[orientation] for orientation in (5, 6, 7, 8)}


@contextmanager
def opened(data: bytes, param: str) -> Iterator[Image.Image]:
    """Opens an image by its header. Damage raises `InvalidRequestError`, also within the block."""
    try:
        with Image.open(io.BytesIO(data), formats=_FORMATS) as image:
            yield image
    except UnidentifiedImageError as error:
        raise InvalidRequestError(f"'{param}' is not a PNG, JPEG, WebP or GIF image.", param=param) from error
    except (*_DAMAGE, Image.DecompressionBombError) as error:
        cause = str(error).rstrip(".")
        raise InvalidRequestError(
            f"The image in '{param}' cannot be decoded: {cause}.", param=param
        ) from error


def upright_size(data: bytes, param: str) -> Size:
    """The size that `decode` will give, from the header alone."""
    with opened(data, param) as image:
        return Size(image.height, image.width) if turn_of(image) in _SIDEWAYS else Size(*image.size)


def decode(data: bytes, param: str) -> Image.Image:
    """The first frame in 8-bit RGB, turned as its EXIF says, and on white where it is transparent."""
    with opened(data, param) as image:
        turn, rgb = turn_of(image), _as_rgb(image)
        return rgb if turn is None else rgb.transpose(turn)


def turn_of(image: Image.Image) -> Image.Transpose | None:
    """What makes an image upright, if its EXIF says that it is stored on its side or mirrored."""
    with suppress(*_DAMAGE):  # viewers show a photo whose EXIF is damaged
        # PNG's own method would decode the image, to look for EXIF after the pixels.
        return _TURNS.get(Image.Image.getexif(image).get(ExifTags.Base.Orientation))
    return None


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "I;16":  # which `convert` would clip, and not scale
        return image.point(lambda value: value / 257 + 0.5).convert("L").convert("RGB")
    if not image.has_transparency_data:
        return _in_mode(image, "RGB")
    page, rgba = Image.new("RGB", image.size, "white"), _in_mode(image, "RGBA")
    page.paste(rgba, mask=rgba)
    return page


def _in_mode(image: Image.Image, mode: str) -> Image.Image:
    """Unlike `convert`, it makes no needless copy, which for a photo is hundreds of megabytes."""
    image.load()
    return image if image.mode == mode else image.convert(mode)
