"""Decodes a prompt's images as the engine asks for their tiles."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from saltgate.engine.messages import Pixels, PixelsWanted
from saltgate.engine.text.chat_images import PromptImages
from saltgate.gateway.fairness import requester


@dataclass
class PixelSender:
    """Serves one request, for as long as it `is_running`. A broken image raises `InvalidRequestError`."""

    images: PromptImages
    write: Callable[[Pixels], None]
    is_running: Callable[[], bool]
    _is_checked: bool = False

    async def send(self, wanted: PixelsWanted) -> None:
        if not self._is_checked:
            await self._check_later_images(wanted)
            self._is_checked = True
        for indexes in self.images.by_image(wanted.tiles):
            if not self.is_running():
                return
            tiles = await requester.current().in_thread(partial(self.images.pixels, indexes))
            for index, data in zip(indexes, tiles, strict=True):
                self.write(Pixels(wanted.request_id, wanted.choice, index, data))

    async def _check_later_images(self, wanted: PixelsWanted) -> None:
        """Decodes those that the engine will want later, so that it does no work before a broken one."""
        for indexes in self.images.by_image(range(wanted.tiles[-1] + 1, len(self.images.tiles))):
            if self.is_running():
                await requester.current().in_thread(partial(self.images.pixels, indexes))
