"""What a worker sends an engine that wants a prompt's pixels in parts."""

import asyncio
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from harness.images import file_of, shapes
from saltgate.engine import InvalidRequestError, SamplingParams, messages
from saltgate.engine.text.chat_images import LaidOutImage, PromptImages
from saltgate.engine.vision.families.qwen import plan_qwen3_vl
from saltgate.gateway.backends.control import JobControl
from saltgate.gateway.backends.link import EngineLink
from saltgate.gateway.fairness import requester

WHOLE = file_of(shapes(64, 64, 1))


@pytest.mark.parametrize(
    ("last", "sent"), [(WHOLE, ["Pixels"] * 2), (WHOLE[:-60], ["Abort"])], ids=["whole", "cut"]
)
async def test_the_engine_gets_no_pixels_if_a_later_image_is_broken(monkeypatch, last, sent):
    def open_(request):
        link._queues["a"] = events = asyncio.Queue()
        for tile in (0, 1):
            events.put_nowait(messages.PixelsWanted("a", 0, [tile]))
        events.put_nowait(messages.Finished("a", 0, 2, 0, aborted=False))
        return events

    processor = plan_qwen3_vl({"vision_config": {}}, {"patch_size": 16}).processor
    files = [SimpleNamespace(data=data, digest=b"", detail="auto", param="image") for data in (WHOLE, last)]
    images = PromptImages([LaidOutImage.of(file, processor) for file in files], [0, 1])
    link, written = EngineLink(None, messages.ModelInfo(2, 1, "", 1, messages.TierTokens(0, 0, 0))), []
    link._open, link._write = open_, written.append
    control = JobControl(messages.Allowance(1, final=True))
    monkeypatch.setattr(requester, "current", lambda: SimpleNamespace(in_thread=asyncio.to_thread))
    with nullcontext() if last is WHOLE else pytest.raises(InvalidRequestError, match="cannot be decoded"):
        await link.generate(messages.Generate("a", [0, 0], SamplingParams(), b""), control, None, images)
    assert [type(one).__name__ for one in written] == sent
