"""Lays a chat's images out in its prompt. Their sizes decide that, so none is decoded until it is wanted."""

import hashlib
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from saltgate.engine.errors import InvalidRequestError
from saltgate.engine.text.chat import ChatImage, Json, Message
from saltgate.engine.text.images import image_mark, split_at_images
from saltgate.engine.vision.decoding import decode, upright_size
from saltgate.engine.vision.processor import ImageLayout, Processor
from saltgate.engine.vision.tiles import PromptTile


@dataclass(frozen=True)
class LaidOutImage:
    file: ChatImage
    processor: Processor
    layout: ImageLayout

    @classmethod
    def of(cls, file: ChatImage, processor: Processor) -> "LaidOutImage":
        processor = processor.at_low_detail() if file.detail == "low" else processor
        return cls(file, processor, processor.layout(upright_size(file.data, file.param)))

    def digests(self) -> list[bytes]:
        """A name for each tile. It covers the processor's settings, which the model's identity does not."""
        whole = self.file.digest + repr(self.processor).encode()
        return [hashlib.sha256(at.to_bytes(4) + whole).digest() for at in range(len(self.layout.tiles))]

    def pixels(self) -> list[bytes]:
        """Decodes the image, which takes a while. Returns each tile's rows of RGB bytes."""
        tiles = self.processor.cut(decode(self.file.data, self.file.param))
        if [tile.size for tile in tiles] != [(tile.width, tile.height) for tile in self.layout.tiles]:
            message = f"The image in '{self.file.param}' does not have the size that its header gives."
            raise InvalidRequestError(message, param=self.file.param)
        return [tile.tobytes() for tile in tiles]


class PromptImages:
    """The images of one prompt, in its order, and their `tiles`."""

    def __init__(self, images: Sequence[LaidOutImage] = (), places: Sequence[int] = ()) -> None:
        """`places` are the tiles' offsets in a prompt that has one token for each."""
        self.tiles: list[PromptTile] = []
        self._places = places
        self._sources: list[tuple[LaidOutImage, int]] = []
        grown = 0
        for image in images:
            for at, (shape, digest) in enumerate(zip(image.layout.tiles, image.digests(), strict=True)):
                start = places[len(self.tiles)] + grown
                self.tiles.append(PromptTile(start, shape, digest, at + 1 == len(image.layout.tiles)))
                self._sources.append((image, at))
                grown += shape.tokens - 1

    def widened(self, token_ids: "array[int]", placeholder: int) -> "array[int]":
        """The prompt with all the tokens of each tile, in place of one."""
        wide, start = array("I"), 0
        for place, tile in zip(self._places, self.tiles, strict=True):
            wide += token_ids[start:place] + array("I", [placeholder]) * tile.shape.tokens
            start = place + 1
        return wide + token_ids[start:]

    def widened_offset(self, offset: int) -> int:
        pairs = zip(self._places, self.tiles, strict=True)
        return offset + sum(tile.shape.tokens - 1 for place, tile in pairs if place < offset)

    def by_image(self, indexes: Sequence[int]) -> list[list[int]]:
        """Divides the indexes of some tiles by the image that each is from."""
        return [list(run) for _, run in groupby(indexes, lambda index: id(self._sources[index][0]))]

    def pixels(self, indexes: Sequence[int]) -> list[bytes]:
        """The pixels of some tiles of one image. Raises `InvalidRequestError` if it cannot be decoded."""
        tiles = self._sources[indexes[0]][0].pixels()
        return [tiles[self._sources[index][1]] for index in indexes]


NO_IMAGES = PromptImages()


class ImageMarkers:
    """Takes a chat's images through its template.

    The model's `marker` for an image goes before each mark. A caller cannot write that, so it tells a real
    mark from text, and the mark tells which image it was, however the template repeats or orders them.
    """

    def __init__(self, marker: str, images: Sequence[ChatImage]) -> None:
        self._marker = marker
        self._marks = [image_mark(index, image) for index, image in enumerate(images)]

    def added_to(self, message: Message) -> Message:
        pieces = split_at_images(message["content"])
        texts = (one if isinstance(one, str) else self._marker + self._marks[one] for one in pieces)
        return {**message, "content": "".join(texts)}

    def as_parts(self, message: Message) -> Message:
        """A user's message with its images as parts, for which the template writes the markers itself."""
        pieces = list(self.split(message["content"]))
        if message["role"] != "user" or all(isinstance(piece, str) for piece in pieces):
            return message
        parts: list[Json] = []
        for piece in pieces:
            parts += [] if isinstance(piece, str) else [{"type": "image"}]
            parts.append({"type": "text", "text": piece if isinstance(piece, str) else self._marks[piece]})
        return {**message, "content": parts}

    def split(self, text: str) -> Iterator[str | int]:
        """The texts and the images' indexes, in order, without the markers."""
        pending = ""
        for piece in split_at_images(text):
            if isinstance(piece, str):
                pending += piece
            elif pending.endswith(self._marker):
                yield from filter(None, [pending.removesuffix(self._marker)])
                yield piece
                pending = ""
        yield from filter(None, [pending])
