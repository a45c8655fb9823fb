import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from harness.images import file_of, shapes
from saltgate.engine import InvalidRequestError
from saltgate.engine.vision.decoding import decode, opened, upright_size

RED, WHITE = (255, 0, 0), (255, 255, 255)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("orientation", range(10))
def test_a_photo_is_turned_as_its_exif_says(kind, orientation):
    (exif := Image.Exif())[ExifTags.Base.Orientation] = orientation
    data = file_of(shapes(30, 20), kind, exif=exif)
    with opened(data, "image") as image:
        upright = ImageOps.exif_transpose(image)
    assert upright_size(data, "image") == upright.size
    assert decode(data, "image").tobytes() == upright.tobytes()


def _palette():
    image = Image.new("P", (8, 8))
    image.putpalette(RED)
    return image


@pytest.mark.parametrize(
    ("data", "colour"),
    [
        (file_of(Image.new("RGBA", (8, 8), (0, 0, 0, 0))), WHITE),
        (file_of(Image.new("RGBA", (8, 8), (255, 0, 0, 128)), "WEBP", lossless=True), (255, 127, 127)),
        (file_of(Image.new("LA", (8, 8), (0, 0))), WHITE),
        (file_of(Image.new("RGB", (8, 8), RED), transparency=RED), WHITE),
        (file_of(_palette()), RED),
        (file_of(_palette(), "GIF", transparency=0), WHITE),
        (file_of(Image.new("1", (8, 8), 1)), WHITE),
        (file_of(Image.fromarray(np.full((8, 8), 100 * 257, np.uint16))), (100, 100, 100)),
        (file_of(Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG", quality=100), RED),
        (file_of(_palette(), "GIF", save_all=True, append_images=[shapes(8, 8)]), RED),
        (file_of(Image.new("RGB", (8, 8), RED), save_all=True, append_images=[shapes(8, 8)]), RED),
        (file_of(Image.new("RGB", (8, 8), RED), exif=b"Exif\0\0damaged"), RED),
    ],
    ids=lambda value: "file" if isinstance(value, bytes) else str(value),
)
def test_each_kind_of_image_has_the_colour_that_a_viewer_shows(data, colour):
    assert decode(data, "image").getcolors() == [(64, colour)]


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "GIF", "BMP"])
def test_a_file_that_is_cut_short_or_of_another_format_is_refused_by_its_field(kind):
    data = file_of(shapes(200, 200), kind)
    with pytest.raises(InvalidRequestError, match=r"'parts\[3]'") as refusal:
        decode(data if kind == "BMP" else data[: len(data) * 3 // 4], "parts[3]")
    assert refusal.value.param == "parts[3]"
