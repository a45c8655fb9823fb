"""Decides which of a conversation's images a model is shown.

An image that it cannot be shown is refused if the reply is to answer it. In a result or an earlier turn a
refusal would end the whole conversation, so there it is left out and named.
"""

from collections.abc import Callable
from typing import TypeVar

from msgspec.structs import replace

from saltgate.gateway.backends.interface import Backend
from saltgate.gateway.errors import ApiError, invalid
from saltgate.gateway.fairness import requester
from saltgate.gateway.images import MAX_IMAGES, MAX_PIXELS_IN_ALL, ImagePart, SentImage, UnusableImageError
from saltgate.gateway.omissions import Omissions
from saltgate.gateway.prompts import Conversation, MessagePart, TextPart, note_in_place_of

Image = TypeVar("Image", SentImage, ImagePart)

_REFUSED = "The model's server refused the request with this image."


async def as_shown(conversation: Conversation, backend: Backend, omissions: Omissions) -> Conversation:
    """The conversation with each image that was sent either checked or left out. Raises `ApiError`."""
    if not conversation.all_images:
        return conversation
    takes_images = backend.capabilities.takes_images is not False
    asker = requester.current()
    asker.has_long_work |= takes_images
    show = _with_checked_images if takes_images else _without_images
    return await asker.in_thread(lambda: show(conversation, omissions))


def with_usable_images(
    conversation: Conversation,
    use: Callable[[Image], ImagePart],
    omissions: Omissions,
    of_type: type[Image],
) -> Conversation:
    """Replaces each image by what `use` makes of it, the last one first. That may find it unusable."""

    def use_or_leave_out(image: Image, is_to_answer: bool) -> MessagePart:
        try:
            return use(image)
        except UnusableImageError as error:
            if is_to_answer:
                raise invalid(image.param, f"The image at '{image.param}' cannot be used: {error}.") from None
            return _left_out(image, f"The image is not shown to the model: {error}.", omissions)

    return _with_each_image(conversation, of_type, use_or_leave_out)


def with_fewer_images(conversation: Conversation, omissions: Omissions) -> Conversation | None:
    """For a server that refuses them: keeps only the last of those that may go, or if that is all, none."""
    spare: list[ImagePart] = []

    def keep_the_last(image: ImagePart, is_to_answer: bool) -> MessagePart:
        if is_to_answer:
            return image
        spare.append(image)
        return image if len(spare) == 1 else _left_out(image, _REFUSED, omissions)

    def keep_none(image: ImagePart, is_to_answer: bool) -> MessagePart:
        return image if is_to_answer else _left_out(image, _REFUSED, omissions)

    fewer = _with_each_image(conversation, ImagePart, keep_the_last)
    if len(spare) == 1:
        return _with_each_image(conversation, ImagePart, keep_none)
    return fewer if spare else None


def text_of(conversation: Conversation) -> Conversation:
    """Its text alone, to count that apart from its images, or to find its leases."""
    if not conversation.images:
        return conversation
    return _with_each_image(conversation, ImagePart, lambda *_: TextPart(""))


def _without_images(conversation: Conversation, omissions: Omissions) -> Conversation:
    def leave_out(image: SentImage, is_to_answer: bool) -> MessagePart:
        if is_to_answer:
            message = f"This model takes no images, and there is one at '{image.param}'."
            raise ApiError(400, "unsupported_parameter", message, param=image.param)
        return _left_out(image, "This model takes no images.", omissions)

    return _with_each_image(conversation, SentImage, leave_out)


def _with_checked_images(conversation: Conversation, omissions: Omissions) -> Conversation:
    count = pixels = 0

    def check(image: SentImage) -> ImagePart:
        nonlocal count, pixels
        if (count := count + 1) > MAX_IMAGES:
            raise UnusableImageError(f"a request may have {MAX_IMAGES} images")
        if pixels <= MAX_PIXELS_IN_ALL:
            checked = image.checked()
            if (pixels := pixels + checked.width * checked.height) <= MAX_PIXELS_IN_ALL:
                return checked
        raise UnusableImageError(f"a request's images may have {MAX_PIXELS_IN_ALL:,} pixels in all")

    return with_usable_images(conversation, check, omissions, SentImage)


def _left_out(image: SentImage | ImagePart, reason: str, omissions: Omissions) -> TextPart:
    omissions.add(image.param, reason)
    return TextPart(note_in_place_of(image.kind))


def _with_each_image(
    conversation: Conversation, of_type: type[Image], change: Callable[[Image, bool], MessagePart]
) -> Conversation:
    """Goes from the last image to the first. Each part keeps its place, and so each marker does."""
    messages, start = list(conversation.messages), conversation.start_of_question
    for index, message in reversed(list(enumerate(messages))):
        is_to_answer = index >= start and message.role == "user"
        parts = [
            change(part, is_to_answer) if isinstance(part, of_type) else part
            for part in reversed(message.parts)
        ]
        messages[index] = replace(message, parts=parts[::-1])
    return replace(conversation, messages=messages)
