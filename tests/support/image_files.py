"""Small image files, and the parts that carry them."""

import base64
import io
import struct
import zlib

from PIL import ExifTags, Image


def image_file(form="PNG", size=(40, 20), color="red", orientation=None, mode="RGB", **options):
    """Its top left quarter is blue, which shows how it is turned."""
    image = Image.new(mode, size, color)
    image.paste("blue", (0, 0, size[0] // 2, size[1] // 2))
    if orientation:
        options["exif"] = Image.Exif()
        options["exif"][ExifTags.Base.Orientation] = orientation
    image.save(file := io.BytesIO(), form, **options)
    return file.getvalue()


def png_chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def png_that_claims(width, height, chunks=b""):
    """A header with no pixels behind it."""
    header = png_chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunks + png_chunk(b"IDAT", b"") + png_chunk(b"IEND", b"")


def data_url(data, media_type="image/png"):
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def image_part(data, **more):
    return {"type": "image_url", "image_url": {"url": data_url(data), **more}}


def opened(url):
    return Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])))
