import io

import pytest
from PIL import Image

from saltgate.billing.accounts.brand import Brand, BrandChange, get_logo, update_brand
from saltgate.billing.accounts.logos import checked_logo
from saltgate.billing.core.errors import InvalidInputError
from tests.support.sign_ups import image_file


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP"])
def test_only_the_pixels_of_a_logo_are_kept(kind):
    (exif := Image.Exif())[0x010E] = "<script>"
    stored = checked_logo(image_file((1000, 500), kind, exif=exif) + b"<script>")
    image = Image.open(io.BytesIO(stored))
    assert (image.format, image.size, b"<script>" in stored) == ("PNG", (256, 128), False)


def test_a_logo_of_16_bits_keeps_its_grey():
    Image.new("I;16", (8, 8), 0x8000).save(file := io.BytesIO(), "PNG")
    assert Image.open(io.BytesIO(checked_logo(file.getvalue()))).getpixel((0, 0)) == (128, 128, 128, 255)


def test_what_is_no_small_image_is_refused():
    for file, problem in (
        (b'<svg xmlns="http://www.w3.org/2000/svg"/>', "PNG, JPEG or WebP"),
        (b"", "PNG, JPEG or WebP"),
        (image_file(kind="GIF"), "PNG, JPEG or WebP"),
        (image_file()[:60], "whole"),
        (image_file((2049, 1)), "2,048 pixels"),
        (image_file() + bytes(2**20), "1 MiB"),
    ):
        with pytest.raises(InvalidInputError, match=problem):
            checked_logo(file)


async def test_a_change_leaves_the_rest_of_the_brand(books):
    with_logo = await books.do(update_brand, BrandChange(logo=image_file()))
    named = await books.do(update_brand, BrandChange(name=" Nimbus "))
    assert (named, bool(await books.do(get_logo))) == (Brand("Nimbus", with_logo.logo_version), True)
    assert await books.do(update_brand, BrandChange(logo=None)) == Brand("Nimbus")
    assert await books.do(get_logo) is None
