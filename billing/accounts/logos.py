"""Checking an image that is to be the operator's logo."""

import io

from saltgate.billing.core.errors import InvalidInputError

MOST_BYTES, LONGEST_SIDE = 2**20, 2048

_STORED_SIZE = 512, 128  # four times as high as a page shows it
_FORMATS = "PNG", "JPEG", "WEBP"  # not SVG, which can carry scripts


def checked_logo(file: bytes) -> bytes:
    """The image's pixels as a new, small PNG, so that nothing else in the file is ever served."""
    from PIL import Image, ImageOps

    if len(file) > MOST_BYTES:
        raise InvalidInputError.of("logo", f"must be at most {MOST_BYTES >> 20} MiB.")
    too_large = InvalidInputError.of("logo", f"must be at most {LONGEST_SIDE:,} pixels on a side.")
    try:
        with Image.open(io.BytesIO(file), formats=_FORMATS) as given:
            if max(given.size) > LONGEST_SIDE:
                raise too_large
            upright = ImageOps.exif_transpose(given)
            if upright.mode == "I;16":  # converting it would turn all but the darkest greys white
                upright = upright.point(lambda grey: grey / 256)
            logo = upright.convert("RGBA")
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise too_large from None
    except (OSError, SyntaxError, ValueError):
        raise InvalidInputError.of("logo", "must be a whole PNG, JPEG or WebP image.") from None
    logo.thumbnail(_STORED_SIZE)
    logo.info = {}
    logo.save(stored := io.BytesIO(), "PNG")
    return stored.getvalue()
