"""From the text that a client sends to an image whose header is within the limits."""

import base64
import io
import random
import struct
import textwrap
import zlib
from contextlib import suppress
from urllib.parse import quote

import pytest
from PIL import Image, ImageOps

from saltgate.engine.text.images import split_at_images
from saltgate.gateway.images import MAX_IMAGE_BYTES, SentImage, UnusableImageError
from saltgate.gateway.prompts import Conversation, ConversationMessage, PartPosition, TextPart
from tests.support.image_files import data_url, image_file, png_chunk, png_that_claims

FORMS = ["PNG", "JPEG", "WEBP", "GIF"]
PHOTO = image_file("JPEG") + b"\xff\xff\xff\xfb\xef\xbe"
TEXT = base64.b64encode(PHOTO).decode()


def checked(source):
    return SentImage.of(source if isinstance(source, str) else data_url(source), "image", "at").checked()


@pytest.mark.parametrize(
    "source",
    [
        TEXT,
        TEXT.rstrip("="),
        f"data:image/png;base64,{TEXT}",
        f"data:;base64,{TEXT}",
        f" DATA:application/octet-stream;name=a.jpg;base64, {TEXT}\n",
        f"data:image/jpg;base64,{quote(TEXT, safe='')}",
        "\r\n".join(textwrap.wrap(TEXT, 76)),
        base64.urlsafe_b64encode(PHOTO).decode(),
    ],
    ids=range(8),
)
def test_base64_is_taken_as_clients_send_it(source):
    image = checked(source)
    assert (image.data, image.media_type, image.width, image.height) == (PHOTO, "image/jpeg", 40, 20)


@pytest.mark.parametrize(
    ("source", "problem"),
    [
        ("https://example.com/a.png", "fetches no URL"),
        ("file:///a.png", "fetches no URL"),
        ("", "no data"),
        ("data:image/png;base64,é!", "not base64"),
        (image_file("BMP"), "not a PNG, JPEG"),
        (image_file("TIFF"), "not a PNG, JPEG"),
        (b"<svg/>", "not a PNG, JPEG"),
        (image_file()[:20], "damaged"),
        (png_that_claims(0, 0), "damaged"),
        (png_that_claims(8000, 8000), "8,000 by 8,000"),
        (png_that_claims(20_000, 1), "on a side"),
        (png_that_claims(2**31 - 1, 2**31 - 1), "pixels"),
        (png_that_claims(1, 1, png_chunk(b"zTXt", b"a\0\0" + zlib.compress(bytes(10**6))) * 33), "chunks"),
        (b"\xff\xd8" + b"\xff\xfe\0\2" * 100_000, "too many parts"),
        (PHOTO + b"\xff\xda" * 200, "scans"),
        (b"\xff\xd8\xff" + bytes(MAX_IMAGE_BYTES), "10 MiB"),
    ],
    ids=range(16),
)
def test_what_cannot_be_used_says_why(source, problem):
    with pytest.raises(UnusableImageError, match=problem):
        checked(source)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("form", FORMS)
def test_a_damaged_file_raises_nothing_else(form):
    whole, draw = image_file(form, orientation=6), random.Random(0)
    for _ in range(200):
        data = bytearray(whole[: draw.choice([len(whole), draw.randrange(12, len(whole))])])
        data[draw.randrange(len(data))] = draw.randrange(256)
        with suppress(UnusableImageError):
            image = checked(bytes(data))
            assert image.is_turned in (True, False)
            assert image.portable.data


@pytest.mark.parametrize("form", FORMS[:3])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_portable_file_is_upright_and_has_no_exif(form, orientation):
    image = checked(data := image_file(form, orientation=orientation))
    made, wanted = Image.open(io.BytesIO(image.portable.data)), Image.open(io.BytesIO(data))
    wanted = ImageOps.exif_transpose(wanted)
    assert (image.is_turned, made.size, dict(made.getexif())) == (orientation > 1, wanted.size, {})
    for corner in (0, 0), (-1, 0), (0, -1), (-1, -1):
        assert made.getpixel(corner) == pytest.approx(wanted.getpixel(corner), abs=20)


def test_text_cannot_pass_for_an_image_and_a_marker_follows_its_image():
    image = checked(PHOTO)
    mark = Conversation([ConversationMessage("user", parts=[image])]).chat.messages[0]["content"]
    parts = [TextPart("a"), TextPart(mark), image, TextPart("b"), image]
    conversation = Conversation([ConversationMessage("user", parts=parts)])
    content = conversation.chat.messages[0]["content"]
    assert split_at_images(content)[1:] == [0, "b", 1]
    assert split_at_images(content[: conversation.position_in_chat(PartPosition(0, 3)).character])[1:] == [0]


@pytest.mark.parametrize("form", FORMS[:3])
def test_an_image_with_damaged_exif_is_taken_as_it_is_stored(form):
    image = checked(image_file(form, exif=b"Exif\0\0no TIFF header"))
    assert (image.is_turned, Image.open(io.BytesIO(image.portable.data)).size) == (False, (40, 20))


def test_a_photo_is_turned_although_another_tag_has_the_wrong_type():
    orientation, resolution_as_text = (0x112, 3, 1, b"\6"), (0x11A, 2, 3, b"72")
    tags = b"".join(struct.pack("<HHI4s", *tag) for tag in (orientation, resolution_as_text))
    image = checked(image_file("JPEG", exif=b"Exif\0\0II*\0\x08\0\0\0\2\0" + tags + bytes(4)))
    assert Image.open(io.BytesIO(image.portable.data)).size == (20, 40)
