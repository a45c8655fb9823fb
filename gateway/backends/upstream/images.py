"""Images on their way to an upstream: the files that it can read, and the tokens that they may cost there."""

import base64
from collections.abc import Sequence
from math import ceil

from saltgate.engine.text.chat import Json, Message
from saltgate.engine.text.images import split_at_images
from saltgate.gateway.backends.showing import with_usable_images
from saltgate.gateway.backends.upstream.kinds import ServerKind
from saltgate.gateway.images import ImageFileData, ImagePart, UnusableImageError
from saltgate.gateway.omissions import Omissions
from saltgate.gateway.prompts import Conversation

MAX_CONVERTED_BYTES = 32 * 2**20

# A model either has a token for each patch of pixels, or scales every image to tiles of its own size.
_LEAST_TOKENS_OF_A_TILE = 48
_PATCHES = ((16, 64 * 64), (28, 16_384))  # a side and the most that there are: Pixtral's, and Qwen's
_USUAL_PATCH, _USUAL_MOST_PATCHES = 32, 4096
_MOST_TILED_TOKENS = 4096
_MARKER_TOKENS = 128  # around an image and after its rows


def with_readable_images(
    conversation: Conversation, kind: ServerKind, omissions: Omissions
) -> tuple[Conversation, int]:
    """Converts the images that the server would misread, and returns their new bytes too. That is slow."""
    converted = 0

    def readable(image: ImagePart) -> ImagePart:
        nonlocal converted
        if _needs_converting(image, kind) and (
            converted > MAX_CONVERTED_BYTES
            or (converted := converted + len(image.portable.data)) > MAX_CONVERTED_BYTES
        ):
            raise UnusableImageError(
                f"as upright JPEG or PNG files, a request's images may have {MAX_CONVERTED_BYTES >> 20} MiB"
            )
        if image.detail == "low" and not kind.reads_detail:
            omissions.add(f"{image.param}.detail", "The model's server shows every image in full.")
        return image

    return with_usable_images(conversation, readable, omissions, ImagePart), converted


def with_image_parts(message: Message, images: Sequence[ImagePart], kind: ServerKind) -> Message:
    """The message with a list of parts as its content, if it has an image."""
    pieces = split_at_images(message["content"])
    if all(isinstance(piece, str) for piece in pieces):
        return message
    parts = [
        {"type": "text", "text": piece} if isinstance(piece, str) else _part_for(images[piece], kind)
        for piece in pieces
    ]
    return {**message, "content": parts}


def image_url_part(file: ImageFileData, **more: str) -> Json:
    url = f"data:{file.media_type};base64,{base64.b64encode(file.data).decode()}"
    return {"type": "image_url", "image_url": {"url": url, **more}}


def most_tokens_for(image: ImagePart, probed: int | None) -> int:
    """A bound that holds for the usual models. `probed` is what the server counted for a small image."""
    by_patches = max(min(_patches(image, side), most) for side, most in _PATCHES)
    by_tiles = _MOST_TILED_TOKENS if probed is None or probed >= _LEAST_TOKENS_OF_A_TILE else 0
    return max(by_patches, by_tiles, (probed or 0) * _openai_tiles(image)) + _MARKER_TOKENS


def likely_tokens_for(image: ImagePart, probed: int | None) -> int:
    if probed and probed >= _LEAST_TOKENS_OF_A_TILE:
        return probed
    return max(min(_patches(image, _USUAL_PATCH), _USUAL_MOST_PATCHES), probed or 0)


def _needs_converting(image: ImagePart, kind: ServerKind) -> bool:
    return image.media_type not in kind.image_types or (not kind.turns_images and image.is_turned)


def _part_for(image: ImagePart, kind: ServerKind) -> Json:
    file = image.portable if _needs_converting(image, kind) else ImageFileData(image.data, image.media_type)
    if kind.reads_detail and image.detail != "auto":
        return image_url_part(file, detail=image.detail)
    return image_url_part(file)


def _patches(image: ImagePart, side: int) -> int:
    return ceil(image.width / side) * ceil(image.height / side)


def _openai_tiles(image: ImagePart) -> int:
    """OpenAI fits an image in 2,048 pixels, and its shorter side in 768, and bills each tile of 512."""
    short, long = sorted((image.width, image.height))
    scale = min(1, 2048 / long, 768 / short)
    return ceil(short * scale / 512) * ceil(long * scale / 512)
