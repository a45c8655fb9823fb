"""What a worker sends an engine that wants a prompt's pixels in parts."""

import asyncio
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from harness.images import file_of, shapes
from saltgate.engine import InvalidRequestError, SamplingParams, messages
from saltgate.engine.text.chat_images import LaidOutImage, PromptImages
from saltgate.engine.vision.families.qwen import plan_qwen3_vl
from saltgate.gateway.backends.link import EngineLink
from saltgate.gateway.fairness import requester

WHOLE = file_of(shapes(64, 64, 1))


@pytest.mark.parametrize(
    ("last", "sent"), [(WHOLE, ["Pixels"] * 2), (WHOLE[:-60], ["Abort"])], ids=["whole", "cut"]
)
async def test_the_engine_gets_no_pixels_if_a_later_image_is_broken(monkeypatch, last, sent):
    async def events(*_):
        for tile in (0, 1):
            yield messages.PixelsWanted("a", 0, [tile])

    processor = plan_qwen3_vl({"vision_config": {}}, {"patch_size": 16}).processor
    files = [SimpleNamespace(data=data, digest=b"", detail="auto", param="image") for data in (WHOLE, last)]
    images = PromptImages([LaidOutImage.of(file, processor) for file in files], [0, 1])
    link, written = EngineLink(None, messages.ModelInfo(2, 1, "", 1, messages.TierTokens(0, 0, 0))), []
    link._events, link._write, link._queues = events, written.append, {"a": None}
    monkeypatch.setattr(requester, "current", lambda: SimpleNamespace(in_thread=asyncio.to_thread))
    with nullcontext() if last is WHOLE else pytest.raises(InvalidRequestError, match="cannot be decoded"):
        await anext(link.generate(messages.Generate("a", [0, 0], SamplingParams(), b""), None, images), None)
    assert [type(one).__name__ for one in written] == sent
