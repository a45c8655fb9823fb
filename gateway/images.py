"""A request's images: from base64 to bytes, and from those to an image whose header is within the limits."""

import binascii
import hashlib
import io
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, Self
from urllib.parse import unquote_to_bytes

from PIL import Image
from PIL.GifImagePlugin import GifImageFile
from PIL.ImageFile import ImageFile
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile
from PIL.WebPImagePlugin import WebPImageFile

from saltgate.engine.text.chat import ImageDetail
from saltgate.engine.vision.decoding import turn_of

MAX_IMAGE_BYTES = 10 * 2**20
MAX_SIDE = 16_384
MAX_PIXELS = 52_000_000  # a photo of 50 megapixels has a few more
MAX_IMAGES = 100
MAX_PIXELS_IN_ALL = 200_000_000

PNG, JPEG, WEBP, GIF = "image/png", "image/jpeg", "image/webp", "image/gif"
INLINE_ONLY = "the gateway fetches no URL or file, and passes none on. Send the image itself, in base64"

_FORMATS: dict[str, tuple[re.Pattern[bytes], type[ImageFile]]] = {
    PNG: (re.compile(rb"\x89PNG\r\n\x1a\n"), PngImageFile),
    JPEG: (re.compile(rb"\xff\xd8\xff"), JpegImageFile),
    WEBP: (re.compile(rb"RIFF....WEBP", re.DOTALL), WebPImageFile),
    GIF: (re.compile(rb"GIF8[79]a"), GifImageFile),
}
_DATA_URL = re.compile(r"\s{,16}data:[^,]{,256},", re.IGNORECASE)
_OTHER_URL = re.compile(r"\s{,16}[a-z][a-z0-9+.-]{,32}:", re.IGNORECASE)
_STANDARD_ALPHABET = bytes.maketrans(b"-_", b"+/")
_MOST_HEADER_READS = 4096
# Parts that are small in a file and slow to read, by how they begin. Each such chunk may inflate to a MiB,
# and each scan goes over all the pixels. A limit leaves room for the same bytes to come by chance.
_SLOW_PARTS = {
    PNG: ("chunks of text", (b"zTXt", b"iTXt", b"iCCP"), 32),
    JPEG: ("scans", (b"\xff\xda",), 200),
}
_JPEG_QUALITY = 92

# Pillow makes room for a GIF's first frame as it opens the file, unless its own limit stops it.
Image.MAX_IMAGE_PIXELS = MAX_PIXELS
warnings.simplefilter("error", Image.DecompressionBombWarning)


class UnusableImageError(Exception):
    """Its text says why, and goes on from "cannot be used:"."""


class ImageFileData(NamedTuple):
    data: bytes
    media_type: str


@dataclass(frozen=True)
class SentImage:
    """An image as it came in the field `param`, in a part of the type `kind`.

    One that has no `data` has a `problem`. That is told only once the model is known to take images.
    """

    kind: str
    param: str
    detail: ImageDetail = "auto"
    data: bytes = field(default=b"", repr=False)
    digest: bytes = b""
    problem: str = ""

    @classmethod
    def of(cls, source: str | None, kind: str, param: str, detail: ImageDetail = "auto") -> Self:
        """`source` is a data URL or bare base64. The media type that comes with it is often wrong."""
        try:
            data = _bytes_of(source or "")
        except UnusableImageError as error:
            return cls(kind, param, detail, problem=str(error))
        return cls(kind, param, detail, data, hashlib.sha256(data).digest())

    @classmethod
    def elsewhere(cls, kind: str, param: str) -> Self:
        """One that the request only refers to."""
        return cls(kind, param, problem=INLINE_ONLY)

    def checked(self) -> "ImagePart":
        """Reads the header, and decodes no pixel. Raises `UnusableImageError`."""
        if self.problem:
            raise UnusableImageError(self.problem)
        found = (name for name, (start, _) in _FORMATS.items() if start.match(self.data))
        if (media_type := next(found, None)) is None:
            raise UnusableImageError("it is not a PNG, JPEG, WebP or GIF file")
        if media_type in _SLOW_PARTS:
            name, starts, most = _SLOW_PARTS[media_type]
            if sum(map(self.data.count, starts)) > most:
                raise UnusableImageError(f"it has more than {most} {name}")
        with _opened(_HeaderReader(self.data), media_type) as image:
            width, height = image.size
        if max(width, height) > MAX_SIDE or width * height > MAX_PIXELS:
            limits = f"{MAX_PIXELS:,} pixels, and {MAX_SIDE:,} on a side"
            raise UnusableImageError(f"it has {width:,} by {height:,} pixels. An image may have {limits}")
        return ImagePart(
            self.data, media_type, width, height, self.param, self.digest, self.detail, self.kind
        )


