"""Images in a chat. Each stands in its message's text as a mark, so all that reshapes text moves it along."""

import re
from collections.abc import Iterable
from itertools import groupby

from saltgate.engine.text.chat import ChatImage, Message

_EDGE = "\ufdd0"  # Unicode keeps it for a program's own use
_MARK = re.compile(rf"{_EDGE}(\d+):\w+{_EDGE}")
_MOVED = "[The image follows the results.]"


def image_mark(index: int, image: ChatImage) -> str:
    """The mark of a chat's `images[index]`. It has the digest, so a hash of the text covers the image."""
    return f"{_EDGE}{index:04}:{image.digest.hex()}{image.detail}{_EDGE}"


def without_marks(text: str) -> str:
    """A caller's text, changed so that none of it can be taken for a mark."""
    return text.replace(_EDGE, "\ufffd")


def split_at_images(content: str) -> list[str | int]:
    """The texts and the images' indexes, in order. Only a chat that has images is to be split."""
    pieces = _MARK.split(content)
    return [int(piece) if number % 2 else piece for number, piece in enumerate(pieces) if piece]


def with_results_images_moved(messages: Iterable[Message]) -> list[Message]:
    """Moves the images of each run of tools' results to a message of the user's that follows it."""
    moved: list[Message] = []
    for role, run in groupby(messages, lambda message: message["role"]):
        shown = []
        for message in run:
            marks = [found[0] for found in _MARK.finditer(message["content"])] if role == "tool" else []
            if marks:
                tool = without_marks(message.get("name") or "a tool")
                shown.append(f"From the result of {tool}:{''.join(marks)}")
            moved.append({**message, "content": _MARK.sub(_MOVED, message["content"])} if marks else message)
        if shown:
            moved.append({"role": "user", "content": "".join(shown)})
    return moved
