"""Decides which of a conversation's images a model is shown.

An image that it cannot be shown is refused if the reply is to answer it. In a result or an earlier turn a
refusal would end the whole conversation, so there it is left out and named.
"""

from collections.abc import Callable, Iterable

from msgspec.structs import replace

from saltgate.gateway.backends.interface import Backend
from saltgate.gateway.errors import ApiError, invalid
from saltgate.gateway.fairness import requester
from saltgate.gateway.images import MAX_IMAGES, MAX_PIXELS_IN_ALL, ImagePart, SentImage, UnusableImageError
from saltgate.gateway.omissions import Omissions
from saltgate.gateway.prompts import Conversation, MessagePart, TextPart, note_in_place_of


async def as_shown(
    conversation: Conversation, backends: Iterable[Backend], omissions: Omissions
) -> Conversation:
    """The conversation with each image that was sent either checked or left out. Raises `ApiError`."""
    if not conversation.all_images:
        return conversation
    takes_images = all(backend.capabilities.takes_images is not False for backend in backends)
    asker = requester.current()
    asker.has_long_work |= takes_images
    show = _with_checked_images if takes_images else without_images
    return await asker.in_thread(lambda: show(conversation, omissions))


def without_images(conversation: Conversation, omissions: Omissions) -> Conversation:
    """For a model that takes none."""

    def leave_out(image: SentImage | ImagePart, is_to_answer: bool) -> MessagePart:
        param = image.param
        if is_to_answer:
            message = f"This model takes no images, and there is one at '{param}'."
            raise ApiError(400, "unsupported_parameter", message, param=param)
        omissions.add(param, "This model takes no images.")
        return TextPart(note_in_place_of(image.kind))

    return _with_each_image(conversation, leave_out)


def with_usable_images(
    conversation: Conversation, use: Callable[[SentImage | ImagePart], ImagePart], omissions: Omissions
) -> Conversation:
    """Replaces each image by what `use` makes of it, the last one first. That may find it unusable."""

    def use_or_leave_out(image: SentImage | ImagePart, is_to_answer: bool) -> MessagePart:
        try:
            return use(image)
        except UnusableImageError as error:
            if is_to_answer:
                raise invalid(image.param, f"The image at '{image.param}' cannot be used: {error}.") from None
            omissions.add(image.param, f"The image is not shown to the model: {error}.")
            return TextPart(note_in_place_of(image.kind))

    return _with_each_image(conversation, use_or_leave_out)


def _with_checked_images(conversation: Conversation, omissions: Omissions) -> Conversation:
    count = pixels = 0

    def check(image: SentImage | ImagePart) -> ImagePart:
        nonlocal count, pixels
        if (count := count + 1) > MAX_IMAGES:
            raise UnusableImageError(f"a request may have {MAX_IMAGES} images")
        checked = image.checked() if isinstance(image, SentImage) else image
        if (pixels := pixels + checked.width * checked.height) > MAX_PIXELS_IN_ALL:
            raise UnusableImageError(f"a request's images may have {MAX_PIXELS_IN_ALL:,} pixels in all")
        return checked

    return with_usable_images(conversation, check, omissions)


def _with_each_image(
    conversation: Conversation, change: Callable[[SentImage | ImagePart, bool], MessagePart]
) -> Conversation:
    """Goes from the last image to the first. Each part keeps its place, and so each marker does."""
    messages, start = list(conversation.messages), conversation.start_of_question
    for index, message in reversed(list(enumerate(messages))):
        is_to_answer = index >= start and message.role == "user"
        parts = [
            change(part, is_to_answer) if isinstance(part, SentImage | ImagePart) else part
            for part in reversed(message.parts)
        ]
        messages[index] = replace(message, parts=parts[::-1])
    return replace(conversation, messages=messages)