@dataclass(frozen=True)
class ImagePart:
    """An image that was sent in the field `param`. Its header is within the limits, and has this size."""

    data: bytes = field(repr=False)
    media_type: str
    width: int
    height: int
    param: str
    digest: bytes
    detail: ImageDetail = "auto"
    kind: str = "image"

    @cached_property
    def is_turned(self) -> bool:
        """Whether its EXIF says that it is stored on its side or mirrored. Raises `UnusableImageError`."""
        with _opened(io.BytesIO(self.data), self.media_type) as image:
            return turn_of(image) is not None

    @cached_property
    def portable(self) -> ImageFileData:
        """Its first frame, upright, as a JPEG or a PNG without EXIF. Raises `UnusableImageError`."""
        with _opened(io.BytesIO(self.data), self.media_type) as stored:
            image = stored if (turn := turn_of(stored)) is None else stored.transpose(turn)
            image.info = {name: value for name, value in image.info.items() if name == "transparency"}
            file = io.BytesIO()
            if self.media_type in (PNG, GIF) or image.has_transparency_data:
                image.save(file, "PNG", compress_level=1)
                return ImageFileData(file.getvalue(), PNG)
            image.convert("RGB").save(file, "JPEG", quality=_JPEG_QUALITY, subsampling=0)
            return ImageFileData(file.getvalue(), JPEG)


class _HeaderReader(io.BytesIO):
    """Pillow reads a header piece by piece in Python, so a file of tiny pieces would take it seconds."""

    _reads = 0

    def read(self, size: int | None = -1) -> bytes:
        self._reads += 1
        if self._reads > _MOST_HEADER_READS:
            raise UnusableImageError("its header has too many parts")
        return super().read(size)


@contextmanager
def _opened(file: io.BytesIO, media_type: str) -> Iterator[ImageFile]:
    try:
        with _FORMATS[media_type][1](file) as image:
            yield image
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise UnusableImageError(f"it has more than {MAX_PIXELS:,} pixels") from None
    except UnusableImageError:
        raise
    except Exception:  # noqa: BLE001  (Pillow raises many types for a damaged file)
        raise UnusableImageError(f"it is damaged or cut short, and cannot be read as {media_type}") from None


def _bytes_of(source: str) -> bytes:
    if start := _DATA_URL.match(source):
        source = source[start.end() :]
    elif _OTHER_URL.match(source):
        raise UnusableImageError(INLINE_ONLY)
    text = source.encode(errors="replace")
    if b"%" in text:  # escapes are few in a URL that has an image, and slow to read one by one
        for escape in (b"%2B", b"%2F", b"%3D", b"%0A", b"%0D"):
            plain = unquote_to_bytes(escape)
            text = text.replace(escape, plain).replace(escape.lower(), plain)
    text = text.translate(_STANDARD_ALPHABET, b" \t\r\n").rstrip(b"=")
    if (size := len(text) * 3 // 4) > MAX_IMAGE_BYTES:
        raise UnusableImageError(f"it has {size:,} bytes, and an image may have {MAX_IMAGE_BYTES >> 20} MiB")
    if not text:
        raise UnusableImageError("it has no data")
    try:
        return binascii.a2b_base64(text + b"=" * (-len(text) % 4), strict_mode=True)
    except binascii.Error:
        raise UnusableImageError("its data is not base64") from None
