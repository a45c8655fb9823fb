"""What Chat and Responses share in how they give an image."""

from msgspec import Struct

from saltgate.engine.text.chat import ImageDetail
from saltgate.gateway.omissions import Omissions


class ImageUrl(Struct, frozen=True):
    url: str | None = None
    detail: str | None = None

    @staticmethod
    def of(given: "str | ImageUrl | None") -> "ImageUrl":
        return given if isinstance(given, ImageUrl) else ImageUrl(given)


def detail_of(given: str | None, param: str, omissions: Omissions) -> ImageDetail:
    """An image's `detail`. OpenAI adds words for it, and one that is new here must not fail a request."""
    if given == "low":
        return "low"
    if given == "high":
        return "high"
    if given not in (None, "auto"):
        omissions.add(param, "Only 'low', 'high' and 'auto' are known here, so it is taken as 'auto'.")
    return "auto"
