"""Chats whose messages have images among their parts, as the library's callers write them."""

import hashlib
import io
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, get_args

from PIL import Image

from saltgate.engine.errors import InvalidRequestError
from saltgate.engine.text.chat import Chat, ImageDetail, Json, Message
from saltgate.engine.text.images import image_mark, without_marks
from saltgate.engine.vision.decoding import opened

_PNG_MODES = ("1", "L", "LA", "I;16", "P", "RGB", "RGBA")


class ImageFile(NamedTuple):
    data: bytes
    media_type: str
    width: int
    height: int
    digest: bytes
    detail: ImageDetail
    param: str


def chat_of(messages: Sequence[Message]) -> Chat:
    """The chat with a mark in the text for each image. `LLM.chat` describes the parts."""
    contents = [message.get("content") for message in messages]
    if not any(_is_image(part) for one in contents if isinstance(one, list) for part in one):
        return Chat(messages)
    images: list[ImageFile] = []
    flat: list[Message] = []
    for number, (message, content) in enumerate(zip(messages, contents, strict=True)):
        texts = []
        for at, part in enumerate(content if isinstance(content, list) else [{"text": content or ""}]):
            param = f"messages[{number}].content[{at}]"
            if _is_image(part):
                images.append(_file_of(part, param))
                texts.append(image_mark(len(images) - 1, images[-1]))
            elif isinstance(part, dict) and isinstance(part.get("text"), str):
                texts.append(without_marks(part["text"]))
            else:
                raise InvalidRequestError(f"'{param}' must be of type 'text' or 'image'.", param=param)
        flat.append({**message, "content": "".join(texts)})
    return Chat(flat, images=images)


def _is_image(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") == "image"


def _file_of(part: Json, param: str) -> ImageFile:
    if (detail := part.get("detail", "auto")) not in get_args(ImageDetail):
        raise InvalidRequestError(f"'{param}.detail' must be 'auto', 'low' or 'high'.", param=param)
    data = _bytes_of(part.get("image"), param)
    with opened(data, param) as image:
        media_type = Image.MIME[str(image.format)]
        return ImageFile(data, media_type, *image.size, hashlib.sha256(data).digest(), detail, param)


def _bytes_of(given: object, param: str) -> bytes:
    if isinstance(given, bytes):
        return given
    if isinstance(given, os.PathLike):
        return Path(given).read_bytes()
    if not isinstance(given, Image.Image):
        message = f"'{param}.image' must be a file's bytes, a pathlib.Path or an image of Pillow's."
        raise InvalidRequestError(message, param=param)
    writable = given if given.mode in _PNG_MODES else given.convert("RGBA")
    writable.save(file := io.BytesIO(), "PNG", compress_level=1, exif=given.getexif())
    return file.getvalue()
